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

from ..overlap import lower_flag_and_start_next, raise_flag, show_to_tma, start_next, wait_for_flags, wait_for_previous
from ..quantize import empty_quantized, fit_e4m3, quantize
from ..routing import runs_at, sort_pairs, sum_pairs
from ..weights import Weights
from .decode import load_tile
from .layout import is_packed, load_factors, stored_row
from .registers import pin, swiglu, wait_for_dot


@dataclass(frozen=True)
class Block:
    rows: int = 256  # fp8-block needs 256 on the way up, and 128 or 256 on the way down
    warps: int = 8
    stages: int = 4
    repeats: int = 1  # row blocks per program, in one pipelined loop; helps when K is short
    band: int = 8  # token tiles that share a pass over the weights
    registers: int | None = None  # cap per thread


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
        w_up, w_down = _expanded(up, gated=True), _expanded(down, gated=False)
        extra = 0 if down.kind == "fp8-block" else self.extra
        tiles = sort_pairs(ids, experts, self.tokens, True, extra)
        count, slots = len(tiles.experts), tiles.pairs.numel()
        parts = x.new_empty(ids.numel(), hidden)
        writers = 2 * inner // (self.up.rows * self.up.repeats)  # of one tile's input to the down projection
        flagged = self.flags and down.kind != "fp8-channel"
        flags = ids.new_empty(count + self.up.band + self.down.band, writers) if flagged else None
        describe, depth = TensorDescriptor.from_tensor, 128 // w_up.element_size()
        if down.kind == "fp8-block":
            up_tiles, down_tiles = (describe(w.flatten(0, 1), [128, depth]) for w in (w_up, w_down))
        else:
            up_tiles = describe(w_up.view(-1, inner, hidden), [2, self.up.rows // 2, depth])
            down_tiles = describe(w_down.view(-1, inner), [self.down.rows, depth])

        def project(source: tuple[Any, ...], target: tuple[Tensor, Tensor | None], gated: bool) -> None:
            weights, weight_tiles, block = (up, up_tiles, self.up) if gated else (down, down_tiles, self.down)
            _, rows, columns = weights.shape
            if block.rows % 128 or rows % (block.rows * block.repeats):
                raise ValueError(f"{block} does not fit {rows} rows")
            if weights.kind == "fp8-block" and block.rows not in ((256,) if gated else (128, 256)):
                raise ValueError(f"{block}: fp8-block needs 256 rows on the way up, and 128 or 256 on the way down")
            scales = weights.scales if weights.kind == "fp8-block" else weights.row_scales
            _gemm[(block.band, rows // (block.rows * block.repeats), triton.cdiv(count, block.band))](
                *source, weight_tiles, scales, *target, gates, tiles.experts, tiles.pairs, tiles.filled, flags,
                writers, count, rows, columns, ids.shape[1], "expanded" if is_packed(weights.kind) else weights.kind,
                gated, self.narrow, self.tokens, extra, block.rows, block.repeats, block.stages,
                num_warps=block.warps, num_stages=block.stages, maxnreg=block.registers, launch_pdl=True,
            )  # fmt: skip

        codes, x_scales = quantize(x, up.input_group, "beside") if up.quantizer else (x, None)
        h, h_scales = empty_quantized(x, slots, inner) if up.kind == "fp8-block" else (x.new_empty(slots, inner), None)
        project((codes, None, None, x_scales), (h, h_scales), gated=True)
        if down.kind == "fp8-channel":
            h, h_scales = quantize(h, inner, "after", tiles)
        h_full, h_half = (describe(h, [height, depth]) for height in (self.tokens, self.tokens // 2))
        project((h, h_full, h_half, h_scales), (parts, None), gated=False)
        sum_pairs(parts, ids, out, overlap=True)


@triton.jit
def _multiply_dense(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, row_scales: tl.tensor,
    out: tl.tensor, gates: tl.tensor, tile_pairs: tl.tensor, expert: tl.tensor, first_slot: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, TOKENS: tl.constexpr,
    EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """One dot over all of K. No scale here varies along K, so each waits for the epilogue."""
    DEPTH: tl.constexpr = 128 if KIND == "fp8-channel" else 64
    column = tl.arange(0, DEPTH)[None, :]
    run = _run(first_slot, tile_pairs, source_scales, gates, TOP_K, KIND, UP, TOKENS)
    _, pair, source_row, _, _ = run
    if EXTRA:
        more = _run(first_slot + TOKENS, tile_pairs, source_scales, gates, TOP_K, KIND, UP, EXTRA)
        _, more_pair, more_row, _, _ = more
    gate_scale, up_scale = 1.0, 1.0
    if UP and KIND == "expanded":
        gate_scale, up_scale = load_factors(row_scales, expert)
    for repeat in tl.range(REPEATS, flatten=REPEATS > 1):
        across = tl.program_id(1) * REPEATS + repeat
        if KIND == "fp8-channel":
            row = tl.arange(0, ROWS)
            row = (
                across * (ROWS // 2) + row % (ROWS // 2) + row // (ROWS // 2) * (N // 2) if UP else across * ROWS + row
            )
            row_scale = tl.load(row_scales + expert * N + row)[None, :]
        else:
            row_scale = 1.0
        total = tl.zeros([TOKENS, ROWS], tl.float32)
        if EXTRA:  # The left operand needs 64 rows, so these few tokens are the right one.
            turned = tl.zeros([ROWS, EXTRA], tl.float32)
        for start in range(0, K, DEPTH):
            if UP:  # Hopper's TMA cannot gather rows, so tokens come through pointers.
                x = tl.load(source + source_row * K + column + start, pair >= 0, 0.0)
                w = weights.load([2 * expert, across * (ROWS // 2), start]).reshape(ROWS, DEPTH)
            else:
                x = source_tiles.load([first_slot, start])
                w = weights.load([expert * N + across * ROWS, start])
            total = tl.dot(x, w.T, total)
            if EXTRA:
                turned = tl.dot(w, tl.load(source + more_row * K + column + start, more_pair >= 0, 0.0).T, turned)
                turned = wait_for_dot(turned) if UP else turned  # A reshaped left operand comes from registers.
        _finish_dense(total * row_scale, out, run, gate_scale, up_scale, across, N, UP)
        if EXTRA:
            _finish_dense(turned.T * row_scale, out, more, gate_scale, up_scale, across, N, UP)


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
def _finish_dense(
    total: tl.tensor, out: tl.tensor, run: tl.tuple, gate_scale: tl.tensor, up_scale: tl.tensor, across: tl.tensor,
    N: tl.constexpr, UP: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = total.shape[1] // 2
    slot, pair, _, before, after = run
    column = tl.arange(0, HALF)[None, :]
    left, right = (total * before).reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
    if UP:
        tl.store(out + slot * (N // 2) + across * HALF + column, swiglu(left * gate_scale, right) * (after * up_scale))
    else:  # in halves, to leave shared memory to the pipeline
        tl.store(out + pair * N + 2 * across * HALF + column, left, pair >= 0)
        tl.store(out + pair * N + (2 * across + 1) * HALF + column, right, pair >= 0)


@triton.jit
def _multiply_fp8(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, tile_pairs: tl.tensor, expert: tl.tensor,
    first_slot: tl.tensor, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, UP: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Each dot covers one block of weights, so its scale is one number per token, and two take turns in registers."""
    STEPS: tl.constexpr = K // 128
    APART: tl.constexpr = N // 256 if UP else 1  # blocks from the left dot's weights to the right one's
    slot, column = first_slot + tl.arange(0, TOKENS)[:, None], tl.arange(0, 128)[None, :]
    pair = tl.load(tile_pairs + slot)
    if UP:
        x_tile = source + pair // TOP_K * K + column
        source_scales += (tl.maximum(pair, 0) // TOP_K * STEPS).reshape(TOKENS)
    else:
        source_scales += (first_slot + tl.arange(0, TOKENS)) * STEPS
    left, right = tl.zeros([TOKENS, 128], tl.float32), tl.zeros([TOKENS, 128], tl.float32)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        across = tl.program_id(1) * REPEATS + turn // STEPS if REPEATS > 1 else tl.program_id(1)
        step = turn % STEPS if REPEATS > 1 else turn
        block = expert * (N // 128) + across * (1 if UP else ROWS // 128)
        x = tl.load(x_tile + step * 128, pair >= 0, 0.0) if UP else source_tiles.load([first_slot, step * 128])
        x_scale = tl.load(source_scales + step)
        scale = x_scale * tl.load(scales + block * STEPS + step)
        left += tl.dot(x, weights.load([block * 128, step * 128]).T) * scale[:, None]
        if ROWS == 256:
            left = pin(left)
            scale = x_scale * tl.load(scales + (block + APART) * STEPS + step)
            right += tl.dot(x, weights.load([(block + APART) * 128, step * 128]).T) * scale[:, None]
        if REPEATS > 1 and step == STEPS - 1:
            _finish_fp8(left, right, out, out_scales, gates, slot, pair, across, N, UP, ROWS)
            left, right = tl.zeros_like(left), tl.zeros_like(right)
    if REPEATS == 1:
        _finish_fp8(left, right, out, out_scales, gates, slot, pair, tl.program_id(1), N, UP, ROWS)


@triton.jit
def _finish_fp8(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, slot: tl.tensor,
    pair: tl.tensor, across: tl.tensor, N: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, 128)[None, :]
    if UP:
        h, scale = fit_e4m3(swiglu(left, right), 1)
        tl.store(out + slot * (N // 2) + across * 128 + column, h)
        tl.store(out_scales + slot * (N // 256) + across, scale * tl.load(gates + pair, pair >= 0, 0.0))
    else:
        tl.store(out + pair * N + across * ROWS + column, left, pair >= 0)
        if ROWS == 256:
            tl.store(out + pair * N + across * ROWS + 128 + column, right, pair >= 0)


@triton.jit(do_not_specialize=["writers", "tiles"])
def _gemm(
    source: tl.tensor, full: tl.tensor, half: tl.tensor, source_scales: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, tile_experts: tl.tensor,
    tile_pairs: tl.tensor, tile_filled: tl.tensor, flags: tl.tensor, writers: tl.tensor, tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, KIND: tl.constexpr, UP: tl.constexpr, NARROW: tl.constexpr,
    TOKENS: tl.constexpr, EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`full` and `half` describe the down projection's source, in tiles of each height."""
    # The down kernel starts only after this point, so it may read the routing before its own wait.
    if UP:
        wait_for_previous()
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    expert, filled = tl.load(tile_experts + tile, tile < tiles, -1), tl.load(tile_filled + tile, tile < tiles, 0)
    if UP and flags is not None:
        lower_flag_and_start_next(flags + tile * writers + tl.program_id(1))
    else:
        start_next()
    if not UP and flags is not None:
        wait_for_flags(flags + tile * writers, writers, 2 * K // 128, filled > 0)
        show_to_tma()
    if not UP and flags is None and filled > 0:
        wait_for_previous()
    for level in tl.static_range(-1 if EXTRA else 0, 2 if NARROW else 1):
        if runs_at(level, filled, TOKENS, 1 if NARROW else 0):
            if KIND == "fp8-block":
                _multiply_fp8(
                    source, half if level > 0 else full, source_scales, weights, scales, out, out_scales, gates,
                    tile_pairs, expert, tile * TOKENS, N, K, TOP_K, UP, TOKENS >> level, ROWS, REPEATS, STAGES,
                )  # fmt: skip
            else:
                _multiply_dense(
                    source, half if level > 0 else full, source_scales, weights, scales, out, gates, tile_pairs,
                    expert, tile * TOKENS, N, K, TOP_K, KIND, UP, TOKENS // 2 if level > 0 else TOKENS,
                    EXTRA if level < 0 else 0, ROWS, REPEATS,
                )  # fmt: skip
    if UP and flags is not None:
        raise_flag(flags + tile * writers + tl.program_id(1))
    if not UP and (tile == tiles - 1) & (tl.program_id(1) == 0):  # even if no tile has work
        wait_for_previous()


def _expanded(weights: Weights, gated: bool) -> Tensor:
    if not is_packed(weights.kind):
        return weights.data
    out = weights.data.new_empty(weights.shape, dtype=torch.bfloat16)
    _expand[(out.numel() // (64 * 128),)](weights.data, weights.scales, out, *weights.shape[1:], weights.kind, gated)
    return out


@triton.jit
def _expand(
    weights: tl.tensor, scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    block, row = tl.program_id(0), tl.arange(0, 64)
    w = load_tile(weights, scales, block, 64, K, KIND, False)
    row += block // (K // 128) * 64
    if GATED:
        row = row // N * N + stored_row(row % N, N)
    tl.store(out + row[:, None].to(tl.int64) * K + block % (K // 128) * 128 + tl.arange(0, 128)[None, :], w)
