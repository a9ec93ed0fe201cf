"""Grouped GEMM with the weights as the left operand: out[rows, tokens] = W[rows, K] @ x[K, tokens].

The tensor core takes its left operand from registers, so dequantized weights never pass through shared memory, and
its right operand can be as narrow as 16 tokens. Small batches need no sort.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..overlap import (
    finishes_last,
    lower_flag_and_start_next,
    raise_flag,
    start_next,
    wait_for_flags,
    wait_for_previous,
)
from ..quantize import empty_quantized, fit_e4m3, quantize, quantize_tile, quantizes_tiles
from ..routing import pairs_of, runs_at, sort_pairs, sum_pairs, unsorted
from ..weights import Weights
from .decode import load_tile
from .layout import is_packed, load_factors
from .panels import HEIGHTS, given_row, offset_of, tile_offsets
from .registers import swiglu, wait_for_dot

Rows = tuple[Tensor, Tensor | None]  # values, and their scales if they are codes


@dataclass(frozen=True)
class Tile:
    rows: int = 128  # fp8-block: 256 on the way up hold a whole group of the result, which is then quantized in place
    warps: int = 4
    stages: int = 3
    repeats: int = 1  # row tiles per program, in one pipelined loop; helps when K is short
    depth: int = 128  # columns per step; quantized formats need 128
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long
    masked: bool = True  # off: from 64 tokens on, padding reads a real token, which takes fewer instructions


@dataclass(frozen=True)
class Grouped:
    tokens: int  # per tile
    up: Tile
    down: Tile
    sort: bool = True  # off: the whole batch must fit one tile
    halvings: int = 0  # how often a part-filled tile may halve its width, down to 16
    extra: int = 0  # more tokens that an expert's last tile takes in a second dot, sparing a pass over the weights
    flags: bool = False  # a down tile starts when its own input is whole, unless a quantizer runs in between

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        pairs, top_k = ids.numel(), ids.shape[1]
        experts, hidden, inner = down.shape
        direct = not down.quantizer or (self.up.rows == 256 and down.input_group == 128)
        by_last = self.flags and self.sort and not direct and quantizes_tiles(down)  # a tile's last writer does
        if self.sort:
            tiles = sort_pairs(ids, experts, self.tokens, True, self.extra, counted=by_last)
        else:
            tiles = unsorted(ids, self.tokens)
        parts = x.new_empty(pairs * self.down.splits, hidden)
        writers = 1 if by_last else 2 * inner // (self.up.rows * self.up.repeats)  # of a down tile's input
        flags = ids.new_empty(len(tiles.experts), writers) if by_last or (self.flags and direct) else None

        def project(source: Rows, target: Rows, gated: bool, quantized: Rows | None = None) -> None:
            weights, tile = (up, self.up) if gated else (down, self.down)
            _, rows, columns = weights.shape
            if tile.rows not in HEIGHTS or rows % (tile.rows * tile.repeats) or columns % (tile.depth * tile.splits):
                raise ValueError(f"{tile} does not fit {rows} rows by {columns} columns")
            if gated and tile.splits > 1:
                raise ValueError(f"{tile}: only the down projection splits")
            if tile.depth not in ((64, 128) if weights.kind == "dense" else (128,)):
                raise ValueError(f"{tile} needs a depth of 128, or in 16-bit formats of 64")
            overlap = self.sort or not gated or weights.quantizer is not None
            _project[(rows // (tile.rows * tile.repeats), len(tiles.experts), tile.splits)](
                *source, weights.data, weights.scales, weights.row_scales, *target, *(quantized or (None, None)),
                gates, tiles.experts, tiles.pairs, tiles.filled, tiles.finished, flags, writers, rows, columns, top_k,
                weights.kind, gated, self.halvings, self.tokens, self.extra, tile.rows, tile.depth, tile.repeats,
                tile.stages, tile.splits, tile.masked,
                num_warps=tile.warps, maxnreg=tile.registers, launch_pdl=overlap,
            )  # fmt: skip

        h: Rows
        if not down.quantizer:
            h = x.new_empty(pairs, inner), None
            project((x, None), h, gated=True)
        else:
            codes = quantize(x, up.input_group, "beside" if self.sort else "first")
            if direct:
                h = empty_quantized(x, pairs, inner)
                project(codes, h, gated=True)
            else:
                exact = x.new_empty(pairs, inner, dtype=torch.float32)
                quantized = empty_quantized(x, pairs, inner, inner) if by_last else None
                project(codes, (exact, None), gated=True, quantized=quantized)
                h = quantized or quantize(exact, down.input_group, "after")
        project(h, (parts, None), gated=False)
        sum_pairs(parts, ids, out, overlap=True)


@triton.jit
def _finish(
    totals: tl.tuple, out: tl.tensor, out_scales: tl.tensor, gate_scale: tl.tensor, gates: tl.tuple, runs: tl.tuple,
    first_row: tl.tensor, N: tl.constexpr, UP: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = totals[0].shape[0]
    for run in tl.static_range(len(runs)):
        total, pair = totals[run], runs[run][None, :]
        if UP:
            total = total.reshape(ROWS // 16, 2, 8, pair.shape[1]).permute(0, 2, 3, 1)
            g, u = total.reshape(ROWS // 2, pair.shape[1], 2).split()
            h = swiglu(g * gate_scale, u) * gates[run][None, :]
            if out_scales is not None:
                h, scale = fit_e4m3(h, 0)
                tl.store(out_scales + pair * (N // 256) + first_row // 256, scale, pair >= 0)
            tl.store(out + pair * (N // 2) + first_row // 2 + tl.arange(0, ROWS // 2)[:, None], h, pair >= 0)
        else:
            tl.store(out + pair * N + first_row + tl.arange(0, ROWS)[:, None], total, pair >= 0)


@triton.jit
def _load_tokens(source: tl.tensor, pair: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(source, pair[None, :] >= 0, 0.0) if MASKED or pair.shape[0] < 64 else tl.load(source)


@triton.jit
def _source_rows(pair: tl.tensor, TOP_K: tl.constexpr, UP: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    if not MASKED and pair.shape[0] >= 64:
        pair = tl.where(pair >= 0, pair, tl.max(pair))
    return pair // TOP_K if UP else pair


@triton.jit
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, expert: tl.tensor, runs: tl.tuple,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, WAITS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr,
    SPLITS: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """`runs` are one or two vectors of pairs. Each has its own dot, since a width must be a power of two."""
    STEPS: tl.constexpr = K // DEPTH // SPLITS
    STRIDE: tl.constexpr = ROWS // 2 if UP else ROWS  # from one row tile to the next, among the scales of 8-bit weights
    BYTES: tl.constexpr = 2 if KIND == "dense" else 1
    row, column = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    first_tile, first_step = tl.program_id(0) * REPEATS, tl.program_id(2) * STEPS if SPLITS > 1 else 0
    source_rows = [_source_rows(pair, TOP_K, UP, MASKED) for pair in runs]
    sources = [source + (own[None, :] * K + column[:, None]) for own in source_rows]
    gate_scale, up_scale = 1.0, 1.0
    if UP and is_packed(KIND):
        gate_scale, up_scale = load_factors(row_scales, expert)
    weighing = [tl.load(gates + pair, pair >= 0, 0.0) * up_scale for pair in runs]
    if SPLITS > 1:
        runs = [tl.where(pair >= 0, pair * SPLITS + tl.program_id(2), -1) for pair in runs]
    if WAITS:
        wait_for_previous()
    if not is_packed(KIND):
        given = given_row(row, N) if UP else row
        weights += expert.to(tl.int64) * (N * K) + tile_offsets(ROWS, DEPTH, N, K, BYTES)
        if KIND == "fp8-block":
            scales += (expert * (N // 128) + given // 128) * (K // 128)
        elif KIND == "fp8-channel":
            row_scales += expert * N + given
            x_scales = ()  # type: tl.tuple
            for run in tl.static_range(len(runs)):
                x_scales += (tl.load(source_scales + source_rows[run], runs[run] >= 0, 0.0),)
    totals = [tl.zeros([ROWS, pair.shape[0]], tl.float32) for pair in runs]
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        tile = first_tile + turn // STEPS if REPEATS > 1 else first_tile
        step = first_step + (turn % STEPS if REPEATS > 1 else turn)
        if is_packed(KIND):
            block = (expert * (N // 64) + tile * (ROWS // 64)) * (K // 128) + step
            # Two programs of 128 tokens fill a multiprocessor's shared memory to the last byte.
            w = load_tile(weights, scales, block, ROWS, K, KIND, runs[0].shape[0] >= 128)
        else:
            corner = offset_of(tl.cast(tile * ROWS, tl.uint32), tl.cast(step * DEPTH, tl.uint32), N, K, BYTES)
            w = tl.load(weights + (corner // 64).to(tl.int32) * 64)  # or Triton loses the alignment
        summed = ()  # type: tl.tuple
        for run in tl.static_range(len(runs)):
            x = _load_tokens(sources[run] + step * DEPTH, runs[run], MASKED)
            if KIND == "dense":
                summed += (tl.dot(w, x, totals[run]),)
            elif is_packed(KIND):
                summed += (wait_for_dot(tl.dot(w, x, totals[run])),)
            else:  # The tensor core sums FP8 products with fewer bits than fp32 has, so each step starts from zero.
                if KIND == "fp8-block":
                    w_scale = tl.load(scales + tile * STRIDE // 128 * (K // 128) + step)
                    x_scale = tl.load(source_scales + source_rows[run] * (K // 128) + step, runs[run] >= 0, 0.0)
                else:
                    w_scale, x_scale = tl.load(row_scales + tile * STRIDE), x_scales[run]
                summed += (totals[run] + tl.dot(w, x) * w_scale[:, None] * x_scale[None, :],)
        totals = summed
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish(totals, out, out_scales, gate_scale, weighing, runs, tile * ROWS, N, UP)
            totals = [tl.zeros_like(total) for total in totals]
    if REPEATS == 1:
        _finish(totals, out, out_scales, gate_scale, weighing, runs, first_tile * ROWS, N, UP)


@triton.jit(do_not_specialize=["writers"])
def _project(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, codes: tl.tensor, code_scales: tl.tensor, gates: tl.tensor,
    tile_experts: tl.tensor, tile_pairs: tl.tensor, tile_filled: tl.tensor, tile_finished: tl.tensor,
    flags: tl.tensor, writers: tl.tensor, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    KIND: tl.constexpr, UP: tl.constexpr, HALVINGS: tl.constexpr, WIDTH: tl.constexpr, EXTRA: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """With `codes`, the last of a tile's programs quantizes what they all wrote to `out`."""
    LATE: tl.constexpr = not UP or (tile_filled is None and source_scales is not None)  # only its input is not ready
    # The down kernel starts only after this point, so it may read the routing before its own wait.
    if UP and tile_filled is not None:
        wait_for_previous()
    tile = tl.program_id(1)
    expert, filled = tl.load(tile_experts + tile), WIDTH
    if tile_filled is not None:
        filled = tl.load(tile_filled + tile)
    if UP and flags is not None:
        lower_flag_and_start_next(flags + tile * writers + (tl.program_id(0) if codes is None else 0))
    else:
        start_next()
    used = expert >= 0
    if tile_filled is None:  # An expert's first pair does the work of all its pairs.
        first, pair = pairs_of(expert, tile_experts, tl.num_programs(1), TOP_K, triton.next_power_of_2(TOP_K), WIDTH)
        used &= first == tile
    if not UP and flags is not None:
        wait_for_flags(flags + tile * writers, writers, 1 if KIND == "fp8-channel" else K // 32, used)
    for level in tl.static_range(-1 if EXTRA else 0, HALVINGS + 1):
        if used & runs_at(level, filled, WIDTH, HALVINGS):
            _multiply(
                source, source_scales, weights, scales, row_scales, out, out_scales, gates, expert,
                (pair,) if tile_filled is None else _runs(tile_pairs + tile * WIDTH, WIDTH, EXTRA, level),
                N, K, TOP_K, KIND, UP, LATE and (UP or flags is None), ROWS, DEPTH, REPEATS, STAGES, SPLITS, MASKED,
            )  # fmt: skip
    if codes is not None:
        if finishes_last(tile_finished + tile, tl.num_programs(0), used):
            quantize_tile(out, codes, code_scales, tile_pairs, tile * WIDTH, filled, N // 2, HELD=32, STAGES=1)
            raise_flag(flags + tile)
    elif UP and flags is not None:
        raise_flag(flags + tile * writers + tl.program_id(0))
    if LATE and (tile == tl.num_programs(1) - 1) & (tl.program_id(0) == 0):  # even if no tile has work
        wait_for_previous()


@triton.jit
def _runs(slots: tl.tensor, WIDTH: tl.constexpr, EXTRA: tl.constexpr, LEVEL: tl.constexpr) -> tl.tuple:
    runs = (tl.load(slots + tl.arange(0, WIDTH >> max(LEVEL, 0))),)  # type: tl.tuple
    if LEVEL < 0:
        runs += (tl.load(slots + WIDTH + tl.arange(0, EXTRA)),)
    return runs
