"""One token in two launches: no sort, no atomics, no tensor cores.

A program owns a few rows and its threads split K. In the down projection K runs through all of a token's experts,
so the weighted sum is part of the product. Weights are read once per pair.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..overlap import start_next, wait_for_previous
from ..quantize import fit_e4m3
from ..weights import Weights
from .layout import scale_offsets
from .registers import int4_scales, load_word, swiglu, widen_e4m3


@dataclass(frozen=True)
class Slice:
    rows: int = 8
    groups: int = 16  # runs of 128 columns per step; must divide the total
    warps: int = 4
    ahead: int = 1  # steps whose weights are loaded before any input is read


@dataclass(frozen=True)
class Single:
    up: Slice
    down: Slice

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        top_k = ids.shape[1]
        h = x.new_empty(ids.numel(), down.shape[2], dtype=torch.float32 if down.kind == "fp8-block" else x.dtype)
        for source, weights, target, part, gated in ((x, up, h, self.up, True), (h, down, out, self.down, False)):
            _, rows, columns = weights.shape
            steps, rest = divmod(columns // 128 * (1 if gated else top_k), part.groups)
            if rest or part.ahead > steps:
                raise ValueError(f"{part} does not fit {columns} columns")
            _gemv[(rows // part.rows, len(target))](
                source, weights.data, weights.scales, target, ids, gates, rows, columns, top_k, weights.kind, gated,
                part.rows, part.groups, steps, part.ahead, num_warps=part.warps, launch_pdl=not gated,
            )  # fmt: skip


@triton.jit
def _fetch(
    weights: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """One step's weights, which are zero for an id of -1, and scales. Unsigned indices keep the divisions cheap."""
    WORDS: tl.constexpr = 16 if KIND == "int4" else 32 if KIND == "fp8-block" else 128  # loads per 128 columns
    VECTOR: tl.constexpr = 8 if KIND == "dense" else 4
    PER_EXPERT: tl.constexpr = K // 128
    lane = tl.arange(0, GROUPS * WORDS).to(tl.uint32)[None, :]
    group = step * GROUPS + lane // WORDS
    expert = _expert_of(ids, step, group, PER_EXPERT, GROUPS)
    routed = expert >= 0
    if PER_EXPERT % GROUPS != 0:
        routed = tl.max_constancy(routed, [1, VECTOR])
    if KIND == "int4":
        across = tl.maximum(expert, 0) * (N // 64 * PER_EXPERT) + group % PER_EXPERT
        down = row // 64 * PER_EXPERT
        column = tl.max_contiguous(tl.multiple_of(across * 1024 + lane % 16, [1, VECTOR]), [1, VECTOR])
        w = tl.load(weights + column + (down * 1024 + row % 64 * 16), routed, 0)
        scale_words = load_word(scales + scale_offsets(across + down, row), True)
    else:
        if KIND == "fp8-block":
            weights = weights.to(tl.pointer_type(tl.int32))
        column = expert.to(tl.int64) * (N * PER_EXPERT * WORDS) + (group % PER_EXPERT * WORDS + lane % WORDS)
        column = tl.max_contiguous(tl.multiple_of(column, [1, VECTOR]), [1, VECTOR])
        w = tl.load(weights + column + row * (PER_EXPERT * WORDS), routed, 0)
        scale_words = w
        if KIND == "fp8-block":  # one scale for each thread's 16 columns
            group = step * GROUPS + tl.arange(0, GROUPS * 8).to(tl.uint32)[None, :] // 8
            expert = tl.maximum(_expert_of(ids, step, group, PER_EXPERT, GROUPS), 0)
            scale_words = load_word(scales + (expert * (N // 128) + row // 128) * PER_EXPERT + group % PER_EXPERT, True)
    return w, scale_words


@triton.jit
def _expert_of(
    ids: tl.tensor, step: tl.tensor, group: tl.tensor, PER_EXPERT: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    if PER_EXPERT % GROUPS == 0:
        expert = tl.load(ids + step * GROUPS // PER_EXPERT)
    else:
        expert = load_word(ids + group // PER_EXPERT, True)
    return expert


@triton.jit
def _load_by_sixteens(source: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """[COUNT / 16, 4, 4], with a thread's 16 values matching its FP8 weights, which then stay in their registers."""
    first = source + tl.arange(0, COUNT // 16)[:, None] * 16 + tl.arange(0, 4)[None, :]
    joined = tl.join(tl.join(tl.load(first), tl.load(first + 8)), tl.join(tl.load(first + 4), tl.load(first + 12)))
    return joined.reshape(COUNT // 16, 4, 4).permute(0, 2, 1)


@triton.jit
def _products(w: tl.tensor, scale_words: tl.tensor, source: tl.tensor, row: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """fp32 [rows, lanes], whose sum over the lanes is this step's share of the product."""
    ROWS: tl.constexpr = w.shape[0]
    LANES: tl.constexpr = w.shape[1]
    lane = tl.arange(0, LANES)[None, :]
    if KIND == "dense":
        total = w.to(tl.float32) * tl.load(source + lane).to(tl.float32)
    elif KIND == "fp8-block":  # Every program quantizes the input for itself, which saves two launches.
        scaled, scale = fit_e4m3(_load_by_sixteens(source, 4 * LANES).reshape(LANES // 32, 128).to(tl.float32), 1)
        even, odd = (scaled.to(tl.float8e4nv).to(tl.float32) * scale).reshape(1, LANES, 2, 2).split()
        x0, x2 = even.split()
        x1, x3 = odd.split()
        w0, w1 = widen_e4m3(w)
        w2, w3 = widen_e4m3(w >> 16)
        total = tl.sum((w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3).reshape(ROWS, LANES // 4, 4), 2)
        total *= scale_words.to(tl.float32, bitcast=True)
    else:  # Masked codes are valid, tiny fp32 numbers, so an int4 weight costs one AND and one FMA.
        x_words = source.to(tl.pointer_type(tl.int32)) + (lane >> 4) * 64 + (lane & 3) * 16 + (lane >> 2 & 3)
        total, x_sum = tl.zeros(w.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
        for p in tl.static_range(4):
            word = load_word(x_words + 4 * p, False)
            even, odd = (word << 16).to(tl.float32, bitcast=True), (word & -0x10000).to(tl.float32, bitcast=True)
            x_sum += even + odd
            total += (w & (15 << 4 * p)).to(tl.float32, bitcast=True) * (even * 2.0 ** (100 - 4 * p))
            total += (w >> 16 & (15 << 4 * p)).to(tl.float32, bitcast=True) * (odd * 2.0 ** (100 - 4 * p))
        total = (total * 2.0**49 - 8 * x_sum) * int4_scales(scale_words, row)
    return total


@triton.jit
def _gemv(
    source: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    KIND: tl.constexpr,
    UP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    STEPS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    start_next()
    target = tl.program_id(1)  # a pair on the way up, a token on the way down
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.uint32)[:, None]
    if UP:
        inner, is_up = row // 2, row % 2
        row = inner // 8 * 16 + is_up * 8 + inner % 8 if KIND == "int4" else inner + is_up * (N // 2)
        ids += target
        source += target // TOP_K * K
        routed = tl.load(ids) >= 0
    else:
        ids += target * TOP_K
        source += target * TOP_K * K
    early = ()  # type: tl.tuple
    for step in tl.static_range(AHEAD):
        early += (_fetch(weights, scales, ids, row, step, N, K, KIND, GROUPS),)
    if not UP:
        wait_for_previous()
    total = _products(early[0][0], early[0][1], source, row, KIND)
    for step in tl.static_range(1, AHEAD):
        total += _products(early[step][0], early[step][1], source + step * GROUPS * 128, row, KIND)
    for later in range(AHEAD, STEPS):
        w, scale_words = _fetch(weights, scales, ids, row, later, N, K, KIND, GROUPS)
        total += _products(w, scale_words, source + later * GROUPS * 128, row, KIND)
    if UP:
        gate, up = tl.sum(total, 1).reshape(ROWS // 2, 2).split()
        h = tl.where(routed, swiglu(gate, up) * tl.load(gates + target), 0.0)
        tl.store(out + target * (N // 2) + tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2), h)
    else:
        tl.store(out + target * N + tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.sum(total, 1))
