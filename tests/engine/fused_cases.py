"""The fused kernels against their twins, and compiled for a GPU. Each function runs in a process of its own."""

import torch

from moebench.engine.ops import Cache, Ops, Rows
from moebench.formats.facts import format_named
from moebench.formats.weights import Matrix


def _fused(device):
    from moebench.engine.fused import FusedOps
    from moebench.kernels import find_target

    return FusedOps(overlap=find_target().hopper)


def _rows(positions, device):
    slots = torch.arange(len(positions), device=device).flip(0)
    return Rows(slots, torch.tensor(positions, device=device), slots * 3)


def _norms(ops, normal, device):
    update, residual, weight = normal(3, 100), normal(3, 80), normal(80)
    yield from ops.add_norm(update[:, 20:], None, weight, 0.1)
    yield from ops.add_norm(update[:, :80], residual, weight, 1e-6, 0.22)


def _attention(ops, normal, device):
    """A padded prompt, a verification whose keys are split, and a batch that is too large for that."""
    for positions, heads, kv_heads, normed in (
        ([[*range(5), 4]], 12, 1, False),
        ([[62, 63, 64, 65]], 3, 1, True),
        ([[70], [0]], 4, 2, True),
    ):
        rows, shape = _rows(positions, device), (len(positions), kv_heads, 80, 16)
        cache, norms = Cache(normal(*shape), normal(*shape), normal(80, 16)), (normal(16), normal(16))
        qkv = normal(len(positions), 80, (heads + 2 * kv_heads) * 16)[rows.slots[:, None], rows.positions].flatten(0, 1)
        yield from (ops.rotate_and_store(qkv, norms if normed else None, 0.1, rows, cache), cache.keys, cache.values)
        cache = Cache(normal(*shape), normal(*shape), cache.turns)
        yield ops.attend(normal(len(qkv), heads, 16), 0.4, rows, cache)


def _routing(ops, normal, device):
    rows, table = _rows([[0, 1], [5, 6]], device), normal(4, 12).argsort(1)[:, :3].int().contiguous()
    logits = normal(4, 12).argsort(1).bfloat16() / 4 - 1.1  # without ties
    logits[0, table[3, 0]] = torch.nan
    for renormalize, own in ((True, table), (False, None)):
        yield from ops.route(logits, 3, renormalize, own, rows)


def _sampling(ops, normal, device):
    logits, positions = normal(6, 2100), _rows([[3, 4, 5], [9, 10, 11]], device).positions
    logits[0, -1], logits[1, 5], logits[1, 2090] = 9, 9, 9
    settings = torch.tensor([0.0, 1.5], device=device), torch.tensor([1, 2**32 - 1], device=device), positions
    yield from ops.sample(logits, *settings)
    logits[2, 7] = torch.nan
    yield ops.sample(logits, *settings)[0].isfinite()


def _head(ops, normal, device):
    for columns in (96, 256):
        matrix = Matrix.quantize(format_named("int8-a16-g32"), normal(1, 70, columns).float())
        yield ops.int8_projection(matrix, torch.bfloat16)(normal(17, columns))


CASES = {case.__name__.lstrip("_"): case for case in (_norms, _attention, _routing, _sampling, _head)}


def differences(name, device="cpu"):
    """For each result: its relative distance from the twin's, or for whole numbers, 1 if any differs."""

    def results(ops):
        generator = torch.Generator().manual_seed(0)
        return CASES[name](
            ops, lambda *shape: torch.randn(shape, generator=generator).to(device, torch.bfloat16), device
        )

    def distance(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not expected.is_floating_point():
            return float(not torch.equal(actual, expected))
        return ((actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).max().item()

    return [distance(*pair) for pair in zip(results(_fused(device)), results(Ops()), strict=True)]


def compiled_for_hopper():
    """The name, shared memory and PTX of each launch in a prefill and a step of one layer of Qwen3-30B-A3B.

    The tensors hold no data, so reading one on the host would raise, as would mixing one with a tensor of the CPU.
    """
    from types import SimpleNamespace

    from moebench.backends.base import Layer
    from moebench.engine.architecture import architecture_of
    from moebench.engine.decoder import Decoder, Speculation
    from moebench.engine.drafters import Ngram
    from moebench.engine.fused import FusedOps
    from moebench.engine.model import Model, Parts
    from moebench.kernels import Target
    from moebench.kernels.offline import compile_layer
    from moebench.serving.weightless import SHAPES

    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    class NoExperts(Layer):
        def __call__(self, x, weights, ids):
            return x

    weights = SimpleNamespace(device="meta", dtype=torch.bfloat16, first_of=min, experts=lambda *where: None)
    weights.norm = weights.linear = lambda module, *shape: blank(*shape)
    ops, shape = FusedOps(overlap=True), architecture_of(SHAPES["qwen3-30b-a3b"](1))
    parts = Parts(shape, weights, ops, lambda *built_from: NoExperts(), None, 1, 2064)
    model = Model(parts)
    model.stack.sparse[0]._table = blank(4096, 8, dtype=torch.int32)
    codes, scales = blank(1, 151936, 2048, dtype=torch.int8), blank(1, 151936, 64)
    model._head = ops.int8_projection(Matrix(format_named("int8-a16-g32"), codes.shape, codes, scales), torch.bfloat16)
    decoder = Decoder(model, parts, 2048, Speculation(Ngram(), 3))
    like = SimpleNamespace(target=Target("cuda", 90), top_k=1, up=None, down=SimpleNamespace(element="", shape=(1, 1)))
    kernels = compile_layer(like, 1, lambda *unused: (decoder._prefill(128), decoder._step(1)))
    assert all(kernel.metadata.enable_fp_fusion for kernel in kernels)
    return [(kernel.name, kernel.metadata.shared, kernel.asm["ptx"]) for kernel in kernels]
