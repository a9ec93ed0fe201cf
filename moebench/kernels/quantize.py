"""The Hopper path's activations: e4m3 or int8, with a scale per token, per token and 128 columns, or per expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap import launch_options, start_next, wait_for_previous
from .routing import Tiles
from .weights import Weights

ELEMENTS = 4096  # per program, unless a group is longer
LONGEST_GROUP = 2**15  # that a program holds in its registers


class Rows(NamedTuple):
    """A projection's input or result, with a row for each token, pair or slot."""

    values: Tensor
    scales: Tensor | None = None  # fp32 [rows, groups], if the values are codes


def quantizes_tiles(down: Weights) -> bool:
    """Whether `quantize_tile` suits its input. Longer rows would cost all of gate-up's programs their registers.

    A row's pieces are unrolled, and hundreds of them take minutes to compile.
    """
    columns = down.shape[2]
    return down.input_scaling == "token" and columns <= min(8192, 16 * (columns & -columns))


@triton.constexpr_function
def has_token_scales(kind: str) -> bool:
    """Whether a row of the input has one scale."""
    return kind in ("fp8-channel", "fp8-tensor", "int8", "int4-fp8")


@triton.constexpr_function
def most_writers(kind: str, columns: int) -> int:
    """Of a down tile's input, with a flag each. Where a scale needs the whole row, they share one flag."""
    return 1 if kind in ("fp8-channel", "int8", "int4-fp8") else columns // 32


