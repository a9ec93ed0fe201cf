"""Large batches: tokens as the left operand, weights fed by TMA, and SwiGLU in the epilogue.

fp8-block's results are quantized there too. 4-bit weights are first expanded to a bf16 scratch copy, inside the call.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..overlap import (
    finishes_last,
    lower_flag_and_start_next,
    raise_flag,
    show_to_tma,
    start_next,
    wait_for_flags,
    wait_for_previous,
)
from ..quantize import empty_quantized, fit_e4m3, quantize, quantize_tile, quantizes_tiles
from ..routing import runs_at, sort_pairs, sum_pairs
from ..weights import Weights
from .decode import load_tile
from .layout import is_packed, load_factors
from .panels import HEIGHTS, SHORT, given_row, line_of, offset_of, panel_columns, tile_offsets
from .registers import in_registers, pin, store_as_held, swiglu


@dataclass(frozen=True)
class Block:
    rows: int = 256  # fp8-block needs 256 on the way up, and 128 or 256 on the way down
    warps: int = 8
    stages: int = 4
    repeats: int = 1  # row blocks per program, in one pipelined loop; helps when K is short
    band: int = 8  # token tiles that share a pass over the weights
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long
    whole: bool = False  # down only, for a short K: a step takes all of it, and the tokens stay in registers

    def depth(self, columns: int, element_bytes: int) -> int:
        return columns if self.whole else 128 // element_bytes

    def check(self, weights: Weights, gated: bool) -> None:
        _, rows, columns = weights.shape
        if self.rows not in HEIGHTS or rows % (self.rows * self.repeats) or columns % (128 * self.splits):
            raise ValueError(f"{self} does not fit {rows} rows by {columns} columns")
        if weights.kind == "fp8-block" and self.rows not in ((256,) if gated else (128, 256)):
            raise ValueError(f"{self}: fp8-block needs 256 rows on the way up, and 128 or 256 on the way down")
        if gated and (self.whole or self.splits > 1):
            raise ValueError(f"{self}: only the down projection splits K or takes it whole")
        if self.whole and (columns > SHORT or self.splits > 1 or weights.kind == "fp8-block"):
            raise ValueError(f"{self}: a whole K must be unsplit, not in fp8-block and at most {SHORT} long")


@dataclass(frozen=True)
class Prefill:
    tokens: int  # per tile
    up: Block
    down: Block
    narrow: bool = True  # run half-empty tiles at half the height
    extra: int = 0  # more tokens that an expert's last tile takes in a second dot; not in fp8-block
    flags: bool = False  # a down tile starts when its own input is whole, unless a quantizer runs in between

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        experts, hidden, inner = down.shape
        w_up, w_down = _expanded(up), _expanded(down)
        extra = 0 if down.kind == "fp8-block" else self.extra
        by_last = self.flags and quantizes_tiles(down)  # a tile's last writer does
        flagged = by_last or (self.flags and down.kind != "fp8-channel")
        tiles = sort_pairs(ids, experts, self.tokens, True, extra, counted=by_last)
        count, slots = len(tiles.experts), tiles.pairs.numel()
        parts = x.new_empty(ids.numel() * self.down.splits, hidden)
        writers = 1 if by_last else 2 * inner // (self.up.rows * self.up.repeats)  # of a down tile's input
        flags = ids.new_empty(count + self.up.band + self.down.band, writers) if flagged else None
        describe, size = TensorDescriptor.from_tensor, w_up.element_size()

        def project(source: tuple[Any, ...], target: tuple[Tensor | None, ...], gated: bool) -> None:
            weights, panels, block = (up, w_up, self.up) if gated else (down, w_down, self.down)
            _, rows, columns = weights.shape
            block.check(weights, gated)
            tile = [128 if weights.kind == "fp8-block" else block.rows, block.depth(columns, size)]
            weight_tiles = describe(panels.view(-1, panel_columns(columns, size)), tile)
            scales = weights.scales if weights.kind == "fp8-block" else weights.row_scales
            _gemm[(block.band, rows // (block.rows * block.repeats) * block.splits, triton.cdiv(count, block.band))](
                *source, weight_tiles, scales, *target, gates, tiles.experts, tiles.pairs, tiles.filled,
                tiles.finished, flags, writers, count, rows, columns, ids.shape[1],
                "expanded" if is_packed(weights.kind) else weights.kind, gated, self.narrow, self.tokens, extra,
                block.rows, block.repeats, block.stages, block.splits, block.whole,
                num_warps=block.warps, num_stages=block.stages, maxnreg=block.registers, launch_pdl=True,
            )  # fmt: skip

        codes, x_scales = quantize(x, up.input_group, "beside") if up.quantizer else (x, None)
        h, h_scales = empty_quantized(x, slots, inner) if up.kind == "fp8-block" else (x.new_empty(slots, inner), None)
        quantized = empty_quantized(x, slots, inner, inner) if by_last else None
        written = h, h_scales, *(quantized or (None, None))  # Kept to the end, since gate-up outlasts its launch.
        project((codes, None, None, x_scales), written, gated=True)
        if down.kind == "fp8-channel":
            h, h_scales = quantized or quantize(h, inner, "after", tiles)
        depth = self.down.depth(inner, size)
        h_full, h_half = (describe(h, [height, depth]) for height in (self.tokens, self.tokens // 2))
        project((h, h_full, h_half, h_scales), (parts, None, None, None), gated=False)
        sum_pairs(parts, ids, out, overlap=True, swapped=down.kind != "fp8-block")


@triton.jit
def _load_weights(weights: tl.tensor, row: tl.tensor, column: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """`row` counts through all experts."""
    WIDTH: tl.constexpr = panel_columns(K, weights.dtype.primitive_bitwidth // 8)
    row, column = tl.cast(row, tl.uint32), tl.cast(column, tl.uint32)
    return weights.load([line_of(row, column, N, K, WIDTH).to(tl.int32), (column % WIDTH).to(tl.int32)])


@triton.jit
def _multiply_dense(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, gates: tl.tensor, tile_pairs: tl.tensor, expert: tl.tensor, first_slot: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, TOKENS: tl.constexpr,
    EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, SPLITS: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """One dot over all of K. No scale here varies along K, so each waits for the epilogue."""
    DEPTH: tl.constexpr = weights.block_shape[1]
    column, first_column = tl.arange(0, DEPTH)[None, :], tl.program_id(1) % SPLITS * (K // SPLITS)
    run = _run(first_slot, tile_pairs, source_scales, gates, TOP_K, KIND, UP, TOKENS)
    _, pair, source_row, _, _ = run
    if EXTRA:
        more = _run(first_slot + TOKENS, tile_pairs, source_scales, gates, TOP_K, KIND, UP, EXTRA)
        _, more_pair, more_row, _, _ = more
    gate_scale, up_scale = 1.0, 1.0
    if UP and KIND == "expanded":
        gate_scale, up_scale = load_factors(row_scales, expert)
    if WHOLE:
        held = in_registers(source_tiles.load([first_slot, 0]))
    for repeat in tl.range(REPEATS, flatten=REPEATS > 1 and not WHOLE):
        first_row = (tl.program_id(1) // SPLITS * REPEATS + repeat) * ROWS
        if KIND == "fp8-channel":
            row = first_row + tl.arange(0, ROWS)
            row_scale = tl.load(row_scales + expert * N + (given_row(row, N) if UP else row))[None, :]
        else:
            row_scale = 1.0
        total = tl.zeros([TOKENS, ROWS], tl.float32)
        if EXTRA:  # The left operand needs 64 rows, so these few tokens are the right one.
            turned = tl.zeros([ROWS, EXTRA], tl.float32)
        for step in range(0, K // SPLITS, DEPTH):
            start = first_column + step
            if UP:  # Hopper's TMA cannot gather rows, so tokens come through pointers.
                x = tl.load(source + source_row * K + column + start, pair >= 0, 0.0)
            else:
                x = held if WHOLE else source_tiles.load([first_slot, start])
            w = _load_weights(weights, expert * N + first_row, start, N, K)
            total = tl.dot(x, w.T, total)
            if EXTRA:
                turned = tl.dot(w, tl.load(source + more_row * K + column + start, more_pair >= 0, 0.0).T, turned)
        _finish_dense(total * row_scale, out, run, gate_scale, up_scale, first_row, N, UP, SPLITS)
        if EXTRA:
            _finish_dense(turned.T * row_scale, out, more, gate_scale, up_scale, first_row, N, UP, SPLITS)


@triton.jit
def _run(
    first_slot: tl.tensor, tile_pairs: tl.tensor, source_scales: tl.tensor, gates: tl.tensor, TOP_K: tl.constexpr,
    KIND: tl.constexpr, UP: tl.constexpr, TOKENS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Columns [TOKENS, 1]: slots, their pairs, their rows of the source, and factors for before and after SwiGLU."""
    slot = first_slot + tl.arange(0, TOKENS)[:, None]
    pair = tl.load(tile_pairs + slot)
    source_row = pair // TOP_K if UP else slot
    before, after = 1.0, tl.load(gates + pair, pair >= 0, 0.0)
    if KIND == "fp8-channel":  # The routing weight comes after the second quantizer, as in the reference.
        before = tl.load(source_scales + source_row, pair >= 0, 0.0)
        before, after = (before, 1.0) if UP else (before * after, after)
    return slot, pair, source_row, before, after


