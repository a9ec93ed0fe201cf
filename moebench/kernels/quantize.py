"""The Hopper path's activations: e4m3, with one scale per token, or per token and 128 columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap import launch_options, start_next, wait_for_previous
from .routing import Tiles
from .weights import Weights

ELEMENTS = 4096  # per program, unless a group is longer
LONGEST_GROUP = 2**15  # that a program holds in its registers


def quantizes_tiles(down: Weights) -> bool:
    """Whether `quantize_tile` suits its input. Longer rows would cost all of gate-up's programs their registers.

    A row's pieces are unrolled, and hundreds of them take minutes to compile.
    """
    columns = down.shape[2]
    return down.kind == "fp8-channel" and columns <= min(8192, 16 * (columns & -columns))


def empty_quantized(like: Tensor, rows: int, columns: int, group: int = 128) -> tuple[Tensor, Tensor]:
    """Room for codes and scales."""
    codes = like.new_empty(rows, columns, dtype=torch.float8_e4m3fn)
    return codes, like.new_empty(rows, columns // group, dtype=torch.float32)


def quantize(
    values: Tensor, group: int = 128, overlap: str | None = None, tiles: Tiles | None = None
) -> tuple[Tensor, Tensor]:
    """Codes [rows, K] and fp32 scales [rows, K/group].

    `overlap` is this launch's place among overlapped ones: "first", "beside" a previous launch whose result it does
    not need, or "after" the one that writes `values`. If the groups are the slots of `tiles`, padding is skipped.
    """
    codes, scales = empty_quantized(values, len(values), values.shape[1], group)
    width = triton.next_power_of_2(group)
    block = max(1, ELEMENTS // width)
    warps = 4 if group == 128 else min(16, block * width // 512)
    slots = (tiles.filled, tiles.pairs.shape[1]) if tiles else (None, None)
    _quantize[(triton.cdiv(scales.numel(), block),)](
        values, codes, scales, scales.numel(), *slots, group, block, width, overlap,
        num_warps=warps, **launch_options(overlap in ("beside", "after")),
    )  # fmt: skip
    return codes, scales


@triton.jit
def fit_e4m3(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """fp32 values divided by their scale, and that scale, which keeps the axis."""
    scale = _scale_for(tl.max(tl.abs(values), AXIS, keep_dims=True))
    return divide(values, scale), scale


@triton.jit
def scale_of_row(values: tl.tensor, K: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = min(K & -K, 1024)
    largest = tl.zeros([WIDTH], tl.float32)
    for start in tl.range(0, K, WIDTH, loop_unroll_factor=min(K // WIDTH, 8)):
        largest = tl.maximum(largest, tl.abs(tl.load(values + start + tl.arange(0, WIDTH)).to(tl.float32)))
    return _scale_for(tl.max(largest))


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
        scale = _scale_for(tl.max(largest, 1, keep_dims=True))
        for piece in tl.static_range(K // WIDTH):
            tl.store(codes + place + piece * WIDTH, divide(pieces[piece], scale).to(codes.dtype.element_ty), used)
        tl.store(scales + row, scale, used)


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.div_rn(largest, 448.0), 1 / (448 * 512))


@triton.jit
def divide(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Quotients of bf16 numbers often lie exactly between two codes, so one Newton step makes the division exact."""
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    scales, inverses = scale.broadcast_to(values.shape), inverse.broadcast_to(values.shape)
    return tl.fma(tl.fma(rough, -scales, values), inverses, rough)


@triton.jit(do_not_specialize=["groups"])
def _quantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, groups: tl.tensor, tile_filled: tl.tensor,
    TILE: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr, PLACE: tl.constexpr,
) -> None:  # fmt: skip
    if PLACE is not None:
        start_next()
    group, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    used = group < groups
    if TILE is not None:
        own, before = tl.load(tile_filled + group // TILE, used, 0), tile_filled + group // TILE - 1
        used = group % TILE < tl.maximum(own, tl.load(before, used & (group >= TILE), 0) - TILE)  # its extra pairs
    if PLACE == "after":
        wait_for_previous()
    place, inside = group * GROUP + column, used if GROUP == WIDTH else used & (column < GROUP)
    scaled, scale = fit_e4m3(tl.load(values + place, inside, 0.0).to(tl.float32), 1)
    tl.store(codes + place, scaled.to(codes.dtype.element_ty), inside)
    tl.store(scales + group, scale, used)
    if PLACE == "beside" and tl.program_id(0) == 0:
        wait_for_previous()
