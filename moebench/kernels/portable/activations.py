"""Quantizes a projection's input by any rule, into the operand of a dot."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..overlap import launch_options, start_next, wait_for_previous
from ..weights import Quantizer
from .elements import largest_of, mantissa_of, nearest, power_of_two

ELEMENTS = 2048  # that a program holds at a time


def quantize_input(
    values: Tensor,
    quantizer: Quantizer,
    native: bool,
    ids: Tensor | None = None,
    gates: Tensor | None = None,
    expert_scales: Tensor | None = None,
    overlap: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Codes [rows, K], and the fp32 scales that are left to apply: [rows, 1], or [rows, K/128] for that rule.

    With `ids` there is a row for each pair, from a row of `values` for each token or pair, times its gate if given.
    A pair without an expert is neither read nor written.

    The codes of NVFP4 and MX come multiplied by their group's scale, which bf16 holds exactly. Those of e4m3 are
    fp16 unless `native`. `overlap` is the place among overlapped launches: "first", or "after" another.
    """
    rows, columns = len(values) if ids is None else ids.numel(), values.shape[1]
    group = quantizer.group or columns
    groups, width = rows * (columns // group), min(triton.next_power_of_2(group), ELEMENTS)

    def launch(given: Tensor | None, codes: Tensor | None, scales: Tensor | None) -> None:
        _quantize_groups[(triton.cdiv(groups, ELEMENTS // width),)](
            values=values,
            ids=ids,
            gates=gates,
            given=given,
            codes=codes,
            scales=scales,
            groups=groups,
            K=columns,
            READERS=rows // len(values),
            ELEMENT=quantizer.element,
            SCALING=quantizer.scaling,
            INTEGER_STEPS=float(quantizer.integer_steps),
            GROUP=group,
            BLOCK=ELEMENTS // width,
            WIDTH=width,
            OVERLAP=overlap is not None,
            **launch_options(overlap == "after"),
        )

    given = expert_scales
    if quantizer.scaling == "tensor":
        largest = values.new_empty(rows, dtype=torch.float32)
        launch(given=None, codes=None, scales=largest)
        given = largest.amax()
    codes, scales = values.new_empty(rows, columns, dtype=_code_dtype(quantizer, native)), None
    if quantizer.scaling == "nvfp4" or not quantizer.microscaled:
        scales = values.new_empty(rows, 1 if quantizer.microscaled else columns // group, dtype=torch.float32)
    launch(given, codes, scales)
    return codes, scales


def _code_dtype(quantizer: Quantizer, native: bool) -> torch.dtype:
    if quantizer.microscaled:
        return torch.bfloat16
    if quantizer.element == "int8":
        return torch.int8
    return torch.float8_e4m3fn if native else torch.float16


@triton.jit(do_not_specialize=["groups"])
def _quantize_groups(
    values: tl.tensor,
    ids: tl.tensor,
    gates: tl.tensor,
    given: tl.tensor,  # each expert's calibrated scale, or the whole input's largest magnitude
    codes: tl.tensor,  # None: `scales` only receives each group's largest magnitude
    scales: tl.tensor,
    groups: tl.tensor,
    K: tl.constexpr,
    READERS: tl.constexpr,  # rows that come from one row of `values`
    ELEMENT: tl.constexpr,
    SCALING: tl.constexpr,
    INTEGER_STEPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Many inputs lie exactly between two codes, so every operation here rounds just as the reference's does."""
    if OVERLAP:
        start_next()
        wait_for_previous()
    group = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, first = group // (K // GROUP), group % (K // GROUP) * GROUP
    used = group < groups
    if ids is not None:
        expert = tl.load(ids + row, used, -1)
        used = expert >= 0
    source = values + row // READERS * K + first

    largest = tl.zeros([BLOCK, 1], tl.float32)
    if SCALING == "tensor" and codes is not None:
        largest += tl.load(given)
    elif SCALING != "static":
        for start in range(0, GROUP, WIDTH):
            column = start + tl.arange(0, WIDTH)[None, :]
            piece = _load_input(source + column, used & (column < GROUP), gates, row, used)
            largest = tl.maximum(largest, tl.max(tl.abs(piece), 1, keep_dims=True))

    if codes is None:
        tl.store(scales + group, largest, group < groups)
    else:
        MICROSCALED: tl.constexpr = codes.dtype.element_ty == tl.bfloat16
        if SCALING == "nvfp4":
            calibrated = tl.load(given + expert, used, 1.0)
            scale = nearest(largest * (1 / 6) * tl.div_rn(1.0, calibrated), "e4m3")
            inverse = tl.where(scale == 0, 0.0, tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale * calibrated)))
            tl.store(scales + row, calibrated, used & (first == 0))
        elif MICROSCALED:
            e8m0 = _mx_scale(largest, ELEMENT, SCALING)
            scale, inverse = power_of_two(e8m0), power_of_two(254 - e8m0)
        else:
            if SCALING == "static":
                scale = tl.load(given + expert, used, 1.0)
            elif ELEMENT == "int8":
                scale = tl.div_rn(tl.maximum(largest, 1e-10), INTEGER_STEPS)
            else:
                scale = tl.maximum(tl.div_rn(largest, 448.0), 1 / (448 * 512))
            tl.store(scales + group, scale, used)
        for start in range(0, GROUP, WIDTH):
            column = start + tl.arange(0, WIDTH)[None, :]
            piece = _load_input(source + column, used & (column < GROUP), gates, row, used)
            if MICROSCALED:
                piece = nearest(piece * inverse, ELEMENT) * scale
            else:
                piece = nearest(tl.div_rn(piece, scale), ELEMENT)
            tl.store(codes + group * GROUP + column, piece.to(codes.dtype.element_ty), used & (column < GROUP))


@triton.jit
def _load_input(places: tl.tensor, inside: tl.tensor, gates: tl.tensor, row: tl.tensor, used: tl.tensor) -> tl.tensor:
    """fp32. A gate and its product are both rounded to the input's dtype."""
    piece = tl.load(places, inside, 0.0)
    if gates is not None:
        gate = tl.load(gates + row, used, 0.0).to(piece.dtype)
        piece = (piece.to(tl.float32) * gate.to(tl.float32)).to(piece.dtype)
    return piece.to(tl.float32)


@triton.jit
def _mx_scale(largest: tl.tensor, ELEMENT: tl.constexpr, SCALING: tl.constexpr) -> tl.tensor:
    """The E8M0 byte. It goes up by one when adding the rule's carry to the maximum's bits reaches the exponent."""
    top = tl.full([1, 1], largest_of(ELEMENT), tl.float32).to(tl.int32, bitcast=True)
    bits = largest.to(tl.int32, bitcast=True)
    if SCALING == "even":
        bits += 1 << (22 - mantissa_of(ELEMENT))
    elif SCALING == "ct":
        bits += 1 << 21
    elif SCALING == "rceil":
        bits += 0x7FFFFF - (top & 0x7FFFFF)
    else:
        tl.static_assert(SCALING == "floor", "unknown rule for MX scales")
    return tl.maximum((bits >> 23) - (top >> 23) + 127, 0)