@triton.jit
def _gate_and_up(total: tl.tensor) -> tl.tuple:
    T: tl.constexpr = total.shape[0]
    return total.reshape(T, total.shape[1] // 16, 2, 8).permute(0, 1, 3, 2).reshape(T, total.shape[1] // 2, 2).split()


@triton.jit
def _part_of(pair: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    return pair * SPLITS + tl.program_id(1) % SPLITS


@triton.jit
def _finish_dense(
    total: tl.tensor, out: tl.tensor, run: tl.tuple, gate_scale: tl.tensor, up_scale: tl.tensor, first_row: tl.tensor,
    N: tl.constexpr, UP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    slot, pair, _, before, after = run
    if UP:
        gate, up = _gate_and_up(total * before)
        column = first_row // 2 + tl.arange(0, gate.shape[1])[None, :]
        tl.store(out + slot * (N // 2) + column, swiglu(gate * gate_scale, up) * (after * up_scale))
    else:
        store_as_held(out + (_part_of(pair, SPLITS) * N + first_row), total * before, pair)


@triton.jit
def _multiply_fp8(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, tile_pairs: tl.tensor, expert: tl.tensor,
    first_slot: tl.tensor, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, UP: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Each dot covers 128 rows by one block's columns, and two take turns in registers.

    On the way up, both have rows of the same two blocks of scales, gate's and up's. On the way down, each has its own.
    """
    BLOCKS: tl.constexpr = K // 128
    STEPS: tl.constexpr = BLOCKS // SPLITS
    APART: tl.constexpr = N // 256 if UP else 1  # from the first of the two blocks to the second
    slot, column = first_slot + tl.arange(0, TOKENS)[:, None], tl.arange(0, 128)[None, :]
    pair = tl.load(tile_pairs + slot)
    if UP:
        x_tile = source + pair // TOP_K * K + column
        source_scales += (tl.maximum(pair, 0) // TOP_K * BLOCKS).reshape(TOKENS)
    else:
        source_scales += (first_slot + tl.arange(0, TOKENS)) * BLOCKS
    first_tile, first_step = tl.program_id(1) // SPLITS * REPEATS, tl.program_id(1) % SPLITS * STEPS
    left, right = tl.zeros([TOKENS, 128], tl.float32), tl.zeros([TOKENS, 128], tl.float32)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        across = first_tile + turn // STEPS if REPEATS > 1 else first_tile
        step = first_step + (turn % STEPS if REPEATS > 1 else turn)
        block, row = expert * (N // 128) + across * (1 if UP else ROWS // 128), expert * N + across * ROWS
        x = tl.load(x_tile + step * 128, pair >= 0, 0.0) if UP else source_tiles.load([first_slot, step * 128])
        x_scale = tl.load(source_scales + step)
        scale = (x_scale * tl.load(scales + block * BLOCKS + step))[:, None]
        other = scales + (block + APART) * BLOCKS + step
        if UP:
            scale = tl.where(column & 8 == 0, scale, (x_scale * tl.load(other))[:, None])
        left += tl.dot(x, _load_weights(weights, row, step * 128, N, K).T) * scale
        if ROWS == 256:
            left = pin(left)
            scale = scale if UP else (x_scale * tl.load(other))[:, None]
            right += tl.dot(x, _load_weights(weights, row + 128, step * 128, N, K).T) * scale
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish_fp8(left, right, out, out_scales, gates, slot, pair, across, N, UP, ROWS, SPLITS)
            left, right = tl.zeros_like(left), tl.zeros_like(right)
    if REPEATS == 1:
        _finish_fp8(left, right, out, out_scales, gates, slot, pair, first_tile, N, UP, ROWS, SPLITS)


@triton.jit
def _finish_fp8(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, slot: tl.tensor,
    pair: tl.tensor, across: tl.tensor, N: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, 128)[None, :]
    if UP:
        gate, up = _gate_and_up(tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 256))
        h, scale = fit_e4m3(swiglu(gate, up), 1)
        tl.store(out + slot * (N // 2) + across * 128 + column, h)
        tl.store(out_scales + slot * (N // 256) + across, scale * tl.load(gates + pair, pair >= 0, 0.0))
    else:  # `store_as_held` would spill here.
        out += _part_of(pair, SPLITS) * N + across * ROWS + column
        tl.store(out, left, pair >= 0)
        if ROWS == 256:
            tl.store(out + 128, right, pair >= 0)


@triton.jit(do_not_specialize=["writers", "tiles"])
def _gemm(
    source: tl.tensor, full: tl.tensor, half: tl.tensor, source_scales: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, codes: tl.tensor, code_scales: tl.tensor,
    gates: tl.tensor, tile_experts: tl.tensor, tile_pairs: tl.tensor, tile_filled: tl.tensor,
    tile_finished: tl.tensor, flags: tl.tensor, writers: tl.tensor, tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, NARROW: tl.constexpr,
    TOKENS: tl.constexpr, EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr,
    SPLITS: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    """`full` and `half` describe the down projection's source, in tiles of each height.

    With `codes`, the last of a tile's programs quantizes what they all wrote to `out`.
    """
    # The down kernel starts only after this point, so it may read the routing before its own wait.
    if UP:
        wait_for_previous()
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, filled = tl.load(tile_experts + tile, tile < tiles, -1), tl.load(tile_filled + tile, tile < tiles, 0)
    if UP and flags is not None:
        lower_flag_and_start_next(flags + tile * writers + (tl.program_id(1) if codes is None else 0))
    else:
        start_next()
    if not UP and flags is not None:
        wait_for_flags(flags + tile * writers, writers, 1 if KIND == "fp8-channel" else K // 32, filled > 0)
        show_to_tma()
    if not UP and flags is None and filled > 0:
        wait_for_previous()
    for level in tl.static_range(-1 if EXTRA else 0, 2 if NARROW else 1):
        if runs_at(level, filled, TOKENS, 1 if NARROW else 0):
            if KIND == "fp8-block":
                _multiply_fp8(
                    source, half if level > 0 else full, source_scales, weights, scales, out, out_scales, gates,
                    tile_pairs, expert, tile * TOKENS, N, K, TOP_K, UP, TOKENS >> level, ROWS, REPEATS, STAGES, SPLITS,
                )  # fmt: skip
            else:
                _multiply_dense(
                    source, half if level > 0 else full, source_scales, weights, scales, out, gates, tile_pairs,
                    expert, tile * TOKENS, N, K, TOP_K, KIND, UP, TOKENS // 2 if level > 0 else TOKENS,
                    EXTRA if level < 0 else 0, ROWS, REPEATS, SPLITS, WHOLE,
                )  # fmt: skip
    if codes is not None:
        if finishes_last(tile_finished + tile, tl.num_programs(1), filled > 0):
            quantize_tile(out, codes, code_scales, None, tile * TOKENS, filled, N // 2, HELD=64, STAGES=3)
            raise_flag(flags + tile)
    elif UP and flags is not None:
        raise_flag(flags + tile * writers + tl.program_id(1))
    if not UP and (tile == tiles - 1) & (tl.program_id(1) == 0):  # even if no tile has work
        wait_for_previous()


def _expanded(weights: Weights) -> Tensor:
    """Panels."""
    if not is_packed(weights.kind):
        return weights.data
    out = weights.data.new_empty(weights.shape, dtype=torch.bfloat16)
    _expand[(out.numel() // (64 * 128),)](weights.data, weights.scales, out, *weights.shape[1:], weights.kind)
    return out


@triton.jit
def _expand(
    weights: tl.tensor, scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr
) -> None:
    block = tl.program_id(0)
    w = load_tile(weights, scales, block, 64, K, KIND, False)
    corner = offset_of(block.to(tl.int64) // (K // 128) * 64, block % (K // 128) * 128, N, K, 2)
    tl.store(out + corner // 64 * 64 + tile_offsets(64, 128, N, K, 2), w)
