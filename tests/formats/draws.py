"""Inputs with the harness's distribution, for tests that need no harness."""

import torch

from moebench.formats.variants import VARIANTS as NAMES
from moebench.formats.variants import variant_named
from moebench.worker.reference import ROUNDINGS, reference

VARIANTS = {"plain": {}} | {name: {"variant": variant_named(name)} for name in NAMES if name != "swiglu"}


def draw(experts, tokens, top_k, seed=0):
    count, _, hidden = experts.w1.shape
    generator = torch.Generator().manual_seed(1000 + seed)

    def factors(size):
        return torch.exp2(2 * torch.rand(size, generator=generator) - 1)

    x = torch.randn(tokens, hidden, generator=generator) * factors(tokens)[:, None]
    x *= factors(-(-hidden // 128)).repeat_interleave(128)[:hidden]
    logits, ids = torch.randn(tokens, count, generator=generator).topk(top_k)
    weights = logits.sigmoid() if experts.weight_on_input else logits.softmax(1)
    return x.to(getattr(torch, experts.format.dtype)), weights, ids.int()


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm().clamp_min(1e-30))


def rounded_references(experts, x, weights, ids, rule):
    return (reference(experts, x, weights, ids, rule, rounding) for rounding in (ROUNDINGS if rule else ()))
