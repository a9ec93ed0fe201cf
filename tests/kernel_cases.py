"""Checks that run on a GPU, in Triton's interpreter or in a compiling process. Each is picklable."""

import os
import re
import subprocess
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from unittest import mock

import torch
import triton
import triton.language as tl
from formats.draws import VARIANTS
from triton.runtime import interpreter

from moebench.backends import builtin
from moebench.backends.base import Setting
from moebench.formats.checkpoints.load import load_experts
from moebench.formats.codecs import quantize_activations, round_activations
from moebench.formats.elements import nearest
from moebench.formats.facts import RULES, error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.kernels import Quantizer, Target, find_target, layer
from moebench.kernels.hopper import layout
from moebench.kernels.hopper.panels import arrange
from moebench.kernels.hopper.prefill import _expanded
from moebench.kernels.offline import blank_layer, compile_layer
from moebench.kernels.portable import layout as portable_layout
from moebench.kernels.portable import tiled
from moebench.kernels.portable.activations import quantize_input
from moebench.kernels.portable.decode import element_tile, groups_of_runs, scaled_tile
from moebench.kernels.portable.tiled import Tiled
from moebench.kernels.quantize import quantize
from moebench.kernels.routing import sort_pairs
from moebench.worker.check import Checker
from moebench.worker.inputs import Draws

PACKED = ("int4-g128", "mxfp4-a16", "nvfp4-a16")
HOPPER_FORMATS = ("bf16", "fp8-block", "fp8-channel", *PACKED)
# With their extras. These differ from the formats above in a decoding step or a quantizer.
INT4_VARIATIONS = (
    *((format, "plain") for format in ("int4-g32", "int4-g64", "int4-g32-asym", "int4-g128-asym")),
    *((format, "fp16-scales") for format in ("int4-g128", "int4-g64-asym")),
)
EIGHT_BITS = ("fp8-tensor", "int8", "int8-a16")
VARIATIONS = (*INT4_VARIATIONS, *((format, "plain") for format in EIGHT_BITS))
FOUR_BITS = (*((format, "plain") for format in PACKED), *INT4_VARIATIONS)
W4A8 = "int4-g128-fp8"
DECODED = (*FOUR_BITS, ("int8-a16", "plain"))
QUANTIZED = ("fp8-block", "fp8-tensor", "int8")  # one for each rule of the Hopper path's quantizer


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
    amd: bool = False  # with the plans and the arithmetic of gfx942
    plan: object = None  # in place of the rule's
    max_tokens: int = layer.MAX_TOKENS  # per pass
    extras: str = "plain"  # a key of VARIANTS, act-order or fp16-scales

    def __str__(self):
        format = self.format + ("" if self.extras == "plain" else f"-{self.extras}") + "-emulated" * self.emulate
        format += "-amd" * self.amd
        return f"{self.kernel}-{format}-{self.hidden}x{self.inner}-{self.top_k}of{self.experts}-{self.tokens}"


def portable(format, *sizes, **options):
    return Case(format, *sizes, "portable-tiled", **options)


def seeded(format, count, hidden, inner, extras, device):
    if extras in VARIANTS:
        return seeded_experts(format_named(format), count, hidden, inner, 1, device, **VARIANTS[extras])
    experts = seeded_experts(format_named(format), count, hidden, inner, 1, device)
    generator = torch.Generator(device).manual_seed(0)

    def with_fp16_scales(matrix):
        """As in AWQ and GPTQ. The factor fills the bits that bf16 lacks."""
        return replace(matrix, scales=(matrix.scales.float() * 1.003).half())

    if extras == "fp16-scales":
        return replace(experts, w1=with_fp16_scales(experts.w1), w2=with_fp16_scales(experts.w2))

    def shuffled(matrix, projections):
        """As in a tp shard: groups differ in size, and outnumber those that the columns would fill."""
        scales, zeros = (
            None if part is None else torch.cat([part, part.flip(1)], 2) for part in (matrix.scales, matrix.zeros)
        )
        shape = (count, projections, matrix.shape[2])
        groups = torch.randint(scales.shape[2], shape, generator=generator, device=device, dtype=torch.int32)
        return replace(matrix, scales=scales, zeros=zeros, groups=groups)

    return replace(experts, w1=shuffled(experts.w1, 2), w2=shuffled(experts.w2, 1))


