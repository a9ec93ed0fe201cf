"""One token in two GEMVs: no sort, no atomics, no tensor cores.

A program owns a few rows and its threads split K. In the down projection K runs through all of a token's experts,
so the weighted sum is part of the product. Weights are read once per pair.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..overlap import start_next, wait_for_previous
from ..quantize import divide, fit_e4m3, quantize, scale_of_row
from ..weights import Weights
from .decode import e2m1_pairs
from .layout import is_packed, scale_offsets
from .panels import offset_of, panel_columns
from .registers import load_word, swiglu, widen_e4m3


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
    quantizes: bool = False  # fp8-channel: each gate-up program quantizes the token for itself, which saves a launch

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        top_k = ids.shape[1]
        h = x.new_empty(ids.numel(), down.shape[2], dtype=torch.float32 if down.quantizer else x.dtype)
        for source, weights, target, part, gated in ((x, up, h, self.up, True), (h, down, out, self.down, False)):
            _, rows, columns = weights.shape
            steps, rest = divmod(columns // 128 * (1 if gated else top_k), part.groups)
            if rest or part.ahead > steps or 128 % part.rows:
                raise ValueError(f"{part} does not fit {rows} rows by {columns} columns")
            apart = weights.kind == "fp8-channel" and not (gated and self.quantizes)
            operand = quantize(source, columns, "first" if gated else "after") if apart else (source, None)
            _gemv[(rows // part.rows, len(target))](
                *operand, weights.data, weights.scales, weights.row_scales, target, ids, gates, rows, columns, top_k,
                weights.kind, gated, part.rows, part.groups, steps, part.ahead,
                num_warps=part.warps, launch_pdl=apart or not gated,
            )  # fmt: skip


@triton.jit
def _fetch(
    weights: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    rows: tl.tuple,
    step: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """One step's weights, which are zero for an id of -1, and two words of scales, of which a format may use fewer.

    `rows` are the first, the distances from it, which fold into the loads, and the rows among the scales of 8-bit
    weights. Unsigned indices keep the divisions cheap.
    """
    first_row, below, given = rows
    row = first_row + below
    WORDS: tl.constexpr = 16 if is_packed(KIND) else 128 if KIND == "dense" else 32  # loads per 128 columns
    VECTOR: tl.constexpr = 8 if KIND == "dense" else 4
    PER_EXPERT: tl.constexpr = K // 128
    lane = tl.arange(0, GROUPS * WORDS).to(tl.uint32)[None, :]
    group = step * GROUPS + lane // WORDS
    expert = _expert_of(ids, step, group, PER_EXPERT, GROUPS)
    routed = expert >= 0
    if PER_EXPERT % GROUPS != 0:
        routed = tl.max_constancy(routed, [1, VECTOR])
    if is_packed(KIND):
        across = tl.maximum(expert, 0) * (N // 64 * PER_EXPERT) + group % PER_EXPERT
        column = tl.max_contiguous(tl.multiple_of(across * 1024 + lane % 16, [1, VECTOR]), [1, VECTOR])
        w = tl.load(weights + column + (row // 64 * PER_EXPERT * 1024 + row % 64 * 16), routed, 0)
    else:
        BYTES: tl.constexpr = 2 if KIND == "dense" else 1
        PER_WORD: tl.constexpr = 128 // WORDS
        if KIND != "dense":
            weights = weights.to(tl.pointer_type(tl.int32))
        within = offset_of(first_row, group % PER_EXPERT * 128 + lane % WORDS * PER_WORD, N, K, BYTES) // PER_WORD
        column = expert.to(tl.int64) * (N * PER_EXPERT * WORDS) + within
        column = tl.max_contiguous(tl.multiple_of(column, [1, VECTOR]), [1, VECTOR])
        w = tl.load(weights + column + below * (panel_columns(K, BYTES) // PER_WORD), routed, 0)
    first = w
    if KIND != "dense":
        if KIND != "int4":  # one for each thread's four words
            group = step * GROUPS + tl.arange(0, GROUPS * WORDS // 4).to(tl.uint32)[None, :] // (WORDS // 4)
            expert = _expert_of(ids, step, group, PER_EXPERT, GROUPS)
        expert = tl.maximum(expert, 0)
        if is_packed(KIND):
            scales += scale_offsets((expert * (N // 64) + row // 64) * PER_EXPERT + group % PER_EXPERT, row, KIND)
        elif KIND == "fp8-block":
            scales += (expert * (N // 128) + given // 128) * PER_EXPERT + group % PER_EXPERT
        else:
            scales += expert * N + given + group * 0
        first = load_word(scales, True)
    return w, first, load_word(scales + 1, True) if KIND == "nvfp4" else first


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
def _by_words(x: tl.tensor) -> tl.tuple:
    """The four values that meet each word of FP8 weights."""
    even, odd = x.reshape(1, x.numel // 4, 2, 2).split()
    x0, x2 = even.split()
    x1, x3 = odd.split()
    return x0, x1, x2, x3


@triton.jit
def _products(
    fetched: tl.tuple,
    source: tl.tensor,
    source_scales: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, lanes], whose sum over the lanes is this step's share of the product.

    In fp8-channel, `source_scales` points to the scales of codes. For a source not yet quantized, it is the scale.
    """
    w, first, second = fetched
    ROWS: tl.constexpr = w.shape[0]
    LANES: tl.constexpr = w.shape[1]
    COLUMNS: tl.constexpr = LANES * (8 if is_packed(KIND) else 1 if KIND == "dense" else 4)
    lane = tl.arange(0, LANES)[None, :]
    source += step * COLUMNS
    if KIND == "dense":  # One sum for each load leaves the registers to more programs.
        total = tl.sum((w.to(tl.float32) * tl.load(source + lane).to(tl.float32)).reshape(ROWS, LANES // 8, 8), 2)
    elif is_packed(KIND):
        x_words = source.to(tl.pointer_type(tl.int32)) + (lane >> 4) * 64 + (lane & 3) * 16 + (lane >> 2 & 3)
        total, x_sum = tl.zeros(w.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
        pairs = w if KIND == "int4" else e2m1_pairs(w, first, second, KIND)
        for p in tl.static_range(4):
            even, odd = _widen_bf16(load_word(x_words + 4 * p, False))
            if KIND == "int4":  # Masked codes are valid, tiny fp32 numbers, so a weight costs one AND and one FMA.
                x_sum += even + odd
                total += (w & (15 << 4 * p)).to(tl.float32, bitcast=True) * (even * 2.0 ** (100 - 4 * p))
                total += (w >> 16 & (15 << 4 * p)).to(tl.float32, bitcast=True) * (odd * 2.0 ** (100 - 4 * p))
            else:
                low, high = _widen_bf16(pairs[p])
                total = total + low * even + high * odd
        if KIND == "int4":
            low, high = _widen_bf16(first)
            total = (total * 2.0**42 - x_sum * 2.0**-4) * (tl.where(row & 8 == 0, low, high) * 2.0**-126)
    else:
        scale = first.to(tl.float32, bitcast=True)
        if KIND == "fp8-block":  # Every program quantizes the input for itself, which saves two launches.
            x, x_scale = fit_e4m3(_load_by_sixteens(source, COLUMNS).reshape(LANES // 32, 128).to(tl.float32), 1)
            x0, x1, x2, x3 = _by_words(x.to(tl.float8e4nv).to(tl.float32) * x_scale)
        elif source.dtype.element_ty != tl.float8e4nv:
            x = divide(_load_by_sixteens(source, COLUMNS).to(tl.float32), source_scales)
            x0, x1, x2, x3 = _by_words(x.to(tl.float8e4nv).to(tl.float32))
            scale *= source_scales
        else:
            codes = tl.load(source.to(tl.pointer_type(tl.int32)) + lane)
            x0, x1 = widen_e4m3(codes)
            x2, x3 = widen_e4m3(codes >> 16)
            column = tl.arange(0, LANES // 4).to(tl.uint32)[None, :] * 16 + step * COLUMNS
            scale *= load_word(source_scales + column // K, False).to(tl.float32, bitcast=True)
        w0, w1 = widen_e4m3(w)
        w2, w3 = widen_e4m3(w >> 16)
        total = tl.sum((w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3).reshape(ROWS, LANES // 4, 4), 2) * scale
    return total


@triton.jit
def _stored_row(row: tl.tensor) -> tl.tensor:
    return row // 16 * 16 + row % 2 * 8 + row // 2 % 8


@triton.jit
def _widen_bf16(pairs: tl.tensor) -> tl.tensor:
    return (pairs << 16).to(tl.float32, bitcast=True), (pairs & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _gemv(
    source: tl.tensor,
    source_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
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
    first_row, below = (tl.program_id(0) * ROWS).to(tl.uint32), tl.arange(0, ROWS).to(tl.uint32)[:, None]
    given = first_row + below
    if UP:  # Rows count gate, up, gate, up here, and are stored in runs of 8.
        given = given // 2 + given % 2 * (N // 2)
        first_row, below = _stored_row(first_row), _stored_row(below)
        ids += target
        first_input, expert = target // TOP_K, tl.load(ids)
        weight, gate_scale = tl.load(gates + target), 1.0
        if is_packed(KIND):
            gate_scale = tl.load(row_scales + 2 * expert, expert >= 0, 0.0)
            weight *= tl.load(row_scales + 2 * expert + 1, expert >= 0, 0.0)
    else:
        ids += target * TOP_K
        first_input = target * TOP_K
    row, rows = first_row + below, (first_row, below, given)
    source += first_input * K
    if KIND == "fp8-channel":
        scales = row_scales
    if source_scales is not None:
        source_scales += first_input
    early = ()  # type: tl.tuple
    for step in tl.static_range(AHEAD):
        early += (_fetch(weights, scales, ids, rows, step, N, K, KIND, GROUPS),)
    if not UP or source_scales is not None:
        wait_for_previous()
    elif KIND == "fp8-channel":
        source_scales = scale_of_row(source, K)
    total = _products(early[0], source, source_scales, row, 0, K, KIND)
    for step in tl.static_range(1, AHEAD):
        total += _products(early[step], source, source_scales, row, step, K, KIND)
    for later in range(AHEAD, STEPS):
        fetched = _fetch(weights, scales, ids, rows, later, N, K, KIND, GROUPS)
        total += _products(fetched, source, source_scales, row, later, K, KIND)
    if UP:
        gate, up = tl.sum(total, 1).reshape(ROWS // 2, 2).split()
        h = tl.where(expert >= 0, swiglu(gate * gate_scale, up) * weight, 0.0)
        tl.store(out + target * (N // 2) + tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2), h)
    else:
        tl.store(out + target * N + tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.sum(total, 1))
