"""Grouped GEMM with the weights as the left operand: out[rows, tokens] = W[rows, K] @ x[K, tokens].

The tensor core takes its left operand from registers, so dequantized weights never pass through shared memory, and
its right operand can be as narrow as 16 tokens. Small batches need no sort.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..overlap import start_next, wait_for_previous
from ..quantize import empty_quantized, fit_e4m3, quantize
from ..routing import pairs_of, sort_pairs, sum_pairs, unsorted
from ..weights import Weights
from .decode import int4_scales, load_tile
from .layout import is_packed, scale_offsets, stored_row
from .registers import prefetch, swiglu, wait_for_dot


@dataclass(frozen=True)
class Tile:
    rows: int = 128  # fp8-block: 256 on the way up hold a whole group of the result, which is then quantized in place
    warps: int = 4
    stages: int = 3
    repeats: int = 1  # row tiles per program, in one pipelined loop; helps when K is short
    scale_after: int = 0  # int4: up to this width, scale each group's product instead of its weights
    depth: int = 128  # columns per step; quantized formats need 128
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long
    prefetch: int = 0  # down only: steps whose weights are drawn into L2 while the launch before still runs
    masked: bool = True  # off: from 64 tokens on, padding reads a real token, which takes fewer instructions


@dataclass(frozen=True)
class Grouped:
    tokens: int  # per tile
    up: Tile
    down: Tile
    sort: bool = True  # off: the whole batch must fit one tile
    halvings: int = 0  # how often a part-filled tile may halve its width, down to 16

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        pairs, top_k = ids.numel(), ids.shape[1]
        experts, hidden, inner = down.shape
        tiles = sort_pairs(ids, experts, self.tokens, overlap=True) if self.sort else unsorted(ids, self.tokens)
        parts = x.new_empty(pairs * self.down.splits, hidden)

        def project(source: tuple[Tensor, Tensor | None], target: tuple[Tensor, Tensor | None], gated: bool) -> None:
            weights, tile = (up, self.up) if gated else (down, self.down)
            _, rows, columns = weights.shape
            if rows % (tile.rows * tile.repeats) or columns % (tile.depth * tile.splits):
                raise ValueError(f"{tile} does not fit {rows} rows by {columns} columns")
            overlap = self.sort or not gated or weights.quantizer is not None
            _project[(rows // (tile.rows * tile.repeats), len(tiles.experts), tile.splits)](
                *source, weights.data, weights.scales, weights.row_scales, *target, gates, tiles.experts, tiles.pairs,
                rows, columns, top_k, triton.next_power_of_2(top_k), weights.kind, gated, self.sort, self.halvings,
                self.tokens, tile.rows, tile.depth, tile.repeats, tile.scale_after, tile.stages, tile.splits,
                tile.prefetch, tile.masked, num_warps=tile.warps, maxnreg=tile.registers, launch_pdl=overlap,
            )  # fmt: skip

        h: tuple[Tensor, Tensor | None]
        if not down.quantizer:
            h = x.new_empty(pairs, inner), None
            project((x, None), h, gated=True)
        else:
            codes = quantize(x, up.input_group, "beside" if self.sort else "first")
            if self.up.rows == 256 and down.input_group == 128:
                h = empty_quantized(x, pairs, inner)
                project(codes, h, gated=True)
            else:
                exact = x.new_empty(pairs, inner, dtype=torch.float32)
                project(codes, (exact, None), gated=True)
                h = quantize(exact, down.input_group, "after")
        project(h, (parts, None), gated=False)
        sum_pairs(parts, ids, out, overlap=True)


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    gate_scale: tl.tensor,
    gate: tl.tensor,
    pair: tl.tensor,
    first_row: tl.tensor,
    N: tl.constexpr,
    UP: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    if UP:
        g, u = total.reshape(ROWS // 16, 2, 8, WIDTH).permute(0, 2, 3, 1).reshape(ROWS // 2, WIDTH, 2).split()
        place = pair[None, :] * (N // 2) + first_row // 2 + tl.arange(0, ROWS // 2)[:, None]
        h = swiglu(g * gate_scale, u) * gate[None, :]
        if out_scales is not None:
            h, scale = fit_e4m3(h, 0)
            tl.store(out_scales + pair[None, :] * (N // 256) + first_row // 256, scale, pair[None, :] >= 0)
        tl.store(out + place, h, pair[None, :] >= 0)
    else:
        tl.store(out + pair[None, :] * N + first_row + tl.arange(0, ROWS)[:, None], total, pair[None, :] >= 0)


@triton.jit
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, expert: tl.tensor, pair: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, REPEATS: tl.constexpr, SCALE_AFTER: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = K // DEPTH // SPLITS
    STRIDE: tl.constexpr = ROWS // 2 if UP else ROWS  # from one row tile to the next, where rows are not repacked
    AFTER: tl.constexpr = KIND == "int4" and pair.shape[0] <= SCALE_AFTER
    row, column = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    first_tile, first_step = tl.program_id(0) * REPEATS, tl.program_id(2) * STEPS if SPLITS > 1 else 0
    MASK: tl.constexpr = MASKED or pair.shape[0] < 64
    source_row = pair if MASK else tl.where(pair >= 0, pair, tl.max(pair))
    source_row = source_row // TOP_K if UP else source_row
    source += source_row[None, :] * K + column[:, None]
    gate, gate_scale = tl.load(gates + pair, pair >= 0, 0.0), 1.0
    if not UP:
        if PREFETCH > 0:
            _prefetch(weights, expert, first_tile, first_step, N, K, KIND, ROWS, DEPTH, REPEATS, STEPS, PREFETCH)
        pair = tl.where(pair >= 0, pair * SPLITS + tl.program_id(2), -1) if SPLITS > 1 else pair
        wait_for_previous()
    if is_packed(KIND):
        block = (expert * (N // 64) + row // 64) * (K // 128)
        weights += (block * 1024 + row % 64 * 16)[:, None] + tl.arange(0, 16)[None, :]
        scales += scale_offsets(block, row, KIND)
        if UP:
            gate_scale = tl.load(row_scales + 2 * expert)
            gate *= tl.load(row_scales + 2 * expert + 1)
    else:
        stored = stored_row(row, N) if UP else row
        weights += expert.to(tl.int64) * (N * K) + stored[:, None] * K + column[None, :]
        if KIND == "fp8-block":
            scales += (expert * (N // 128) + stored // 128) * (K // 128)
            source_scales += source_row * (K // 128)
        elif KIND == "fp8-channel":
            row_scales += expert * N + stored
            x_scale = tl.load(source_scales + source_row, pair >= 0, 0.0)
    total = tl.zeros([ROWS, pair.shape[0]], tl.float32)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        tile = first_tile + turn // STEPS if REPEATS > 1 else first_tile
        step = first_step + (turn % STEPS if REPEATS > 1 else turn)
        x = tl.load(source + step * DEPTH, pair[None, :] >= 0, 0.0) if MASK else tl.load(source + step * DEPTH)
        if KIND == "dense":
            total = tl.dot(tl.load(weights + tile * STRIDE * K + step * DEPTH), x, total)
        elif is_packed(KIND):
            shift = tile * (ROWS // 64) * (K // 128) + step
            step_scales = scales + scale_offsets(shift, 0, KIND)
            # Two programs of 128 tokens fill a multiprocessor's shared memory to the last byte.
            w = load_tile(weights + shift * 1024, step_scales, row, KIND, not AFTER, pair.shape[0] >= 128)
            if AFTER:
                total += tl.dot(w, x) * int4_scales(tl.load(step_scales), row)[:, None]
            else:
                total = wait_for_dot(tl.dot(w, x, total))
        else:  # The tensor core sums FP8 products with fewer bits than fp32 has, so each step starts from zero.
            w = tl.load(weights + tile * STRIDE * K + step * DEPTH)
            if KIND == "fp8-block":
                w_scale = tl.load(scales + tile * STRIDE // 128 * (K // 128) + step)
                x_scale = tl.load(source_scales + step, pair >= 0, 0.0)
            else:
                w_scale = tl.load(row_scales + tile * STRIDE)
            total += tl.dot(w, x) * w_scale[:, None] * x_scale[None, :]
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish(total, out, out_scales, gate_scale, gate, pair, tile * ROWS, N, UP)
            total = tl.zeros_like(total)
    if REPEATS == 1:
        _finish(total, out, out_scales, gate_scale, gate, pair, first_tile * ROWS, N, UP)


@triton.jit
def _prefetch(
    weights: tl.tensor, expert: tl.tensor, first_tile: tl.tensor, first_step: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr,
    STEPS: tl.constexpr, TURNS: tl.constexpr,
) -> None:  # fmt: skip
    """The down weights of a program's first turns, as one run of bytes for each row."""
    RUN: tl.constexpr = min(TURNS, STEPS)
    for repeat in tl.static_range(min(TURNS // RUN, REPEATS)):
        row = expert.to(tl.int64) * N + (first_tile + repeat) * ROWS + tl.arange(0, ROWS)
        if is_packed(KIND):
            prefetch(weights + (row // 64 * (K // 128) + first_step) * 1024 + row % 64 * (RUN * 16), RUN * 64)
        else:
            prefetch(weights + row * K + first_step * DEPTH, RUN * DEPTH * (2 if KIND == "dense" else 1))


@triton.jit
def _project(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, tile_experts: tl.tensor, tile_pairs: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr,
    SORTED: tl.constexpr, HALVINGS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    REPEATS: tl.constexpr, SCALE_AFTER: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    PREFETCH: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    # The down kernel starts only after this point, so it may read the routing before its own wait.
    if UP and (SORTED or source_scales is not None):
        wait_for_previous()
    start_next()
    tile = tl.program_id(1)
    expert = tl.load(tile_experts + tile)
    if SORTED:
        slots = tile_pairs + tile * WIDTH
        filled = tl.sum((tl.load(slots + tl.arange(0, WIDTH)) >= 0).to(tl.int32)) if HALVINGS else WIDTH
        for level in tl.static_range(HALVINGS + 1):
            pair = tl.load(slots + tl.arange(0, WIDTH >> level))
            if (expert >= 0) & (filled <= WIDTH >> level) & ((filled > WIDTH >> level + 1) | (level == HALVINGS)):
                _multiply(
                    source, source_scales, weights, scales, row_scales, out, out_scales, gates, expert, pair,
                    N, K, TOP_K, KIND, UP, ROWS, DEPTH, REPEATS, SCALE_AFTER, STAGES, SPLITS, PREFETCH, MASKED,
                )  # fmt: skip
    else:  # An expert's first pair does the work of all its pairs.
        first, pair = pairs_of(expert, tile_experts, tl.num_programs(1), TOP_K, CHOICES, WIDTH)
        if (expert >= 0) & (first == tile):
            _multiply(
                source, source_scales, weights, scales, row_scales, out, out_scales, gates, expert, pair,
                N, K, TOP_K, KIND, UP, ROWS, DEPTH, REPEATS, SCALE_AFTER, STAGES, SPLITS, PREFETCH, MASKED,
            )  # fmt: skip
    if not UP and tile == 0:  # even if no tile has work
        wait_for_previous()