def build(case, device):
    experts = seeded(case.format, case.experts, case.hidden, case.inner, case.extras, device)
    forced = case.kernel.startswith("portable") and case.hidden % 64 == case.inner % 32 == 0
    with mock.patch.dict(os.environ, MOEBENCH_PORTABLE=str(int(forced))):
        built = builtin.load(None)(experts.clone(), Setting(case.top_k, case.tokens))
    built.kernels.use_table({})  # a shipped table would take the rule's place
    if case.emulate:
        built.kernels.target = Target("cuda", 80)
    if case.amd:
        built.kernels.target = Target("hip", "gfx942")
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


def assert_right(out, experts, inputs, limit=None):
    """As the harness judges it, and then against the plain reference alone."""
    x, gates, ids = inputs
    checker = Checker(experts, Draws(x[None], gates[None], ids[None], ids[None]), None)
    expected, limit = checker.expected[0], limit or checker.limit
    checker.check([out])
    assert out.dtype == x.dtype
    errors, sizes = (out - expected).norm(dim=1), expected.norm(dim=1)
    assert errors.norm() <= limit * sizes.norm(), f"relative error {errors.norm() / sizes.norm():.4f}"
    # One lost pair hides in the norm of a large batch. A token without experts must be exactly zero.
    wrong = (~(errors <= 3 * limit * sizes)).nonzero().flatten().tolist()
    assert not wrong, f"wrong tokens: {wrong[:10]}"


def check(case, device):
    _check_layer(case, *build(case, device))


def check_checkpoint(folder, device):
    experts = load_experts(folder, device=device)
    count, hidden, inner = experts.w2.shape
    with mock.patch.dict(os.environ, MOEBENCH_PORTABLE="1"):
        built = builtin.load(None)(experts, Setting(2, 2))
    if device == "cpu":  # The interpreter's cost is per program and step.
        built.kernels.plan = lambda tokens: Tiled(16, 256, 128, 4, 1, sort=False)
    _check_layer(portable(experts.format.name, hidden, inner, count, 2, 2), experts, built)


def _check_layer(case, experts, built):
    inputs = draw(case, experts)
    with poisoned(), mock.patch.object(layer, "MAX_TOKENS", case.max_tokens):
        out = built(*inputs)
    # In the interpreter these round nothing before a quantizer, so they meet the limit of 16-bit formats.
    # The formats' own limits would pass a skipped 8-bit quantizer.
    exact = experts.device.type == "cpu" and (case.kernel.startswith("portable") or case.format in (*EIGHT_BITS, W4A8))
    assert_right(out, experts, inputs, error_limit(None) if exact else None)
    choice = built.choice(case.tokens)
    assert choice.kernel == case.kernel, choice


def scrambled_projections(format, extras):
    """Every code, under scales of all sizes that the Hopper layout takes. Each comes with its count of projections."""
    inner = 128 if "g128" in format else 192  # which pads the last block
    experts = seeded(format, 2, 256, inner, extras, "cpu")
    generator = torch.Generator().manual_seed(0)

    def scrambled(matrix):
        def random_bytes(low, high, like):
            return torch.randint(low, high, like.shape, generator=generator, dtype=torch.uint8)

        if format == "nvfp4-a16":  # zero, the subnormals and all up to 448
            scales = random_bytes(0, 127, matrix.scales).view(torch.float8_e4m3fn)
        elif format == "mxfp4-a16":
            scales = random_bytes(127 - 40, 127 + 20, matrix.scales)
        elif format == "int8-a16":  # Its scales multiply the results.
            scales = torch.ones_like(matrix.scales)
        else:
            sizes = torch.exp2(random_bytes(0, 53 if extras == "fp16-scales" else 60, matrix.scales) - 40.0)
            scales = (sizes * torch.randn(sizes.shape, generator=generator)).to(matrix.scales.dtype)
        if scales.element_size() == 1:  # so that the experts' factors differ
            scales.view(torch.uint8)[1] //= 2
        return replace(
            matrix,
            data=random_bytes(0, 256, matrix.data).view(matrix.data.dtype),
            scales=scales,
            zeros=None if matrix.zeros is None else random_bytes(0, layout.LARGEST_ZERO + 1, matrix.zeros),
            global_scales=None if matrix.global_scales is None else torch.ones_like(matrix.global_scales),
        )

    return (scrambled(experts.w1), 2), (scrambled(experts.w2), 1)


