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
from .layout import scale_offsets
from .registers import int4_scales, swiglu, unpack_int4, wait_for_dot


@dataclass(frozen=True)
class Tile:
    rows: int = 128  # fp8-block: 256 on the way up hold a whole group of the result, which is then quantized in place
    warps: int = 4
    stages: int = 3
    repeats: int = 1  # row tiles per program, in one pipelined loop; helps when K is short
    scale_after: int = 32  # int4: up to this width, scale each group's product instead of its weights
    depth: int = 128  # columns per step; quantized formats need 128
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long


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
            overlap = self.sort or not gated or weights.kind == "fp8-block"
            _project[(rows // (tile.rows * tile.repeats), len(tiles.experts), tile.splits)](
                *source, weights.data, weights.scales, *target, gates, tiles.experts, tiles.pairs,
                rows, columns, top_k, triton.next_power_of_2(top_k), weights.kind, gated, self.sort, self.halvings,
                self.tokens, tile.rows, tile.depth, tile.repeats, tile.scale_after, tile.stages, tile.splits,
                num_warps=tile.warps, maxnreg=tile.registers, launch_pdl=overlap,
            )  # fmt: skip

        h: tuple[Tensor, Tensor | None]
        if down.kind != "fp8-block":
            h = x.new_empty(pairs, inner), None
            project((x, None), h, gated=True)
        else:
            codes = quantize(x, overlap="beside" if self.sort else "first")
            if self.up.rows == 256:
                h = empty_quantized(x, pairs, inner)
                project(codes, h, gated=True)
            else:
                exact = x.new_empty(pairs, inner, dtype=torch.float32)
                project(codes, (exact, None), gated=True)
                h = quantize(exact, overlap="after")
        project(h, (parts, None), gated=False)
        sum_pairs(parts, ids, out, overlap=True)


@triton.jit
def _finish(
    total: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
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
        h = swiglu(g, u) * gate[None, :]
        if out_scales is not None:
            h, scale = fit_e4m3(h, 0)
            tl.store(out_scales + pair[None, :] * (N // 256) + first_row // 256, scale, pair[None, :] >= 0)
        tl.store(out + place, h, pair[None, :] >= 0)
    else:
        tl.store(out + pair[None, :] * N + first_row + tl.arange(0, ROWS)[:, None], total, pair[None, :] >= 0)


@triton.jit
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, gates: tl.tensor, expert: tl.tensor, pair: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, REPEATS: tl.constexpr, SCALE_AFTER: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = K // DEPTH // SPLITS
    STRIDE: tl.constexpr = ROWS // 2 if UP else ROWS  # from one row tile to the next, where rows are not repacked
    AFTER: tl.constexpr = pair.shape[0] <= SCALE_AFTER
    row, column = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    first_tile, first_step = tl.program_id(0) * REPEATS, tl.program_id(2) * STEPS if SPLITS > 1 else 0
    source_row = pair // TOP_K if UP else pair
    source += source_row[None, :] * K + column[:, None]
    gate = tl.load(gates + pair, pair >= 0, 0.0)
    if KIND == "int4":
        block = (expert * (N // 64) + row // 64) * (K // 128)
        weights += (block * 1024 + row % 64 * 16)[:, None] + tl.arange(0, 16)[None, :]
        scales += scale_offsets(block, row)
    else:
        stored = row // 16 * 8 + row % 8 + row // 8 % 2 * (N // 2) if UP else row
        weights += expert.to(tl.int64) * (N * K) + stored[:, None] * K + column[None, :]
        if KIND == "fp8-block":
            scales += (expert * (N // 128) + stored // 128) * (K // 128)
            source_scales += source_row * (K // 128)
    if not UP:
        pair = tl.where(pair >= 0, pair * SPLITS + tl.program_id(2), -1) if SPLITS > 1 else pair
        wait_for_previous()
    total = tl.zeros([ROWS, pair.shape[0]], tl.float32)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        tile = first_tile + turn // STEPS if REPEATS > 1 else first_tile
        step = first_step + (turn % STEPS if REPEATS > 1 else turn)
        x = tl.load(source + step * DEPTH, pair[None, :] >= 0, 0.0)
        if KIND == "dense":
            total = tl.dot(tl.load(weights + tile * STRIDE * K + step * DEPTH), x, total)
        elif KIND == "fp8-block":
            w = tl.load(weights + tile * STRIDE * K + step * DEPTH)
            w_scale = tl.load(scales + tile * STRIDE // 128 * (K // 128) + step)
            x_scale = tl.load(source_scales + step, pair >= 0, 0.0)
            total += tl.dot(w, x) * w_scale[:, None] * x_scale[None, :]
        else:
            shift = tile * (ROWS // 64) * (K // 128) + step
            scale_words = tl.load(scales + scale_offsets(shift, 0))
            w = unpack_int4(tl.load(weights + shift * 1024), scale_words, row, not AFTER)
            if AFTER:
                total += tl.dot(w, x) * int4_scales(scale_words, row)[:, None]
            else:
                total = wait_for_dot(tl.dot(w, x, total))
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish(total, out, out_scales, gate, pair, tile * ROWS, N, UP)
            total = tl.zeros_like(total)
    if REPEATS == 1:
        _finish(total, out, out_scales, gate, pair, first_tile * ROWS, N, UP)


@triton.jit
def _project(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, gates: tl.tensor, tile_experts: tl.tensor, tile_pairs: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr,
    SORTED: tl.constexpr, HALVINGS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    REPEATS: tl.constexpr, SCALE_AFTER: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    # The down kernel starts only after this point, so it may read the routing before its own wait.
    if UP and (SORTED or KIND == "fp8-block"):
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
                    source, source_scales, weights, scales, out, out_scales, gates, expert, pair,
                    N, K, TOP_K, KIND, UP, ROWS, DEPTH, REPEATS, SCALE_AFTER, STAGES, SPLITS,
                )  # fmt: skip
    else:  # An expert's first pair does the work of all its pairs.
        first, pair = pairs_of(expert, tile_experts, tl.num_programs(1), TOP_K, CHOICES, WIDTH)
        if (expert >= 0) & (first == tile):
            _multiply(
                source, source_scales, weights, scales, out, out_scales, gates, expert, pair,
                N, K, TOP_K, KIND, UP, ROWS, DEPTH, REPEATS, SCALE_AFTER, STAGES, SPLITS,
            )  # fmt: skip
    if not UP and tile == 0:  # even if no tile has work
        wait_for_previous()
