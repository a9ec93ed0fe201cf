"""One token in two GEMVs: no sort, no atomics, no tensor cores.

A program owns a few rows and its threads split K. In the down projection K runs through all of a token's experts,
so the weighted sum is part of the product. Weights are read once per pair.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import activate
from ..overlap import launch_options, start_next, wait_for_previous
from ..quantize import Rows, empty_quantized, fit_codes, has_token_scales, quantize, scale_of_row, to_codes
from ..weights import Packing, Weights
from .decode import e2m1_pairs, int4_scales, int8_pairs
from .layout import EXCESS, scale_offsets
from .panels import offset_of, panel_columns
from .registers import dot_bytes, load_word, widen_e4m3


def takes_gemv(down: Weights) -> bool:
    """Whether the GEMVs can run that layer. They have no masks, add no bias, and scale 4-bit weights by `factors`."""
    _, hidden, inner = down.shape
    if down.kind == "int4-fp8":
        return False
    return (down.plain if down.kind in EXCESS else down.bias is None) and hidden % 128 == 0 and inner % 128 == 0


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
    quantizes: bool = False  # fp8-channel, int8: each gate-up program quantizes the token, which saves a launch

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        if not takes_gemv(down):
            raise ValueError("the design 'single' needs sizes that are multiples of 128, and no bias or 4-bit clamp")
        top_k = ids.shape[1]
        if down.input_scaling == "static":
            h = empty_quantized(down, ids.numel())
        else:
            h = Rows(x.new_empty(ids.numel(), down.shape[2], dtype=torch.float32 if down.quantizer else x.dtype))
        launches = (Rows(x), up, h, self.up, True), (h, down, Rows(out), self.down, False)
        for source, weights, target, part, gated in launches:
            _, rows, columns = weights.shape
            steps, rest = divmod(columns // 128 * (1 if gated else top_k), part.groups)
            if rest or part.ahead > steps or 128 % part.rows:
                raise ValueError(f"{part} does not fit {rows} rows by {columns} columns")
            apart = weights.input_scaling == "token" and not (gated and self.quantizes)
            operand = quantize(source.values, weights, "first" if gated else "after") if apart else source
            _gemv[(rows // part.rows, len(target.values))](
                source=operand.values,
                source_scales=operand.scales,
                weights=weights.data,
                scales=weights.scales,
                row_scales=weights.row_scales,
                factors=weights.factors,
                source_calibrated=up.input_scales if gated else None,
                calibrated=down.input_scales if gated else None,
                out=target.values,
                out_scales=target.scales,
                ids=ids,
                gates=gates,
                N=rows,
                K=columns,
                TOP_K=top_k,
                KIND=weights.kind,
                PACKING=weights.packing,
                ACTIVATION=weights.activation,
                UP=gated,
                ROWS=part.rows,
                GROUPS=part.groups,
                STEPS=steps,
                AHEAD=part.ahead,
                num_warps=part.warps,
                **launch_options(apart or not gated),
            )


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
    PACKING: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tuple:
    """One step's planes of weights, which are zero for an id of -1, and its words of scales.

    `rows` are the first, the distances from it, which fold into the loads, and the rows among the scales of 8-bit
    weights. Unsigned indices keep the divisions cheap.
    """
    first_row, below, given = rows
    row = first_row + below
    WORDS: tl.constexpr = 16 if PACKING is not None else 128 if KIND == "dense" else 32  # loads per 128 columns
    VECTOR: tl.constexpr = 8 if KIND == "dense" else 4
    PER_EXPERT: tl.constexpr = K // 128
    lane = tl.arange(0, GROUPS * WORDS).to(tl.uint32)[None, :]
    group = step * GROUPS + lane // WORDS
    expert = _expert_of(ids, step, group, PER_EXPERT, GROUPS)
    routed = expert >= 0
    if PER_EXPERT % GROUPS != 0:
        routed = tl.max_constancy(routed, [1, VECTOR])
    if PACKING is not None:
        SIZE: tl.constexpr = 1024 * PACKING.planes
        across = tl.maximum(expert, 0) * (N // 64 * PER_EXPERT) + group % PER_EXPERT
        column = tl.max_contiguous(tl.multiple_of(across * SIZE + lane % 16, [1, VECTOR]), [1, VECTOR])
        weights = weights + column + (row // 64 * PER_EXPERT * SIZE + row % 64 * 16)
        planes = (tl.load(weights, routed, 0),)  # type: tl.tuple
        if PACKING.planes == 2:
            planes += (tl.load(weights + 1024, routed, 0),)
    else:
        BYTES: tl.constexpr = 2 if KIND == "dense" else 1
        PER_WORD: tl.constexpr = 128 // WORDS
        if KIND != "dense":
            weights = weights.to(tl.pointer_type(tl.int32))
        within = offset_of(first_row, group % PER_EXPERT * 128 + lane % WORDS * PER_WORD, N, K, BYTES) // PER_WORD
        column = expert.to(tl.int64) * (N * PER_EXPERT * WORDS) + within
        column = tl.max_contiguous(tl.multiple_of(column, [1, VECTOR]), [1, VECTOR])
        planes = (tl.load(weights + column + below * (panel_columns(K, BYTES) // PER_WORD), routed, 0),)
    words = ()  # type: tl.tuple
    if KIND != "dense":
        if not _rows_share_scales(PACKING):  # one for each thread's four words
            group = step * GROUPS + tl.arange(0, GROUPS * WORDS // 4).to(tl.uint32)[None, :] // (WORDS // 4)
            expert = _expert_of(ids, step, group, PER_EXPERT, GROUPS)
        expert = tl.maximum(expert, 0)
        if KIND == "fp8-block":
            scales += (expert * (N // 128) + given // 128) * PER_EXPERT + group % PER_EXPERT
        elif has_token_scales(KIND) or KIND == "int8-a16":
            scales += expert * N + given + group * 0
        else:
            scales += scale_offsets((expert * (N // 64) + row // 64) * PER_EXPERT + group % PER_EXPERT, row, PACKING)
        words += (load_word(scales, True),)
        if PACKING is not None:
            COUNT: tl.constexpr = PACKING.scale_words
            for word in tl.static_range(1, COUNT):
                words += (load_word(scales + word, True),)
    return planes, words


@triton.constexpr_function
def _rows_share_scales(packing: Packing | None) -> bool:
    return packing is not None and packing.kind == "int4" and packing.scale_words == 0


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
    """[COUNT / 16, 4, 4], with a thread's 16 values matching its 8-bit weights, which then stay in their registers."""
    first = source + tl.arange(0, COUNT // 16)[:, None] * 16 + tl.arange(0, 4)[None, :]
    joined = tl.join(tl.join(tl.load(first), tl.load(first + 8)), tl.join(tl.load(first + 4), tl.load(first + 12)))
    return joined.reshape(COUNT // 16, 4, 4).permute(0, 2, 1)


@triton.jit
def _by_words(x: tl.tensor) -> tl.tuple:
    """The four values that meet each word of 8-bit weights."""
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
    PACKING: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, lanes], whose sum over the lanes is this step's share of the product.

    Where a token has one scale, `source_scales` points to those of codes, or is the scale of a source in 16 bits.
    """
    planes, scales = fetched
    w = planes[0]
    ROWS: tl.constexpr = w.shape[0]
    LANES: tl.constexpr = w.shape[1]
    COLUMNS: tl.constexpr = LANES * (8 if PACKING is not None else 1 if KIND == "dense" else 4)
    lane = tl.arange(0, LANES)[None, :]
    source += step * COLUMNS
    if KIND == "dense":  # One sum for each load leaves the registers to more programs.
        total = tl.sum((w.to(tl.float32) * tl.load(source + lane).to(tl.float32)).reshape(ROWS, LANES // 8, 8), 2)
    elif PACKING is not None:
        x_words = source.to(tl.pointer_type(tl.int32)) + (lane >> 4) * 64 + (lane & 3) * 16 + (lane >> 2 & 3)
        total, x_sum = tl.zeros(w.shape, tl.float32), tl.zeros(lane.shape, tl.float32)
        if KIND != "int4":
            pairs = int8_pairs(w, planes[1]) if KIND == "int8-a16" else e2m1_pairs(w, scales, PACKING)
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
            scale, zero = _int4_scale_and_zero(scales, row, PACKING)
            total = (total * 2.0**42 - x_sum * zero) * (scale * 2.0**-126)
        elif KIND == "int8-a16":
            total = tl.sum(total.reshape(ROWS, LANES // 4, 4), 2) * scales[0].to(tl.float32, bitcast=True)
    else:
        CODE: tl.constexpr = tl.int8 if KIND == "int8" else tl.float8e4nv
        scale = scales[0].to(tl.float32, bitcast=True)
        if KIND == "fp8-block":  # Every program quantizes the input for itself, which saves two launches.
            x = _load_by_sixteens(source, COLUMNS).reshape(LANES // 32, 128).to(tl.float32)
            x, x_scale = fit_codes(x, 1, CODE)
            operand = _by_words(x.to(tl.float32) * x_scale)
        elif source.dtype.element_ty != CODE:
            x = to_codes(_load_by_sixteens(source, COLUMNS).to(tl.float32), source_scales, CODE)
            if KIND == "int8":
                x0, x1, x2, x3 = _by_words(x.to(tl.int32) & 255)
                operand = x0 | x1 << 8 | x2 << 16 | x3 << 24
            else:
                operand = _by_words(x.to(tl.float32))
            scale *= source_scales
        else:
            codes = tl.load(source.to(tl.pointer_type(tl.int32)) + lane)
            operand = codes if KIND == "int8" else widen_e4m3(codes) + widen_e4m3(codes >> 16)
            column = tl.arange(0, LANES // 4).to(tl.uint32)[None, :] * 16 + step * COLUMNS
            scale *= load_word(source_scales + column // K, False).to(tl.float32, bitcast=True)
        if KIND == "int8":
            products = dot_bytes(w, operand)
        else:
            w0, w1 = widen_e4m3(w)
            w2, w3 = widen_e4m3(w >> 16)
            products = w0 * operand[0] + w1 * operand[1] + w2 * operand[2] + w3 * operand[3]
        total = tl.sum(products.reshape(ROWS, LANES // 4, 4), 2) * scale
    return total


@triton.jit
def _int4_scale_and_zero(scales: tl.tuple, row: tl.tensor, PACKING: tl.constexpr) -> tl.tuple:
    """fp32 for each word of codes: the scale as stored, and the zero point times 2^-7."""
    zero = 2.0**-4
    if _rows_share_scales(PACKING):
        low, high = _widen_bf16(scales[0])
        scale = tl.where(row & 8 == 0, low, high)
    else:
        word = int4_scales(scales, PACKING)
        rest, scale = _widen_bf16(word & ~0x1F)
        if PACKING.zeros:
            zero = (word & 0x1F | 0x47800000).to(tl.float32, bitcast=True) - 2.0**16  # whose last bit is worth 2^-7
        if PACKING.fp16:
            scale += rest
    return scale, zero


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
    factors: tl.tensor,
    source_calibrated: tl.tensor,  # each expert's fixed scale for `source`
    calibrated: tl.tensor,  # and for `out`
    out: tl.tensor,
    out_scales: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    KIND: tl.constexpr,
    PACKING: tl.constexpr,
    ACTIVATION: tl.constexpr,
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
    P: tl.constexpr = ACTIVATION.projections if UP else 1
    if P == 2:  # Rows count gate, up, gate, up here, and are stored in runs of 8.
        given = given // 2 + given % 2 * (N // 2)
        first_row, below = _stored_row(first_row), _stored_row(below)
    if UP:
        ids += target
        first_input, expert = target // TOP_K, tl.load(ids)
        weight, gate_scale = tl.load(gates + target), 1.0
        if factors is not None:
            gate_scale = tl.load(factors + 2 * expert, expert >= 0, 0.0)
            weight *= tl.load(factors + 2 * expert + 1, expert >= 0, 0.0)
        if calibrated is not None:
            out_scale = tl.load(calibrated + expert, expert >= 0, 1.0)
    else:
        ids += target * TOP_K
        first_input = target * TOP_K
    row, rows = first_row + below, (first_row, below, given)
    source += first_input * K
    if row_scales is not None:
        scales = row_scales
    if source_scales is not None:
        source_scales += first_input
    early = ()  # type: tl.tuple
    for step in tl.static_range(AHEAD):
        early += (_fetch(weights, scales, ids, rows, step, N, K, KIND, PACKING, GROUPS),)
    if not UP or source_scales is not None:
        wait_for_previous()
    elif source_calibrated is not None:
        source_scales = tl.load(source_calibrated + expert, expert >= 0, 1.0)
    elif has_token_scales(KIND):
        source_scales = scale_of_row(source, K, weights.dtype.element_ty)
    total = _products(early[0], source, source_scales, row, 0, K, KIND, PACKING)
    for step in tl.static_range(1, AHEAD):
        total += _products(early[step], source, source_scales, row, step, K, KIND, PACKING)
    for later in range(AHEAD, STEPS):
        fetched = _fetch(weights, scales, ids, rows, later, N, K, KIND, PACKING, GROUPS)
        total += _products(fetched, source, source_scales, row, later, K, KIND, PACKING)
    if UP:
        if P == 2:
            gate, up = tl.sum(total, 1).reshape(ROWS // 2, 2).split()
            h = activate(gate * gate_scale, up, ACTIVATION, HOPPER=True)
        else:
            h = activate(None, tl.sum(total, 1), ACTIVATION, HOPPER=True)
        if calibrated is None:
            h = tl.where(expert >= 0, h * weight, 0.0)
        else:  # A fixed scale rounds a weighted value to another code.
            h = to_codes(tl.where(expert >= 0, h, 0.0), out_scale, out.dtype.element_ty)
            tl.store(out_scales + target, tl.where(expert >= 0, out_scale * weight, 0.0))
        tl.store(out + target * (N // P) + tl.program_id(0) * (ROWS // P) + tl.arange(0, ROWS // P), h)
    else:
        tl.store(out + target * N + tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.sum(total, 1))