def empty_quantized(weights: Weights, rows: int) -> Rows:
    """Room for the codes and scales of that projection's input."""
    data, columns = weights.data, weights.shape[2]
    scales = data.new_empty(rows, columns // weights.input_group, dtype=torch.float32)
    code = torch.int8 if weights.element == "int8" else torch.float8_e4m3fn
    return Rows(data.new_empty(rows, columns, dtype=code), scales)


def quantize(
    values: Tensor, weights: Weights, overlap: str | None = None, tiles: Tiles | None = None, ids: Tensor | None = None
) -> Rows:
    """The input of that projection. Calibrated scales differ by expert, so they give a row for each pair of `ids`.

    `overlap` is this launch's place among overlapped ones: "first", "beside" a previous launch whose result it does
    not need, or "after" the one that writes `values`. If the groups are the slots of `tiles`, padding is skipped.
    """
    ids = None if weights.input_scales is None else ids
    out, group = empty_quantized(weights, len(values) if ids is None else ids.numel()), weights.input_group
    groups, width = out.values.numel() // group, triton.next_power_of_2(group)
    block = max(1, ELEMENTS // width)
    _quantize[(triton.cdiv(groups, block),)](
        values=values,
        codes=out.values,
        scales=out.scales,
        groups=groups,
        tile_filled=tiles.filled if tiles else None,
        ids=ids,
        calibrated=weights.input_scales,
        READERS=len(out.values) // len(values),
        TILE=tiles.pairs.shape[1] if tiles else None,
        GROUP=group,
        BLOCK=block,
        WIDTH=width,
        PLACE=overlap,
        num_warps=4 if group == 128 else min(16, block * width // 512),
        **launch_options(overlap in ("beside", "after")),
    )
    return out


@triton.jit
def fit_codes(values: tl.tensor, AXIS: tl.constexpr, CODE: tl.constexpr) -> tl.tuple:
    """The codes of fp32 values, and their scale, which keeps the axis."""
    scale = _scale_for(tl.max(tl.abs(values), AXIS, keep_dims=True), CODE)
    return to_codes(values, scale, CODE), scale


@triton.jit
def scale_of_row(values: tl.tensor, K: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = min(K & -K, 1024)
    largest = tl.zeros([WIDTH], tl.float32)
    for start in tl.range(0, K, WIDTH, loop_unroll_factor=min(K // WIDTH, 8)):
        largest = tl.maximum(largest, tl.abs(tl.load(values + start + tl.arange(0, WIDTH)).to(tl.float32)))
    return _scale_for(tl.max(largest), CODE)


@triton.jit
def quantize_tile(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, tile_pairs: tl.tensor, first_slot: tl.tensor,
    filled: tl.tensor, K: tl.constexpr, HELD: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program quantizes a tile's whole rows, which lie by pair if `tile_pairs` is given, and by slot if not.

    A thread holds up to HELD values at a time, unless one row is longer than that allows.
    """
    WIDTH: tl.constexpr = K & -K  # Pieces of a row, since padding K to a power of two would idle threads.
    ROWS: tl.constexpr = triton.next_power_of_2(HELD * 32 * tl.extra.cuda.num_warps() // K // 2 + 1)
    for start in tl.range(0, filled, ROWS, num_stages=STAGES):
        slot = start + tl.arange(0, ROWS)[:, None]
        row, used = first_slot + slot, slot < filled
        if tile_pairs is not None:
            row = tl.load(tile_pairs + row, used, 0)
        place = row * K + tl.arange(0, WIDTH)[None, :]
        pieces, largest = (), tl.zeros([ROWS, WIDTH], tl.float32)  # type: tl.tuple, tl.tensor
        for piece in tl.static_range(K // WIDTH):
            pieces += (tl.load(values + place + piece * WIDTH, used, 0.0, cache_modifier=".cg").to(tl.float32),)
            largest = tl.maximum(largest, tl.abs(pieces[piece]))
        scale = _scale_for(tl.max(largest, 1, keep_dims=True), codes.dtype.element_ty)
        for piece in tl.static_range(K // WIDTH):
            tl.store(codes + place + piece * WIDTH, to_codes(pieces[piece], scale, codes.dtype.element_ty), used)
        tl.store(scales + row, scale, used)


@triton.jit
def _scale_for(largest: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    if CODE.is_int():
        scale = tl.div_rn(tl.maximum(largest, 1e-10), 127.0)
    else:
        scale = tl.maximum(tl.div_rn(largest, 448.0), 1 / (448 * 512))
    return scale


@triton.jit
def to_codes(values: tl.tensor, scale: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """e4m3 saturates. For int8 the scale must fit the values."""
    quotients = _divide(values, scale)
    if CODE.is_int():  # Adding a number whose last bit is worth 1 rounds to even, and leaves the code in the low byte.
        quotients = (quotients + 1.5 * 2**23).to(tl.int32, bitcast=True)
    return quotients.to(CODE)


@triton.jit
def _divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Quotients of bf16 numbers often lie exactly between two codes, so one Newton step makes the division exact."""
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    scales, inverses = scale.broadcast_to(values.shape), inverse.broadcast_to(values.shape)
    return tl.fma(tl.fma(rough, -scales, values), inverses, rough)


@triton.jit(do_not_specialize=["groups"])
def _quantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, groups: tl.tensor, tile_filled: tl.tensor,
    ids: tl.tensor, calibrated: tl.tensor, READERS: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, PLACE: tl.constexpr,
) -> None:  # fmt: skip
    """READERS groups of codes come from one group of `values`."""
    if PLACE is not None:
        start_next()
    group, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    used = group < groups
    if TILE is not None:
        own, before = tl.load(tile_filled + group // TILE, used, 0), tile_filled + group // TILE - 1
        used = group % TILE < tl.maximum(own, tl.load(before, used & (group >= TILE), 0) - TILE)  # its extra pairs
    if calibrated is not None:
        expert = tl.load(ids + group, used, -1)
        used = expert >= 0
    if PLACE == "after":
        wait_for_previous()
    inside = used if GROUP == WIDTH else used & (column < GROUP)
    loaded = tl.load(values + (group // READERS * GROUP + column), inside, 0.0).to(tl.float32)
    if calibrated is None:
        coded, scale = fit_codes(loaded, 1, codes.dtype.element_ty)
    else:
        scale = tl.load(calibrated + expert, used, 1.0)
        coded = to_codes(loaded, scale, codes.dtype.element_ty)
    tl.store(codes + (group * GROUP + column), coded, inside)
    tl.store(scales + group, scale, used)
    if PLACE == "beside" and tl.program_id(0) == 0:
        wait_for_previous()
