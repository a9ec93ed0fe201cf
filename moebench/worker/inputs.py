"""A case's seeded inputs, and a fingerprint that shows whether two processes got the same ones."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from moebench.backends.base import Draw
from moebench.formats.block import Block
from moebench.formats.facts import format_named
from moebench.specs import TrialSpec
from moebench.worker.planting import planted
from moebench.worker.routing import route


@dataclass(frozen=True)
class Draws:
    """The fields of `Draw`, stacked on a first axis."""

    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    global_ids: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.x, self.topk_weights, self.topk_ids, self.global_ids

    def draw(self, index: int) -> Draw:
        return Draw(*(tensor[index % len(self)] for tensor in self.tensors()))


def seeded_draws(spec: TrialSpec, device: str, normalized: bool = False, block: Block | None = None) -> Draws:
    generator = torch.Generator(device).manual_seed(spec.seed + 7919 * (spec.tokens + 1))
    shape = (spec.draws, spec.tokens)

    def uniform(*rest: int) -> Tensor:
        return torch.rand(*shape, *rest, generator=generator, device=device, dtype=torch.float32)

    global_ids = route(spec.routing, *shape, spec.experts * spec.ep, spec.top_k, generator)
    global_ids = global_ids.masked_fill(uniform(1) < spec.padding, -1)
    # Magnitudes differ by token and by run of 128 columns, so that a misplaced activation scale shows.
    magnitudes = torch.exp2(uniform(1) + uniform(-(-spec.width // 128)) - 1)
    dtype = getattr(torch, format_named(spec.format).dtype)
    x = torch.randn(*shape, spec.width, generator=generator, device=device, dtype=dtype)
    x *= magnitudes.to(dtype).repeat_interleave(128, -1)[..., : spec.width]
    if block:
        return routed_by(block, x, global_ids, spec.experts, generator)
    weights = (2 * uniform(spec.top_k)).softmax(-1)
    if not normalized:  # as in DeepSeek and OLMoE; a sum of 1 would hide a kernel that renormalizes or drops them
        weights *= torch.exp2(2 * uniform(1) - 1)
    return Draws(x, weights, global_ids.masked_fill(global_ids >= spec.experts, -1), global_ids)


def routed_by(block: Block, x: Tensor, global_ids: Tensor, experts: int, generator: torch.Generator) -> Draws:
    """Draws whose tokens are moved so that the block's router makes these choices. This rank has `experts`."""
    flat = planted(block, x.flatten(0, 1), global_ids.flatten(0, 1), generator)
    tokens, weights, ids = (tensor.unflatten(0, x.shape[:2]) for tensor in flat)
    return Draws(tokens, weights, ids.masked_fill(ids >= experts, -1), ids)


def routed_load(draws: Draws, experts: int) -> tuple[float, float]:
    """Means over the draws: the experts that get a token, and the (token, expert) pairs on this rank."""
    ids = draws.topk_ids.flatten(1).long()
    used = torch.zeros(len(draws), experts + 1, device=ids.device, dtype=torch.int32).scatter_(1, ids + 1, 1)[:, 1:]
    return used.sum().item() / len(draws), (ids >= 0).sum().item() / len(draws)


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Hashes both ends of each tensor: seeded data that differs anywhere differs there."""
    flat = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    ends = torch.cat([end for data in flat for end in (data[:256], data[-256:])])
    return hashlib.sha256(bytes(ends.tolist())).hexdigest()[:16]
