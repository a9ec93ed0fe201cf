"""Checks that run on a GPU, in Triton's interpreter or in a compiling process. Each is picklable."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from moebench.backends import builtin
from moebench.backends.base import Setting
from moebench.formats.codecs import round_activations
from moebench.formats.facts import error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.kernels import Target, find_target, layer
from moebench.kernels.offline import blank_layer, compile_layer
from moebench.kernels.quantize import quantize
from moebench.kernels.routing import sort_pairs
from moebench.layer.reference import reference


@dataclass(frozen=True)
class Case:
    format: str
    hidden: int
    inner: int
    experts: int
    top_k: int
    tokens: int
    kernel: str  # the one that must run
    dropped: float = 0.25  # the share of ids that are -1
    emulate: bool = False  # as on a GPU without FP8
    plan: object = None  # in place of the rule's
    max_tokens: int = layer.MAX_TOKENS  # per pass

    def __str__(self):
        return f"{self.kernel}-{self.format}-{self.hidden}x{self.inner}-{self.top_k}of{self.experts}-{self.tokens}"


def build(case, device):
    experts = seeded_experts(format_named(case.format), case.experts, case.hidden, case.inner, 1, device)
    forced = case.kernel.startswith("portable") and case.hidden % 128 == case.inner % 128 == 0
    with mock.patch.dict(os.environ, MOEBENCH_PORTABLE=str(int(forced))):
        built = builtin.load(None)(experts, Setting(case.top_k, case.tokens))
    if case.emulate:
        built.kernels.target = Target("cuda", 80)
    if case.plan:
        built.kernels.plan = lambda tokens: case.plan
    return experts, built


def draw(case, experts, seed=0):
    generator = torch.Generator(experts.device).manual_seed(seed)
    random = {"generator": generator, "device": experts.device}
    x = torch.randn(case.tokens, case.hidden, **random).to(getattr(torch, experts.format.dtype))
    # The highest expert is the busiest, so that tiles differ in how full they are.
    bias = torch.linspace(0, 0.5, case.experts, device=experts.device)
    ids = (torch.rand(case.tokens, case.experts, **random) + bias).topk(case.top_k).indices.int()
    gates = torch.rand(ids.shape, **random) + 0.1
    dropped = torch.randperm(ids.numel(), **random)[: round(case.dropped * ids.numel())]
    ids.view(-1)[dropped], gates.view(-1)[dropped] = -1, torch.nan
    return x, gates, ids


@contextmanager
def poisoned():
    """Fresh floats are NaN. Fresh indices are huge, since -1 would pass for padding."""

    def filling(allocate):
        def allocate_poisoned(*args, **options):
            tensor = allocate(*args, **options)
            tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x7F)
            return tensor

        return allocate_poisoned

    with (
        mock.patch.object(torch.Tensor, "new_empty", filling(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", filling(torch.empty_like)),
    ):
        yield


def assert_right(out, experts, inputs):
    rule = experts.format.activations
    expected = reference(experts, *inputs, rule)
    assert (out.shape, out.dtype) == (inputs[0].shape, inputs[0].dtype)
    errors, sizes = (out - expected).norm(dim=1), expected.norm(dim=1)
    assert errors.norm() <= error_limit(rule) * sizes.norm(), f"relative error {errors.norm() / sizes.norm():.4f}"
    # One lost pair hides in the norm of a large batch. A token without experts must be exactly zero.
    wrong = (~(errors <= 3 * error_limit(rule) * sizes)).nonzero().flatten().tolist()
    assert not wrong, f"wrong tokens: {wrong[:10]}"


def check(case, device):
    experts, built = build(case, device)
    inputs = draw(case, experts)
    with poisoned(), mock.patch.object(layer, "MAX_TOKENS", case.max_tokens):
        out = built(*inputs)
    assert_right(out, experts, inputs)
    choice = built.choice(case.tokens)
    assert choice.kernel == case.kernel, choice
    assert ("emulated" in choice.notes) == (case.format == "fp8-block" and not built.kernels.target.multiplies_e4m3)


def check_quantizer(native, device):
    """bf16 inputs make many exact ties, and the ramp reaches e4m3's subnormals."""
    find_target()
    values = torch.randn(70, 384, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 1, 128).repeat(3)
    values[3], values[4] = 0, values[4] * 1e-5
    values = values.bfloat16().to(device)
    codes, scales = quantize(values, native)
    decoded = (codes.float().unflatten(1, (-1, 128)) * scales[..., None]).flatten(1)
    assert torch.equal(decoded.cpu(), round_activations("fp8-group128", values.float().cpu())), "on the CPU"
    assert torch.equal(decoded, round_activations("fp8-group128", values.float())), (
        "the reference depends on the device"
    )


def check_sort(tokens, top_k, experts, size, device):
    find_target()
    generator = torch.Generator().manual_seed(tokens)
    ids = (torch.rand(tokens, 2 * experts, generator=generator).topk(top_k).indices.int() - experts).clamp_min(-1)
    with poisoned():
        tiles = sort_pairs(ids.to(device), experts, size, overlap=False)
    assert -1 <= tiles.experts.min() <= tiles.experts.max() < experts
    for expert in range(experts):
        pairs = (ids.flatten() == expert).nonzero().flatten().tolist()
        assert tiles.pairs[tiles.experts == expert].flatten().tolist() == pairs + [-1] * (-len(pairs) % size)


def blank(format, shape, target):
    hidden, inner, experts, top_k = shape
    like = builtin.kernel_weights(seeded_experts(format_named(format), 1, 128, 128, 0, "cpu").w2)
    return blank_layer(like, top_k, target, experts, hidden, inner)


def compiled(format, shape, tokens, target):
    """Each launch's name, shared memory and assembly."""
    kernels = compile_layer(blank(format, shape, target), tokens)
    language = "ptx" if target.backend == "cuda" else "amdgcn"
    return [(kernel.name, kernel.metadata.shared, kernel.asm[language]) for kernel in kernels]
