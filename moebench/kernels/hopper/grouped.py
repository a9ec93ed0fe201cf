"""Grouped GEMM with the weights as the left operand: out[rows, tokens] = W[rows, K] @ x[K, tokens].

The tensor core takes its left operand from registers, so dequantized weights never pass through shared memory, and
its right operand can be as narrow as 16 tokens. Small batches need no sort.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import activate
from ..overlap import (
    finishes_last,
    launch_options,
    lower_flag_and_start_next,
    raise_flag,
    start_next,
    wait_for_flags,
    wait_for_previous,
)
from ..quantize import (
    Rows,
    empty_quantized,
    fit_codes,
    has_token_scales,
    most_writers,
    quantize,
    quantize_tile,
    quantizes_tiles,
    to_codes,
)
from ..routing import pairs_of, runs_at, sort_pairs, sum_pairs, unsorted
from ..weights import Weights
from .decode import load_e4m3_tile, load_scales_ahead, load_tile
from .layout import load_factors
from .panels import given_row, load_step, offset_of, row_programs, tile_offsets, tile_start
from .registers import wait_for_dot


@dataclass(frozen=True)
class Tile:
    rows: int = 128  # fp8-block: on the way up, 256 (without a gate 128) hold one group and quantize it in place
    warps: int = 4
    stages: int = 3
    repeats: int = 1  # row tiles per program, in one pipelined loop; helps when K is short
    depth: int = 128  # columns per step; quantized formats need 128
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long
    masked: bool = True  # off: from 64 tokens on, padding reads a real token, which takes fewer instructions

    def check(self, weights: Weights, gated: bool) -> None:
        _, rows, columns = weights.shape
        if not row_programs(weights, self.rows, self.repeats) or triton.cdiv(columns, self.depth) % self.splits:
            raise ValueError(f"{self} does not fit {rows} rows by {columns} columns")
        if gated and self.splits > 1:
            raise ValueError(f"{self}: only the down projection splits")
        if self.depth not in ((64, 128) if weights.kind == "dense" else (128,)):
            raise ValueError(f"{self} needs a depth of 128, or in 16-bit formats of 64")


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
        self.up.check(up, gated=True)
        self.down.check(down, gated=False)
        # Whether gate-up itself writes the down projection's operand.
        one_group = self.up.rows == 128 * up.activation.projections and down.input_group == 128
        direct = down.input_scaling in (None, "static") or one_group
        by_last = self.flags and self.sort and not direct and quantizes_tiles(down)  # a tile's last writer does
        if self.sort:
            tiles = sort_pairs(ids, experts, self.tokens, overlap=True, extra=self.extra, counted=by_last)
        else:
            tiles = unsorted(ids, self.tokens)
        parts = x.new_empty(pairs * self.down.splits, hidden)
        writers = 1 if by_last else row_programs(up, self.up.rows, self.up.repeats)  # of a down tile's input
        flags = ids.new_empty(len(tiles.experts), writers) if by_last or (self.flags and direct) else None

        def project(source: Rows, target: Rows, gated: bool, quantized: Rows | None = None) -> None:
            weights, tile = (up, self.up) if gated else (down, self.down)
            _, rows, columns = weights.shape
            _project[(row_programs(weights, tile.rows, tile.repeats), len(tiles.experts), tile.splits)](
                source=source.values,
                source_scales=source.scales,
                weights=weights.data,
                scales=weights.scales,
                row_scales=weights.row_scales,
                factors=weights.factors,
                bias=weights.bias,
                calibrated=down.input_scales if gated else None,
                out=target.values,
                out_scales=target.scales,
                codes=quantized.values if quantized else None,
                code_scales=quantized.scales if quantized else None,
                gates=gates,
                tile_experts=tiles.experts,
                tile_pairs=tiles.pairs,
                tile_filled=tiles.filled,
                tile_finished=tiles.finished,
                flags=flags,
                writers=writers,
                N=rows,
                K=columns,
                TOP_K=top_k,
                READERS=pairs // len(source.values),
                KIND=weights.kind,
                PACKING=weights.packing,
                ACTIVATION=weights.activation,
                UP=gated,
                HALVINGS=self.halvings,
                WIDTH=self.tokens,
                EXTRA=self.extra,
                ROWS=tile.rows,
                DEPTH=tile.depth,
                REPEATS=tile.repeats,
                STAGES=tile.stages,
                SPLITS=tile.splits,
                MASKED=tile.masked,
                num_warps=tile.warps,
                maxnreg=tile.registers,
                **launch_options(self.sort or not gated or weights.quantizer is not None),
            )

        if not down.quantizer:
            h = Rows(x.new_empty(pairs, inner))
            project(Rows(x), h, gated=True)
        else:
            codes = quantize(x, up, "beside" if self.sort else "first", ids=ids)
            if direct:
                h = empty_quantized(down, pairs)
                project(codes, h, gated=True)
            else:
                exact = x.new_empty(pairs, inner, dtype=torch.float32)
                quantized = empty_quantized(down, pairs) if by_last else None
                project(codes, Rows(exact), gated=True, quantized=quantized)
                h = quantized or quantize(exact, down, "after")
        project(h, Rows(parts), gated=False)
        sum_pairs(parts, ids, out, overlap=True)


@triton.jit
def _finish(
    totals: tl.tuple, token_scales: tl.tuple, row_scales: tl.tensor, bias: tl.tensor, calibrated: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gate_scale: tl.tensor, gates: tl.tuple, expert: tl.tensor, runs: tl.tuple,
    first_row: tl.tensor, N: tl.constexpr, ACTIVATION: tl.constexpr, UP: tl.constexpr,
) -> None:  # fmt: skip
    """The routing weights, `gates`, go into the down projection's input, so they also multiply its bias."""
    ROWS: tl.constexpr = totals[0].shape[0]
    P: tl.constexpr = ACTIVATION.projections if UP else 1
    if row_scales is not None or bias is not None:
        row = first_row + tl.arange(0, ROWS)[:, None]
        given = expert * N + (given_row(row, N) if P == 2 else row)
    for run in tl.static_range(len(runs)):
        total, pair = totals[run], runs[run][None, :]
        if token_scales is not None:
            total *= token_scales[run][None, :]
        if row_scales is not None:
            total *= tl.load(row_scales + given)
        if bias is not None:
            weight = 1.0 if UP else tl.where(tl.program_id(2) == 0, gates[run], 0.0)[None, :]  # one split adds it
            total += tl.load(bias + given).to(tl.float32) * weight
        if UP:
            if P == 2:
                total = total.reshape(ROWS // 16, 2, 8, pair.shape[1]).permute(0, 2, 3, 1)
                g, u = total.reshape(ROWS // 2, pair.shape[1], 2).split()
                h = activate(g * gate_scale, u, ACTIVATION, HOPPER=True)
            else:
                h = activate(None, total, ACTIVATION, HOPPER=True)
            gate = gates[run][None, :]
            if calibrated is not None:  # A fixed scale rounds a weighted value to another code.
                scale = tl.load(calibrated + expert)
                h = to_codes(h, scale, out.dtype.element_ty)
                tl.store(out_scales + pair, scale * gate, pair >= 0)
            elif out_scales is not None:
                h, scale = fit_codes(h * gate, 0, out.dtype.element_ty)
                tl.store(out_scales + pair * (N // (128 * P)) + first_row // (128 * P), scale, pair >= 0)
            else:
                h *= gate
            tl.store(out + pair * (N // P) + first_row // P + tl.arange(0, ROWS // P)[:, None], h, pair >= 0)
        else:
            tl.store(out + pair * N + first_row + tl.arange(0, ROWS)[:, None], total, pair >= 0)


@triton.jit
def _load_tokens(
    source: tl.tensor, pair: tl.tensor, column: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    wanted = pair[None, :] >= 0 if MASKED or pair.shape[0] < 64 else None
    return load_step(source, wanted, column[:, None], K, DEPTH)


@triton.jit
def _source_rows(pair: tl.tensor, READERS: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    if not MASKED and pair.shape[0] >= 64:
        pair = tl.where(pair >= 0, pair, tl.max(pair))
    return pair // READERS


@triton.jit
def _block_of(
    turn: tl.tensor, expert: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr,
    STEPS: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first block of packed weights that this program multiplies in that turn of its loop."""
    tile, step = _tile_and_step(turn, REPEATS, STEPS, SPLITS)
    return (expert * (N // 64) + tile_start(tile, ROWS // 64, N // 64)) * (STEPS * SPLITS) + step


@triton.jit
def _tile_and_step(turn: tl.tensor, REPEATS: tl.constexpr, STEPS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    first_tile, first_step = tl.program_id(0) * REPEATS, tl.program_id(2) * STEPS if SPLITS > 1 else 0
    return (first_tile + turn // STEPS, first_step + turn % STEPS) if REPEATS > 1 else (first_tile, first_step + turn)


@triton.jit
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    factors: tl.tensor, bias: tl.tensor, calibrated: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    gates: tl.tensor, expert: tl.tensor, runs: tl.tuple, N: tl.constexpr, K: tl.constexpr, READERS: tl.constexpr,
    KIND: tl.constexpr, PACKING: tl.constexpr, ACTIVATION: tl.constexpr, UP: tl.constexpr, WAITS: tl.constexpr,
    ROWS: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """`runs` are one or two vectors of pairs. Each has its own dot, since a width must be a power of two."""
    STEPS: tl.constexpr = (K + DEPTH - 1) // DEPTH // SPLITS
    P: tl.constexpr = ACTIVATION.projections if UP else 1
    STRIDE: tl.constexpr = ROWS // P  # from one row tile to the next, among the scales of 8-bit weights
    BYTES: tl.constexpr = 2 if KIND == "dense" else 1
    row, column = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    source_rows = [_source_rows(pair, READERS, MASKED) for pair in runs]
    sources = [source + (own[None, :] * K + column[:, None]) for own in source_rows]
    gate_scale, up_scale = 1.0, 1.0
    if factors is not None:
        gate_scale, up_scale = load_factors(factors, expert)
    weighing = [tl.load(gates + pair, pair >= 0, 0.0) * up_scale for pair in runs]
    if SPLITS > 1:
        runs = [tl.where(pair >= 0, pair * SPLITS + tl.program_id(2), -1) for pair in runs]
    if WAITS:
        wait_for_previous()
    if PACKING is None:
        given = given_row(row, N) if P == 2 else row
        weights += expert.to(tl.int64) * (N * K) + tile_offsets(ROWS, DEPTH, N, K, BYTES)
        if KIND == "fp8-block":
            scales += (expert * (N // 128) + given // 128) * (K // 128)
        elif has_token_scales(KIND):
            row_scales += expert * N + given
    x_scales = ()  # type: tl.tuple
    if has_token_scales(KIND):
        for run in tl.static_range(len(runs)):
            x_scales += (tl.load(source_scales + source_rows[run], runs[run] >= 0, 0.0),)
    last_scales = x_scales if KIND == "int4-fp8" else None
    totals = [tl.zeros([ROWS, pair.shape[0]], tl.float32) for pair in runs]
    # Two programs of 128 tokens fill a multiprocessor's shared memory, so some scales are prefetched into registers.
    ahead = ()  # type: tl.tuple
    if PACKING is not None and runs[0].shape[0] >= 128:
        ahead = load_scales_ahead(scales, _block_of(0, expert, N, ROWS, REPEATS, STEPS, SPLITS), row, K, PACKING)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        tile, step = _tile_and_step(turn, REPEATS, STEPS, SPLITS)
        if PACKING is not None:
            block = _block_of(turn, expert, N, ROWS, REPEATS, STEPS, SPLITS)
            if KIND == "int4-fp8":
                w, w_scale = load_e4m3_tile(weights, scales, block, ROWS, K, PACKING)
            else:
                following = tl.minimum(turn + 1, REPEATS * STEPS - 1)
                next_block = _block_of(following, expert, N, ROWS, REPEATS, STEPS, SPLITS)
                w, ahead = load_tile(weights, scales, block, ROWS, K, PACKING, ahead, next_block)
        else:
            first_row = tl.cast(tile_start(tile, ROWS, N), tl.uint32)
            corner = offset_of(first_row, tl.cast(step * DEPTH, tl.uint32), N, K, BYTES)
            aligned = (corner // 64).to(tl.int32) * 64  # or Triton loses the alignment
            w = load_step(weights + aligned, None, step * DEPTH + column[None, :], K, DEPTH)
        summed = ()  # type: tl.tuple
        for run in tl.static_range(len(runs)):
            x = _load_tokens(sources[run] + step * DEPTH, runs[run], step * DEPTH + column, K, DEPTH, MASKED)
            if KIND == "dense":
                summed += (tl.dot(w, x, totals[run]),)
            elif KIND == "int4-fp8":
                summed += (totals[run] + tl.dot(w, x) * w_scale[:, None],)
            elif PACKING is not None:
                summed += (wait_for_dot(tl.dot(w, x, totals[run])),)
            else:  # The tensor core sums FP8 products with fewer bits than fp32 has, so each step starts from zero.
                if KIND == "fp8-block":
                    w_scale = tl.load(scales + tile * STRIDE // 128 * (K // 128) + step)
                    x_scale = tl.load(source_scales + source_rows[run] * (K // 128) + step, runs[run] >= 0, 0.0)
                else:
                    w_scale = tl.load(row_scales + tile_start(tile, STRIDE, N // P))
                    x_scale = x_scales[run]
                summed += (totals[run] + tl.dot(w, x) * w_scale[:, None] * x_scale[None, :],)
        totals = summed
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish(
                totals, last_scales, None if PACKING is None else row_scales, bias, calibrated, out, out_scales,
                gate_scale, weighing, expert, runs, tile_start(tile, ROWS, N), N, ACTIVATION, UP,
            )  # fmt: skip
            totals = [tl.zeros_like(total) for total in totals]
    if REPEATS == 1:
        _finish(
            totals, last_scales, None if PACKING is None else row_scales, bias, calibrated, out, out_scales,
            gate_scale, weighing, expert, runs, tile_start(tl.program_id(0), ROWS, N), N, ACTIVATION, UP,
        )  # fmt: skip


@triton.jit(do_not_specialize=["writers"])
def _project(
    source: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, row_scales: tl.tensor,
    factors: tl.tensor, bias: tl.tensor, calibrated: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    codes: tl.tensor, code_scales: tl.tensor, gates: tl.tensor, tile_experts: tl.tensor, tile_pairs: tl.tensor,
    tile_filled: tl.tensor, tile_finished: tl.tensor, flags: tl.tensor, writers: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, READERS: tl.constexpr, KIND: tl.constexpr,
    PACKING: tl.constexpr, ACTIVATION: tl.constexpr, UP: tl.constexpr, HALVINGS: tl.constexpr, WIDTH: tl.constexpr,
    EXTRA: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr,
    SPLITS: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """READERS pairs share a row of `source`. `calibrated` has each expert's fixed scale for `out`.

    With `codes`, the last of a tile's programs quantizes what they all wrote to `out`.
    """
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
        wait_for_flags(flags + tile * writers, writers, most_writers(KIND, K), used)
    for level in tl.static_range(-1 if EXTRA else 0, HALVINGS + 1):
        if used & runs_at(level, filled, WIDTH, HALVINGS):
            _multiply(
                source, source_scales, weights, scales, row_scales, factors, bias, calibrated, out, out_scales, gates,
                expert, (pair,) if tile_filled is None else _runs(tile_pairs + tile * WIDTH, WIDTH, EXTRA, level),
                N, K, READERS, KIND, PACKING, ACTIVATION, UP, LATE and (UP or flags is None), ROWS, DEPTH, REPEATS,
                STAGES, SPLITS, MASKED,
            )  # fmt: skip
    if codes is not None:
        if finishes_last(tile_finished + tile, tl.num_programs(0), used):
            INNER: tl.constexpr = N // ACTIVATION.projections
            quantize_tile(out, codes, code_scales, tile_pairs, tile * WIDTH, filled, INNER, HELD=32, STAGES=1)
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
