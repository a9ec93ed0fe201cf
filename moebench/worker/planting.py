"""A seeded router, and tokens for which it makes given choices, each by a wide margin.

So the key `routing` keeps its meaning, and no rounding in a right router changes a choice. The router's rows are
orthogonal, which makes it easy to move a token to any logits. Its columns come in equal pairs, so a token's columns can
trade places within those pairs, which changes every output and no logit.

All of this is in fp64, so that two versions of torch round to the same tokens.
"""

import torch
from torch import Tensor

from moebench.formats.block import Block
from moebench.specs import BlockConfig

GAIN = 2.0  # the length of a router's row: planted logits then leave a token at about its size
LARGEST_BIAS = {"scores": 0.15, "logits": 1.5}  # well above the margins, so that a router without it chooses otherwise
ROWS_AT_ONCE = 1024
# Ranges of what the router ranks by, which is the score plus its bias. A group is open if the token may choose from it.
CHOSEN, PASSED_OVER, CLOSED = (0.60, 0.70), (0.51, 0.55), (0.20, 0.22)
# A decoy beats a chosen expert, but its group stays closed, so only a router without groups takes it.
DECOY = 0.74  # where a group counts its best two: 0.74 + 0.22 is less than twice 0.51
LEADER, FOLLOWER, DECOY_BETWEEN = (0.70, 0.74), (0.60, 0.62), 0.66  # where it counts its best alone
SOFTMAX_SLOPE, SOFTMAX_CENTRE = 12.0, 0.65  # chosen logits lie near 0, where 16 bits round least
# A biased softmax ranks by probabilities near 1 / experts, so its scores and bias are scaled by this over the experts.
# No score is as much as 1 / 1.4 below their mean, so every probability is positive.
BIASED_SOFTMAX_SPREAD = 1.4


def seeded_router(config: BlockConfig, top_k: int, experts: int, width: int, seed: int, dtype: torch.dtype) -> Block:
    """On the CPU."""
    generator = torch.Generator().manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(width // 2, experts, generator=generator, dtype=torch.float64)).Q
    router = (basis.T * GAIN / 2**0.5).to(dtype).repeat_interleave(2, 1)
    if config.router_bias == "none":
        return Block(config, top_k, router)
    steps = torch.linspace(-1, 1, experts, dtype=torch.float32)[torch.randperm(experts, generator=generator)]
    bias = steps * LARGEST_BIAS[config.router_bias]
    if config.router_bias == "logits":
        return Block(config, top_k, router, logit_bias=bias.to(dtype))
    return Block(config, top_k, router, score_bias=bias * _score_unit(config, experts))


def planted(block: Block, x: Tensor, ids: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens near x [M, D], with the router's fp32 weights and ids for them.

    These are the given ids [M, k], except those that lie in more groups than the router allows.
    """
    router, parts = block.router.double(), []
    for rows, wanted in zip(x.split(ROWS_AT_ONCE), ids.split(ROWS_AT_ONCE), strict=True):
        logits = _logits(block, _ranked(block, wanted.long(), generator))
        for _ in range(2):  # the second step makes up for the rounding of the router, and of an outlier
            wide = rows.double()
            rows = torch.addmm(wide, logits - wide @ router.T, router, alpha=GAIN**-2).to(x.dtype)
        weights, chosen = block.route(rows.double())
        parts.append((rows, weights.float(), chosen))
    tokens, weights, chosen = (torch.cat(part) for part in zip(*parts, strict=True))
    return tokens, weights, chosen


def with_pairs_swapped(x: Tensor, generator: torch.Generator) -> Tensor:
    """A random half of the pairs of columns."""
    swaps = torch.randint(2, (x.shape[-1] // 2, 1), generator=generator, device=x.device, dtype=torch.bool)
    pairs = x.unflatten(-1, (-1, 2))
    swapped: Tensor = pairs.flip(-1).where(swaps, pairs)
    return swapped.flatten(-2)


def _ranked(block: Block, ids: Tensor, generator: torch.Generator) -> Tensor:
    """[M, all experts]."""
    config, (tokens, top_k), experts = block.config, ids.shape, len(block.router)
    size = experts // config.expert_groups

    def uniform(low: float = 0, high: float = 1, columns: int = experts) -> Tensor:
        unit = torch.rand(tokens, columns, generator=generator, device=ids.device, dtype=torch.float64)
        return low + (high - low) * unit

    def by_group(values: Tensor) -> Tensor:
        return values.view(tokens, config.expert_groups, size)

    def marked(places: Tensor, columns: int = experts) -> Tensor:
        return torch.zeros(tokens, columns, dtype=torch.bool, device=ids.device).scatter_(1, places, True)

    # The groups with the most wanted experts are open. A wanted expert outside them gives way to any other inside.
    wanted = marked(ids)
    demand = by_group(wanted).sum(2) + uniform(columns=config.expert_groups)
    open_groups = marked(demand.topk(config.top_groups).indices, config.expert_groups)
    is_open = open_groups.repeat_interleave(size, 1)
    chosen = marked(((wanted + uniform()) * is_open).topk(top_k).indices)
    ranked = uniform(*CHOSEN).where(chosen, uniform(*PASSED_OVER).where(is_open, uniform(*CLOSED)))
    if config.top_groups == config.expert_groups:
        return ranked
    decoy = marked((uniform() * ~is_open).argmax(1, keepdim=True))
    if config.scoring_members == 2:
        return ranked.masked_fill(decoy, DECOY)
    leaders = chosen & (by_group(chosen).cumsum(2) == 1).flatten(1)
    ranked = uniform(*LEADER).where(leaders, uniform(*FOLLOWER).where(chosen, ranked))
    return ranked.masked_fill(decoy & (leaders.sum(1, keepdim=True) == config.top_groups), DECOY_BETWEEN)


def _score_unit(config: BlockConfig, experts: int) -> float:
    return BIASED_SOFTMAX_SPREAD / experts if (config.scoring, config.router_bias) == ("softmax", "scores") else 1


def _logits(block: Block, ranked: Tensor) -> Tensor:
    """Without their bias."""
    unit = _score_unit(block.config, len(block.router))
    scores = ranked if block.score_bias is None else ranked - block.score_bias / unit
    if block.config.scoring == "softmax" and block.score_bias is not None:
        logits = (BIASED_SOFTMAX_SPREAD * (scores - scores.mean(1, keepdim=True))).log1p()
    elif block.config.scoring == "softmax":
        logits = SOFTMAX_SLOPE * (scores - SOFTMAX_CENTRE)
    else:
        logits = scores.logit() if block.config.scoring == "sigmoid" else scores.square().expm1().log()
    return logits if block.logit_bias is None else logits - block.logit_bias
