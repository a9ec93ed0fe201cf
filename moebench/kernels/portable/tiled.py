"""Grouped GEMM for every format: out[tokens, rows] = x[tokens, K] @ W[rows, K].T, with masks on every edge."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantize import quantize
from ..routing import Tiles, pairs_of, sort_pairs, sum_pairs, unsorted
from ..weights import Weights
from .decode import load_columns, weight_tile


@dataclass(frozen=True)
class Tiled:
    tokens: int  # per tile
    rows: int
    depth: int  # columns per step; fp8-block needs 128
    warps: int
    stages: int
    sort: bool = True  # off: the whole batch must fit one tile
    native: bool = True  # off: FP8 values are multiplied as fp16

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        experts, hidden, inner = down.shape
        tiles = sort_pairs(ids, experts, self.tokens, overlap=False) if self.sort else unsorted(ids, self.tokens)
        # Rounding to 16 bits before the quantizer would flip some of its codes.
        h = x.new_empty(ids.numel(), inner, dtype=torch.float32 if down.kind == "fp8-block" else x.dtype)
        parts = x.new_empty(ids.numel(), hidden)
        self._launch(x, up, h, gates, tiles, gated=True)
        self._launch(h, down, parts, gates, tiles, gated=False)
        sum_pairs(parts, ids, out, overlap=False)

    def _launch(self, source: Tensor, weights: Weights, out: Tensor, gates: Tensor, tiles: Tiles, gated: bool) -> None:
        _, rows, columns = weights.shape
        data, source_scales, top_k = weights.data, None, gates.shape[1]
        if weights.kind == "fp8-block":
            source, source_scales = quantize(source, self.native)
            data = data if self.native else data.view(torch.uint8)
        choices = max(16, triton.next_power_of_2(top_k))  # Triton fails on narrower tensors in RDNA's dot layout
        _project[(triton.cdiv(rows, self.rows), len(tiles.experts))](
            source, source_scales, data, weights.scales, weights.zeros, out, gates, tiles.experts, tiles.pairs,
            rows, columns, top_k, choices, weights.kind, weights.group, gated, self.sort,
            self.tokens, self.rows, self.depth, num_warps=self.warps, num_stages=self.stages,
        )  # fmt: skip


@triton.jit
def _project(
    source: tl.tensor,
    source_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    tile_experts: tl.tensor,
    tile_pairs: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    UP: tl.constexpr,
    SORTED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    expert = tl.load(tile_experts + tile)
    if expert < 0:
        return
    if SORTED:
        pair = tl.load(tile_pairs + tile * TOKENS + tl.arange(0, TOKENS))
    else:  # An expert's first pair does the work of all its pairs.
        first, pair = pairs_of(expert, tile_experts, tl.num_programs(1), TOP_K, CHOICES, TOKENS)
        if first != tile:
            return
    # Padding repeats a real pair, and rows past N repeat the last one. Neither is stored, so loads need no mask.
    real = tl.where(pair >= 0, pair, tl.max(pair))
    source_row = (real // TOP_K if UP else real)[:, None]
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1)
    if UP:  # gate and up rows alternate
        row = row // 2 + row % 2 * (N // 2)
    row = expert.to(tl.int64) * N + row

    total = tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, K, DEPTH):
        x = load_columns(source + source_row * K, start, K, DEPTH)
        w = weight_tile(data, scales, zeros, row[:, None], start, K, KIND, GROUP, DEPTH, x.dtype)
        if source_scales is None:
            total = tl.dot(x, w.T, total)
        else:
            x_scale = tl.load(source_scales + source_row * (K // 128) + start // 128)
            w_scale = tl.load(scales + row // 128 * (K // 128) + start // 128)
            total += tl.dot(x, w.T) * x_scale * w_scale[None, :]

    if UP:
        gate, up = total.reshape(TOKENS, ROWS // 2, 2).split()
        _store(out, gate * tl.sigmoid(gate) * up, pair, N // 2)
    else:
        _store(out, total * tl.load(gates + real)[:, None], pair, N)


@triton.jit
def _store(out: tl.tensor, values: tl.tensor, pair: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.program_id(0) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(out + pair[:, None] * WIDTH + column, values, (pair[:, None] >= 0) & (column < WIDTH))
