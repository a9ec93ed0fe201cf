"""Large batches: tokens as the left operand, weights fed by TMA, and the activation in the epilogue.

fp8-block's and fp8-tensor's results are quantized there too. Packed weights are first expanded to a bf16 scratch copy,
inside the call.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..activation import activate
from ..overlap import (
    finishes_last,
    launch_options,
    lower_flag_and_start_next,
    raise_flag,
    show_to_tma,
    start_next,
    wait_for_flags,
    wait_for_previous,
)
from ..quantize import (
    Rows,
    empty_quantized,
    fit_codes,
    most_writers,
    quantize,
    quantize_tile,
    quantizes_tiles,
    to_codes,
)
from ..routing import runs_at, sort_pairs, sum_pairs
from ..weights import Weights
from .decode import load_tile
from .layout import load_factors
from .panels import (
    SHORT,
    given_row,
    line_of,
    load_step,
    offset_of,
    panel_columns,
    row_programs,
    tile_offsets,
    tile_start,
)
from .registers import in_registers, pin, stagger_warp_groups, store_as_held


@dataclass(frozen=True)
class Block:
    rows: int = 256  # fp8-block needs 256 for gate and up, and 128 or 256 otherwise
    warps: int = 8
    stages: int = 4
    repeats: int = 1  # row blocks per program, in one pipelined loop; helps when K is short
    band: int = 8  # token tiles that share a pass over the weights
    registers: int | None = None  # cap per thread
    splits: int = 1  # down only: programs that share K; helps when tiles are few and K is long
    whole: bool = False  # down only, for a short K: a step takes all of it, and the tokens stay in registers

    def depth(self, columns: int, element_bytes: int) -> int:
        return int(triton.next_power_of_2(columns)) if self.whole else 128 // element_bytes

    def check(self, weights: Weights, gated: bool) -> None:
        _, rows, columns = weights.shape
        if not row_programs(weights, self.rows, self.repeats) or (self.splits > 1 and columns % (128 * self.splits)):
            raise ValueError(f"{self} does not fit {rows} rows by {columns} columns")
        if weights.kind == "int4-fp8":
            raise ValueError(f"{self}: e4m3 cannot hold expanded int4 weights, so they need the grouped design")
        if weights.kind == "fp8-block" and self.rows < 128 * (weights.activation.projections if gated else 1):
            raise ValueError(f"{self}: fp8-block needs 256 rows on the way up, and 128 or 256 without a gate")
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
    extra: int = 0  # more tokens that an expert's last tile takes in a second dot; not in fp8-block or fp8-tensor
    flags: bool = False  # a down tile starts when its own input is whole, unless a quantizer runs in between

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        experts, hidden, inner = down.shape
        self.up.check(up, gated=True)
        self.down.check(down, gated=False)
        w_up, w_down = _expanded(up), _expanded(down)
        extra = 0 if _sums_by_step(up, gated=True) else self.extra
        by_last = self.flags and quantizes_tiles(down)  # a tile's last writer does
        direct = down.input_scaling != "token"  # whether gate-up itself writes the down projection's operand
        flagged = by_last or (self.flags and direct)
        tiles = sort_pairs(ids, experts, self.tokens, overlap=True, extra=extra, counted=by_last)
        count, slots = len(tiles.experts), tiles.pairs.numel()
        parts = x.new_empty(ids.numel() * self.down.splits, hidden)
        writers = 1 if by_last else row_programs(up, self.up.rows, self.up.repeats)  # of a down tile's input
        flags = ids.new_empty(count + self.up.band + self.down.band, writers) if flagged else None
        describe, size = TensorDescriptor.from_tensor, w_up.element_size()

        def project(source: Rows, target: Rows, gated: bool, quantized: Rows | None = None) -> None:
            weights, panels, block = (up, w_up, self.up) if gated else (down, w_down, self.down)
            _, rows, columns = weights.shape
            depth, programs = block.depth(columns, size), row_programs(weights, block.rows, block.repeats)
            by_step = _sums_by_step(weights, gated)
            tile = [min(128, block.rows) if by_step else block.rows, depth]
            _gemm[(block.band, programs * block.splits, triton.cdiv(count, block.band))](
                source=source.values,
                full=None if gated else describe(source.values, [self.tokens, depth]),
                half=None if gated else describe(source.values, [self.tokens // 2, depth]),
                source_scales=source.scales,
                weights=describe(panels.view(-1, panel_columns(columns, size)), tile),
                scales=weights.scales if weights.kind == "fp8-block" else weights.row_scales,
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
                tiles=count,
                N=rows,
                K=columns,
                READERS=ids.numel() // len(source.values) if gated else None,
                KIND="dense" if weights.packing else weights.kind,
                ACTIVATION=weights.activation,
                UP=gated,
                BY_STEP=by_step,
                NARROW=self.narrow,
                TOKENS=self.tokens,
                EXTRA=extra,
                ROWS=block.rows,
                REPEATS=block.repeats,
                STAGES=block.stages,
                SPLITS=block.splits,
                WHOLE=block.whole,
                # Four warps cannot hold both the sums and a step's product of 128 by 128 in registers.
                TOKEN_HALVES=by_step and not gated and (self.tokens, block.rows, block.warps) == (128, 128, 4),
                num_warps=block.warps,
                num_stages=block.stages,
                maxnreg=block.registers,
                **launch_options(True),
            )

        source = quantize(x, up, "beside", ids=ids) if up.quantizer else Rows(x)
        # Kept to the end, since gate-up outlasts its launch. Rounding to 16 bits would flip many of int8's codes.
        if down.quantizer and direct:
            h = written = empty_quantized(down, slots)
        else:
            h = written = Rows(x.new_empty(slots, inner, dtype=torch.float32 if down.kind == "int8" else x.dtype))
        quantized = empty_quantized(down, slots) if by_last else None
        project(source, written, gated=True, quantized=quantized)
        if not direct:
            h = quantized or quantize(written.values, down, "after", tiles)
        project(h, Rows(parts), gated=False)
        sum_pairs(parts, ids, out, overlap=True, swapped=down.kind != "fp8-block")


def _sums_by_step(weights: Weights, gated: bool) -> bool:
    """Whether each step's dot starts from zero, and covers at most 128 rows.

    The tensor core sums FP8 products with fewer bits than fp32 has. Before fp8-tensor's second quantizer, a whole K
    summed so would flip enough codes to triple the layer's error.
    """
    return weights.kind == "fp8-block" or (weights.kind == "fp8-tensor" and gated)


@triton.jit
def _load_weights(weights: tl.tensor, row: tl.tensor, column: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """`row` counts through all experts."""
    WIDTH: tl.constexpr = panel_columns(K, weights.dtype.primitive_bitwidth // 8)
    row, column = tl.cast(row, tl.uint32), tl.cast(column, tl.uint32)
    return weights.load([line_of(row, column, N, K, WIDTH).to(tl.int32), (column % WIDTH).to(tl.int32)])


@triton.jit
def _multiply_dense(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, row_scales: tl.tensor,
    factors: tl.tensor, bias: tl.tensor, calibrated: tl.tensor, out: tl.tensor, out_scales: tl.tensor,
    gates: tl.tensor, tile_pairs: tl.tensor, expert: tl.tensor, first_slot: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, READERS: tl.constexpr, ACTIVATION: tl.constexpr, UP: tl.constexpr, TOKENS: tl.constexpr,
    EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, SPLITS: tl.constexpr, WHOLE: tl.constexpr,
    BY_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """No scale here varies along K, so each waits for the epilogue."""
    DEPTH: tl.constexpr = weights.block_shape[1]
    PAIRED: tl.constexpr = UP and ACTIVATION.projections == 2
    SUM: tl.constexpr = tl.int32 if source.dtype.element_ty == tl.int8 else tl.float32
    column, first_column = tl.arange(0, DEPTH)[None, :], tl.program_id(1) % SPLITS * (K // SPLITS)
    run = _run(first_slot, tile_pairs, source_scales, gates, READERS, UP, TOKENS)
    _, pair, source_row, _, _ = run
    if EXTRA:
        more = _run(first_slot + TOKENS, tile_pairs, source_scales, gates, READERS, UP, EXTRA)
        _, more_pair, more_row, _, _ = more
    gate_scale, up_scale = 1.0, 1.0
    if factors is not None:
        gate_scale, up_scale = load_factors(factors, expert)
    if WHOLE:
        held = in_registers(source_tiles.load([first_slot, 0]))
    for repeat in tl.range(REPEATS, flatten=REPEATS > 1 and not WHOLE):
        first_row = tile_start(tl.program_id(1) // SPLITS * REPEATS + repeat, ROWS, N)
        if not BY_STEP:
            row_scale = 1.0 if row_scales is None else _load_by_row(row_scales, expert, first_row, N, PAIRED, ROWS)
        total = tl.zeros([TOKENS, min(ROWS, 128) if BY_STEP else ROWS], SUM)
        right = total
        if EXTRA:  # The left operand needs 64 rows, so these few tokens are the right one.
            turned = tl.zeros([ROWS, EXTRA], SUM)
        for step in range(0, K // SPLITS, DEPTH):
            start = first_column + step
            if UP:  # Hopper's TMA cannot gather rows, so tokens come through pointers.
                x = load_step(source + source_row * K + column + start, pair >= 0, column + start, K, DEPTH)
            else:
                x = held if WHOLE else source_tiles.load([first_slot, start])
            w = _load_weights(weights, expert * N + first_row, start, N, K)
            if BY_STEP:
                stagger_warp_groups()
                total += tl.dot(x, w.T)
                if ROWS == 256:  # The two halves take turns in registers.
                    total = pin(total)
                    right += tl.dot(x, _load_weights(weights, expert * N + first_row + 128, start, N, K).T)
            else:
                total = tl.dot(x, w.T, total, out_dtype=SUM)
            if EXTRA:
                x = load_step(source + more_row * K + column + start, more_pair >= 0, column + start, K, DEPTH)
                turned = tl.dot(w, x.T, turned, out_dtype=SUM)
        if BY_STEP:  # Until now, no registers were free for the scales.
            row_scale = _load_by_row(row_scales, expert, first_row, N, PAIRED, ROWS)
            if ROWS == 256:
                total = tl.join(total, right).permute(0, 2, 1).reshape(TOKENS, ROWS)
        _finish_dense(
            total * row_scale, bias, calibrated, out, out_scales, run, gate_scale, up_scale, expert, first_row, N,
            ACTIVATION, UP, SPLITS,
        )  # fmt: skip
        if EXTRA:
            _finish_dense(
                turned.T * row_scale, bias, calibrated, out, out_scales, more, gate_scale, up_scale, expert,
                first_row, N, ACTIVATION, UP, SPLITS,
            )  # fmt: skip


@triton.jit
def _load_by_row(
    values: tl.tensor, expert: tl.tensor, first_row: tl.tensor, N: tl.constexpr, PAIRED: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """fp32 [1, ROWS] of scales or biases. If PAIRED, the rows are gate's and up's in turn."""
    row = first_row + tl.arange(0, ROWS)
    return tl.load(values + expert * N + (given_row(row, N) if PAIRED else row)).to(tl.float32)[None, :]


@triton.jit
def _add_bias(
    total: tl.tensor, bias: tl.tensor, gate: tl.tensor, expert: tl.tensor, first_row: tl.tensor, N: tl.constexpr,
    ACTIVATION: tl.constexpr, UP: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """On the way down, the routing weights `gate` multiply it, and only the first of the splits adds it."""
    if bias is not None:
        weight = 1.0 if UP else tl.where(tl.program_id(1) % SPLITS == 0, gate, 0.0)
        total += _load_by_row(bias, expert, first_row, N, UP and ACTIVATION.projections == 2, total.shape[1]) * weight
    return total


@triton.jit
def _run(
    first_slot: tl.tensor, tile_pairs: tl.tensor, source_scales: tl.tensor, gates: tl.tensor, READERS: tl.constexpr,
    UP: tl.constexpr, TOKENS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Columns [TOKENS, 1]: slots, their pairs, their rows of the source, and factors before and after activation."""
    slot = first_slot + tl.arange(0, TOKENS)[:, None]
    pair = tl.load(tile_pairs + slot)
    source_row = pair // READERS if UP else slot
    before, after = 1.0, tl.load(gates + pair, pair >= 0, 0.0)
    if source_scales is not None:  # The routing weight comes after the second quantizer, as in the reference.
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
    total: tl.tensor, bias: tl.tensor, calibrated: tl.tensor, out: tl.tensor, out_scales: tl.tensor, run: tl.tuple,
    gate_scale: tl.tensor, up_scale: tl.tensor, expert: tl.tensor, first_row: tl.tensor, N: tl.constexpr,
    ACTIVATION: tl.constexpr, UP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    slot, pair, _, before, after = run
    total = _add_bias(total * before, bias, after, expert, first_row, N, ACTIVATION, UP, SPLITS)
    if UP:
        P: tl.constexpr = ACTIVATION.projections
        column = first_row // P + tl.arange(0, total.shape[1] // P)[None, :]
        if P == 2:
            gate, up = _gate_and_up(total)
            h = activate(gate * gate_scale, up, ACTIVATION, HOPPER=True) * (after * up_scale)
        else:
            h = activate(None, total, ACTIVATION, HOPPER=True) * after
        if calibrated is not None:
            scale = tl.load(calibrated + expert)
            h = to_codes(h, scale, out.dtype.element_ty)
            tl.store(out_scales + slot, scale)
        tl.store(out + slot * (N // P) + column, h)
    else:
        store_as_held(out + (_part_of(pair, SPLITS) * N + first_row), total, pair)


@triton.jit
def _multiply_fp8(
    source: tl.tensor, source_tiles: tl.tensor, source_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, tile_pairs: tl.tensor,
    expert: tl.tensor, first_slot: tl.tensor, N: tl.constexpr, K: tl.constexpr, READERS: tl.constexpr,
    ACTIVATION: tl.constexpr, UP: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr,
    STAGES: tl.constexpr, SPLITS: tl.constexpr, TOKEN_HALVES: tl.constexpr,
) -> None:  # fmt: skip
    """Each dot covers 128 rows by one block's columns, and two take turns in registers.

    With a gate, both have rows of the same two blocks of scales, gate's and up's. Otherwise each has its own.
    With TOKEN_HALVES, both dots use the same rows, and the second takes the next TOKENS slots.
    """
    BLOCKS: tl.constexpr = K // 128
    STEPS: tl.constexpr = BLOCKS // SPLITS
    PAIRED: tl.constexpr = UP and ACTIVATION.projections == 2
    APART: tl.constexpr = N // 256 if PAIRED else 1  # from the first of the two blocks to the second
    slot, column = first_slot + tl.arange(0, TOKENS)[:, None], tl.arange(0, 128)[None, :]
    pair = tl.load(tile_pairs + slot)
    right_pair = tl.load(tile_pairs + slot + TOKENS) if TOKEN_HALVES else pair if ROWS == 256 else None
    if UP:
        x_tile = source + pair // READERS * K + column
        source_scales += (tl.maximum(pair, 0) // READERS * BLOCKS).reshape(TOKENS)
    else:
        source_scales += (first_slot + tl.arange(0, TOKENS)) * BLOCKS
    first_tile, first_step = tl.program_id(1) // SPLITS * REPEATS, tl.program_id(1) % SPLITS * STEPS
    left, right = tl.zeros([TOKENS, 128], tl.float32), tl.zeros([TOKENS, 128], tl.float32)
    for turn in tl.range(REPEATS * STEPS, num_stages=STAGES):
        across = first_tile + turn // STEPS if REPEATS > 1 else first_tile
        step = first_step + (turn % STEPS if REPEATS > 1 else turn)
        block, row = expert * (N // 128) + across * (1 if PAIRED else ROWS // 128), expert * N + across * ROWS
        x = tl.load(x_tile + step * 128, pair >= 0, 0.0) if UP else source_tiles.load([first_slot, step * 128])
        x_scale = tl.load(source_scales + step)
        w_scale = tl.load(scales + block * BLOCKS + step)
        scale = (x_scale * w_scale)[:, None]
        other = scales + (block + APART) * BLOCKS + step
        if PAIRED:
            scale = tl.where(column & 8 == 0, scale, (x_scale * tl.load(other))[:, None])
        w = _load_weights(weights, row, step * 128, N, K).T
        stagger_warp_groups()
        left += tl.dot(x, w) * scale
        if ROWS == 256:
            left = pin(left)
            scale = scale if PAIRED else (x_scale * tl.load(other))[:, None]
            right += tl.dot(x, _load_weights(weights, row + 128, step * 128, N, K).T) * scale
        elif TOKEN_HALVES:
            left = pin(left)
            scale = (tl.load(source_scales + TOKENS * BLOCKS + step) * w_scale)[:, None]
            right += tl.dot(source_tiles.load([first_slot + TOKENS, step * 128]), w) * scale
        if REPEATS > 1 and turn % STEPS == STEPS - 1:
            _finish_fp8(
                left, right, bias, out, out_scales, gates, expert, slot, pair, right_pair, across, N, ACTIVATION, UP,
                ROWS, SPLITS,
            )  # fmt: skip
            left, right = tl.zeros_like(left), tl.zeros_like(right)
    if REPEATS == 1:
        _finish_fp8(
            left, right, bias, out, out_scales, gates, expert, slot, pair, right_pair, first_tile, N, ACTIVATION, UP,
            ROWS, SPLITS,
        )  # fmt: skip


@triton.jit
def _finish_fp8(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor,
    expert: tl.tensor, slot: tl.tensor, pair: tl.tensor, right_pair: tl.tensor, across: tl.tensor, N: tl.constexpr,
    ACTIVATION: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """`right` holds the tile's last 128 rows for `right_pair`, which is None if a step has only one dot."""
    right_row = across * ROWS + ROWS - 128
    column = tl.arange(0, 128)[None, :]
    if bias is not None:
        weight = tl.load(gates + pair, pair >= 0, 0.0)
        left = _add_bias(left, bias, weight, expert, across * ROWS, N, ACTIVATION, UP, SPLITS)
        if right_pair is not None:
            weight = tl.load(gates + right_pair, right_pair >= 0, 0.0)
            right = _add_bias(right, bias, weight, expert, right_row, N, ACTIVATION, UP, SPLITS)
    if UP and ACTIVATION.projections == 2:
        gate, up = _gate_and_up(tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 256))
        _store_group(activate(gate, up, ACTIVATION, HOPPER=True), out, out_scales, gates, slot, pair, across, N // 2)
    elif UP:
        for half in tl.static_range(ROWS // 128):
            h = activate(None, right if half else left, ACTIVATION, HOPPER=True)
            _store_group(h, out, out_scales, gates, slot, pair, across * (ROWS // 128) + half, N)
    else:  # `store_as_held` would spill here.
        tl.store(out + (_part_of(pair, SPLITS) * N + across * ROWS + column), left, pair >= 0)
        if right_pair is not None:
            places = out + (_part_of(right_pair, SPLITS) * N + across * ROWS + column)
            tl.store(places + (ROWS - 128), right, right_pair >= 0)


@triton.jit
def _store_group(
    h: tl.tensor, out: tl.tensor, out_scales: tl.tensor, gates: tl.tensor, slot: tl.tensor, pair: tl.tensor,
    group: tl.tensor, INNER: tl.constexpr,
) -> None:  # fmt: skip
    """128 columns of the down projection's input, as codes. The routing weight joins their scale."""
    codes, scale = fit_codes(h, 1, tl.float8e4nv)
    tl.store(out + slot * INNER + group * 128 + tl.arange(0, 128)[None, :], codes)
    tl.store(out_scales + slot * (INNER // 128) + group, scale * tl.load(gates + pair, pair >= 0, 0.0))


@triton.jit(do_not_specialize=["writers", "tiles"])
def _gemm(
    source: tl.tensor, full: tl.tensor, half: tl.tensor, source_scales: tl.tensor, weights: tl.tensor,
    scales: tl.tensor, factors: tl.tensor, bias: tl.tensor, calibrated: tl.tensor, out: tl.tensor,
    out_scales: tl.tensor, codes: tl.tensor, code_scales: tl.tensor, gates: tl.tensor, tile_experts: tl.tensor,
    tile_pairs: tl.tensor, tile_filled: tl.tensor, tile_finished: tl.tensor, flags: tl.tensor, writers: tl.tensor,
    tiles: tl.tensor, N: tl.constexpr, K: tl.constexpr, READERS: tl.constexpr, KIND: tl.constexpr,
    BY_STEP: tl.constexpr, ACTIVATION: tl.constexpr, UP: tl.constexpr, NARROW: tl.constexpr, TOKENS: tl.constexpr,
    EXTRA: tl.constexpr, ROWS: tl.constexpr, REPEATS: tl.constexpr, STAGES: tl.constexpr, SPLITS: tl.constexpr,
    WHOLE: tl.constexpr, TOKEN_HALVES: tl.constexpr,
) -> None:  # fmt: skip
    """`full` and `half` describe the down projection's source, in tiles of each height.

    READERS pairs share a row of gate-up's `source`. `calibrated` has each expert's fixed scale for `out`.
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
        wait_for_flags(flags + tile * writers, writers, most_writers(KIND, K), filled > 0)
        show_to_tma()
    if not UP and flags is None and filled > 0:
        wait_for_previous()
    for level in tl.static_range(-1 if EXTRA else 0, 2 if NARROW else 1):
        if runs_at(level, filled, TOKENS, 1 if NARROW else 0):
            if KIND == "fp8-block":
                _multiply_fp8(
                    source, half if level > 0 or TOKEN_HALVES else full, source_scales, weights, scales, bias, out,
                    out_scales, gates, tile_pairs, expert, tile * TOKENS, N, K, READERS, ACTIVATION, UP,
                    TOKENS // 2 if level > 0 or TOKEN_HALVES else TOKENS, ROWS, REPEATS, STAGES, SPLITS,
                    TOKEN_HALVES and level == 0,
                )  # fmt: skip
            else:
                _multiply_dense(
                    source, half if level > 0 else full, source_scales, weights, scales, factors, bias, calibrated,
                    out, out_scales, gates, tile_pairs, expert, tile * TOKENS, N, K, READERS, ACTIVATION, UP,
                    TOKENS // 2 if level > 0 else TOKENS, EXTRA if level < 0 else 0, ROWS, REPEATS, SPLITS, WHOLE,
                    BY_STEP,
                )  # fmt: skip
    if codes is not None:
        if finishes_last(tile_finished + tile, tl.num_programs(1), filled > 0):
            INNER: tl.constexpr = N // ACTIVATION.projections
            quantize_tile(out, codes, code_scales, None, tile * TOKENS, filled, INNER, HELD=64, STAGES=3)
            raise_flag(flags + tile)
    elif UP and flags is not None:
        raise_flag(flags + tile * writers + tl.program_id(1))
    if not UP and (tile == tiles - 1) & (tl.program_id(1) == 0):  # even if no tile has work
        wait_for_previous()


def _expanded(weights: Weights) -> Tensor:
    """Panels."""
    if not weights.packing:
        return weights.data
    out = weights.data.new_empty(weights.shape, dtype=torch.bfloat16)
    experts, rows, columns = weights.shape
    _expand[(experts * rows // 64 * triton.cdiv(columns, 128),)](
        weights=weights.data,
        scales=weights.scales,
        out=out,
        N=rows,
        K=columns,
        PACKING=weights.packing,
        **launch_options(),
    )
    return out


@triton.jit
def _expand(
    weights: tl.tensor, scales: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, PACKING: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (K + 127) // 128
    block = tl.program_id(0)
    w, _ = load_tile(weights, scales, block, 64, K, PACKING, (), None)
    start = block % BLOCKS * 128
    corner = offset_of(block.to(tl.int64) // BLOCKS * 64, start, N, K, 2)
    inside = None if K % 128 == 0 else start + tl.arange(0, 128)[None, :] < K
    tl.store(out + corner // 64 * 64 + tile_offsets(64, 128, N, K, 2), w, inside)