def check_decoding(format, extras, device):
    """Each weight comes back from repacking with the same bits."""
    find_target()
    for matrix, count in scrambled_projections(format, extras):
        weights = builtin.kernel_weights(matrix.map(lambda tensor: tensor.to(device)))
        assert layout.holds(weights, count)
        packed, expected = layout._repack(weights, count), matrix.to_dense(torch.bfloat16)
        factors = packed.row_scales.cpu().bfloat16()
        factors = factors.repeat_interleave(expected.numel() // factors.numel(), 1).view(expected.shape)
        arrange(expected, count)
        arrange(factors, count)
        assert torch.equal(_expanded(packed).cpu().float() * factors, expected.float())


def check_portable_decoding(format, extras, ptx, device):
    find_target()
    for matrix, _ in scrambled_projections(format, extras):
        weights = portable_layout.repack(builtin.kernel_weights(matrix.map(lambda tensor: tensor.to(device))))
        (experts, rows, columns), scales = weights.shape, weights.scales
        out = torch.empty(weights.shape, dtype=torch.bfloat16, device=device)
        operands = out, weights.data, tiled._readable(scales), weights.zeros
        kinds = weights.element, tiled._SCALE_TYPES.get(scales.dtype), weights.group, ptx
        _decode[(experts * rows // 64, triton.cdiv(columns, 128))](*operands, rows, columns, *kinds)
        assert torch.equal(out.cpu(), matrix.to_dense(torch.bfloat16))


@triton.jit
def _decode(
    out, data, scales, zeros, N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, SCALE: tl.constexpr,
    GROUP: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    row, start = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.program_id(1) * 128
    tile, place = element_tile(data, row, start, N, K, ELEMENT, 128, PTX), groups_of_runs(start, K, GROUP, 128, True)
    tile = scaled_tile(
        tile, scales, zeros, row * (K // GROUP) + place, ELEMENT, SCALE, tl.bfloat16 if PTX else tl.float32
    )
    column = start + tl.arange(0, 128)[None, :]
    tl.store(out + row * K + column, tile, column < K)


def check_watched_flags(case):
    """No race shows in the interpreter, but it can tell whether a down tile watches every writer of its input."""
    find_target()
    builder, watched = interpreter.InterpreterBuilder, set()
    plain = builder.create_inline_asm

    def watching(self, text, constraints, operands, *options):
        if text.startswith("ld.acquire"):
            watched.add(len(set(operands[0].data.tolist())))
        return plain(self, text, constraints, operands, *options)

    with mock.patch.object(builder, "create_inline_asm", watching):
        check(case, "cpu")
    assert watched == {2 * case.inner // case.plan.up.rows}


def check_quantizing_in_place(case, device):
    """A projection that quantizes must give the very codes and scales of the launch that it replaces."""
    option = "quantizes" if case.kernel == "hopper-single" else "flags"
    experts, built = build(case, device)
    inputs = draw(case, experts)
    with poisoned():
        in_place = built(*inputs)
        built.kernels.plan = lambda tokens: replace(case.plan, **{option: False})
        assert torch.equal(in_place, built(*inputs))
    assert_right(in_place, experts, inputs)


def check_quantizer(format, device):
    """bf16 inputs make many exact ties, and the ramp reaches e4m3's subnormals."""
    find_target()
    values = torch.randn(70, 384, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, 1, 128).repeat(3)
    values[3], values[4] = 0, values[4] * 1e-5
    values = values.bfloat16().to(device)
    ids = torch.arange(140, dtype=torch.int32, device=device).view(70, 2) % 3
    weights = builtin.kernel_projections(seeded(format, 3, 384, 128, "plain", device))[0]
    rule, calibrated = format_named(format).activations, None
    if weights.input_scales is not None:  # small enough to saturate
        weights = replace(weights, input_scales=weights.input_scales / 2)
        calibrated = weights.input_scales[ids.flatten()]
    codes, scales = quantize(values, weights, ids=ids)
    decoded = (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)
    rows = values.float().repeat_interleave(len(codes) // len(values), 0)
    on_cpu = round_activations(rule, rows.cpu(), None if calibrated is None else calibrated.cpu())
    assert torch.equal(decoded.cpu(), on_cpu), "on the CPU"
    assert torch.equal(decoded, round_activations(rule, rows, calibrated)), "the reference depends on the device"


def check_rule(name, native, rows, device):
    """The portable quantizer, on rows with ties, subnormal codes, zeros, saturation and a pair without an expert."""
    find_target()
    rule, generator = RULES[name], torch.Generator().manual_seed(0)
    columns = 384 if rule.group else 2100  # more than a program holds
    values = torch.randn(rows, columns, generator=generator) * torch.logspace(-5, 1, 128).repeat(17)[:columns]
    values[1], values[2], values[3] = 0, values[2] * 1e-5, torch.randint(-64, 65, (columns,), generator=generator) / 8
    values[4], values[5] = values[4] * 1e-30, values[5] * 9
    values, ids = values.bfloat16(), torch.arange(rows, dtype=torch.int32) % 3
    values[0], ids[0] = 1e30, -1
    by_expert = torch.tensor([2**-8, 0.0013, 0.011]) if rule.calibrated else None
    calibrated = by_expert[ids[1:]] if rule.calibrated else None
    with poisoned():
        codes, scales = quantize_input(
            values.to(device),
            Quantizer(**asdict(rule)),
            native,
            ids.to(device),
            expert_scales=by_expert.to(device) if rule.calibrated else None,
        )
    codes, scales = codes[1:].float().cpu(), None if scales is None else scales[1:].cpu()
    if rule.scaling == "nvfp4":  # The reference multiplies the two scales first, which moves the last bit.
        elements, factors = quantize_activations(name, values[1:].float(), calibrated)
        assert torch.equal(codes, (elements * nearest("e4m3", factors / calibrated[:, None, None])).flatten(1))
        assert torch.equal(scales, calibrated[:, None])
    else:
        decoded = codes if scales is None else codes * scales.repeat_interleave(columns // scales.shape[1], 1)
        assert torch.equal(decoded, round_activations(name, values[1:].float(), calibrated))


def check_sort(tokens, top_k, experts, size, extra, chunked, device):
    find_target()
    generator = torch.Generator().manual_seed(tokens)
    ids = (torch.rand(tokens, 2 * experts, generator=generator).topk(top_k).indices.int() - experts).clamp_min(-1)
    with poisoned(), mock.patch("moebench.kernels.routing.MIN_READS_FOR_CHUNKS", 0 if chunked else 2**62):
        tiles = sort_pairs(ids.to(device), experts, size, False, extra)
        counted = sort_pairs(ids.to(device), experts, size, False, extra, counted=True)
    assert (tiles.chunks is not None) == chunked
    assert not counted.finished.any()
    assert all(torch.equal(getattr(tiles, name), getattr(counted, name)) for name in ("experts", "pairs", "filled"))
    assert -1 <= tiles.experts.min() <= tiles.experts.max() < experts
    for expert in range(experts):
        pairs = (ids.flatten() == expert).nonzero().flatten().tolist()
        own = (tiles.experts == expert).nonzero().flatten().tolist()
        assert len(own) == max(-((extra - len(pairs)) // size), bool(pairs))
        if own:
            padded = pairs + [-1] * (-len(pairs) % size)
            assert tiles.pairs.flatten()[own[0] * size :][: len(padded)].tolist() == padded
            assert tiles.filled[own].tolist() == [size] * (len(own) - 1) + [len(pairs) - size * (len(own) - 1)]
    assert not tiles.filled[tiles.experts < 0].any()


@cache
def small_down(format, extras="plain"):
    return builtin.kernel_projections(seeded(format, 1, 128, 128, extras, "cpu"))[1]


def blank(format, shape, target, extras="plain"):
    hidden, inner, experts, top_k = shape
    return blank_layer(small_down(format, extras), top_k, target, experts, hidden, inner)


def shaped_down(format, experts, hidden, inner):
    """Enough for the rules that choose a plan, and quicker than `blank`."""
    return replace(small_down(format), shape=(experts, hidden, inner))


def spilled_bytes(format, shape, tokens, target, extras, plan=None):
    """For each launch, in a thread."""

    def of(kernel):
        if target.backend == "hip":
            return re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1]
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.metadata_group[f"{kernel.name}.cubin"]]
        return re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]

    return [int(of(kernel)) for kernel in compile_layer(blank(format, shape, target, extras), tokens, plan)]


def compiled(format, shape, tokens, target, extras="plain", plan=None):
    """Each launch's name, shared memory and assembly."""
    kernels = compile_layer(blank(format, shape, target, extras), tokens, plan)
    language = "ptx" if target.backend == "cuda" else "amdgcn"
    assert all(kernel.metadata.enable_fp_fusion for kernel in kernels)
    return [(kernel.name, kernel.metadata.shared, kernel.asm[language]) for kernel in kernels]
