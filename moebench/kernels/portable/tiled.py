"""Grouped GEMM for every format: out[tokens, rows] = x[tokens, K] @ W[rows, K].T, with masks on every edge."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activation import activate
from ..hopper.registers import wait_for_dot
from ..overlap import launch_options, start_next, wait_for_previous
from ..routing import Tiles, pairs_of, runs_at, sort_pairs, sum_pairs, unsorted
from ..weights import Weights
from .activations import quantize_input
from .decode import element_tile, groups_of_runs, load_columns, scaled_tile

SUMMED_TOKENS = 2**15  # per launch, since they are the second axis of its grid
_SCALE_TYPES = {torch.uint8: "e8m0", torch.float8_e4m3fn: "e4m3"}


@dataclass(frozen=True)
class Tiled:
    tokens: int  # per tile
    rows: int
    depth: int  # columns per step; fp8-block needs 128
    warps: int
    stages: int
    sort: bool = True  # off: the whole batch must fit one tile
    native: bool = True  # off: FP8 values are multiplied as fp16
    ptx: bool = False  # NVIDIA's own instructions may be used
    swap: bool = False  # the weights are the dot's left operand, so that a narrow tile still fills the tensor core
    splits: int = 1  # programs that share the down projection's K; helps when tiles are few and K is long
    blackwell: bool = False  # from sm_100 up to, but not including, sm_120
    overlap: bool = False  # a launch starts while the one before it still runs
    halvings: int = 0  # how often a part-filled tile may halve its width, down to 16

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        experts, hidden, inner = down.shape
        tiles = sort_pairs(ids, experts, self.tokens, self.overlap) if self.sort else unsorted(ids, self.tokens)
        # Rounding to 16 bits before the quantizer would flip some of its codes.
        h = x.new_empty(ids.numel(), inner, dtype=torch.float32 if down.quantizer else x.dtype)
        parts = x.new_empty(*ids.shape, self.splits, hidden)
        self._launch(x, up, h, gates if up.weight_on_input else None, ids, tiles, gated=True)
        self._launch(h, down, parts, None if up.weight_on_input else gates, ids, tiles, gated=False)
        for first in range(0, len(x), SUMMED_TOKENS):
            run = slice(first, first + SUMMED_TOKENS)
            sum_pairs(parts[run].flatten(0, 2), ids[run], out[run], self.overlap)

    def _launch(
        self,
        source: Tensor,
        weights: Weights,
        out: Tensor,
        gates: Tensor | None,
        ids: Tensor,
        tiles: Tiles,
        gated: bool,
    ) -> None:
        """`gates` multiply the input of gate and up, or the output of down."""
        _, rows, columns = weights.shape
        source_scales, top_k = None, ids.shape[1]
        after_a_launch = self.sort or not gated  # of this call
        if weights.quantizer:
            # A calibrated scale or an input-side weight gives each of a token's experts an input of its own.
            by_pair = not gated or gates is not None or weights.input_scales is not None
            input_gates, gates = (gates, None) if gated else (None, gates)
            native = self.native and weights.element == "e4m3"  # e4m3 would round a scaled int4 weight
            place = None if not self.overlap else "after" if after_a_launch else "first"
            source, source_scales = quantize_input(
                source, weights.quantizer, native, ids if by_pair else None, input_gates, weights.input_scales, place
            )
        data = weights.data if weights.data.dtype == source.dtype else _readable(weights.data)
        scales, scale_type, scale_columns = None, None, 0
        if weights.scales is not None:
            scales, scale_columns = _readable(weights.scales), weights.scales.shape[2]
            scale_type = _SCALE_TYPES.get(weights.scales.dtype)

        def span(part: Tensor | None) -> int:
            return 0 if part is None else rows // part.shape[1]

        splits = 1 if gated else self.splits
        # Without `maxnreg`, ptxas spills in a narrow tile of packed weights, to raise the occupancy.
        would_spill = self.blackwell and self.tokens == 16 and data.dtype == torch.int32
        _project[(triton.cdiv(rows, self.rows) * len(tiles.experts), splits)](
            source=source,
            source_scales=source_scales,
            data=data,
            scales=scales,
            zeros=weights.zeros,
            groups=weights.groups,
            row_scales=weights.row_scales,
            bias=weights.bias,
            out=out,
            gates=gates,
            tile_experts=tiles.experts,
            tile_pairs=tiles.pairs,
            tile_filled=tiles.filled,
            N=rows,
            K=columns,
            TOP_K=top_k,
            CHOICES=max(16, triton.next_power_of_2(top_k)),  # Triton fails on narrower tensors in RDNA's dot layout
            READERS=ids.numel() // len(source),
            ELEMENT=weights.element,
            SCALE=scale_type,
            GROUP=weights.group,
            SCALE_COLUMNS=scale_columns,
            SCALE_SPAN=span(scales),
            GROUPS_SPAN=span(weights.groups),
            ROW_SCALE_SPAN=span(weights.row_scales),
            SCALE_STEPS=weights.input_scaling == "group",
            UP=gated,
            ACTIVATION=weights.activation,
            OVERLAP=self.overlap,
            HALVINGS=self.halvings,
            TOKENS=self.tokens,
            ROWS=self.rows,
            DEPTH=self.depth,
            # A wider tile would spill, or from sm_90 on would leave no shared memory for a second program.
            PREFETCH_TOKENS=64 if self.overlap else 32,
            PTX=self.ptx,
            SWAP=self.swap,
            SPLITS=splits,
            num_warps=self.warps,
            num_stages=self.stages,
            **launch_options(self.overlap and (after_a_launch or weights.quantizer is not None)),
            **({"maxnreg": 255} if would_spill else {}),
        )


def _readable(tensor: Tensor) -> Tensor:
    """Not every GPU has a type for e4m3, so a kernel that decodes it gets its bytes."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


@triton.jit
def _project(
    source: tl.tensor,
    source_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    tile_experts: tl.tensor,
    tile_pairs: tl.tensor,
    tile_filled: tl.tensor,  # None: the batch is not sorted
    N: tl.constexpr,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    READERS: tl.constexpr,  # pairs that share a row of `source`
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,  # the type of scales that come as bytes
    GROUP: tl.constexpr,
    SCALE_COLUMNS: tl.constexpr,
    SCALE_SPAN: tl.constexpr,  # weight rows that share a row of `scales`; the next two likewise
    GROUPS_SPAN: tl.constexpr,
    ROW_SCALE_SPAN: tl.constexpr,
    SCALE_STEPS: tl.constexpr,  # both operands have a scale for each step, which multiplies that step's product
    UP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    HALVINGS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCH_TOKENS: tl.constexpr,  # a tile of up to this many tokens prefetches its scales
    PTX: tl.constexpr,
    SWAP: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    BANDS: tl.constexpr = (N + ROWS - 1) // ROWS
    tile, band = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS
    if OVERLAP:  # The down kernel starts only after this point, so it may read the routing before its own wait.
        if UP:
            wait_for_previous()
        start_next()
    expert = tl.load(tile_experts + tile)
    if tile_filled is None:  # An expert's first pair does the work of all its pairs.
        first, pair = pairs_of(expert, tile_experts, tl.num_programs(0) // BANDS, TOP_K, CHOICES, TOKENS)
        filled = tl.where((expert >= 0) & (first == tile), TOKENS, 0)
    else:
        filled = tl.load(tile_filled + tile)
    if OVERLAP and not UP:
        wait_for_previous()
    for level in tl.static_range(HALVINGS + 1):
        if runs_at(level, filled, TOKENS, HALVINGS):
            _multiply(
                source, source_scales, data, scales, zeros, groups, row_scales, bias, out, gates, expert, band,
                pair if tile_filled is None else tl.load(tile_pairs + tile * TOKENS + tl.arange(0, TOKENS >> level)),
                N, K, READERS, ELEMENT, SCALE, GROUP, SCALE_COLUMNS, SCALE_SPAN, GROUPS_SPAN, ROW_SCALE_SPAN,
                SCALE_STEPS, UP, ACTIVATION, ROWS, DEPTH, PREFETCH_TOKENS, PTX, SWAP, SPLITS,
            )  # fmt: skip


@triton.jit
def _multiply(
    source: tl.tensor, source_scales: tl.tensor, data: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    groups: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, gates: tl.tensor, expert: tl.tensor,
    band: tl.tensor, pair: tl.tensor, N: tl.constexpr, K: tl.constexpr, READERS: tl.constexpr, ELEMENT: tl.constexpr,
    SCALE: tl.constexpr, GROUP: tl.constexpr, SCALE_COLUMNS: tl.constexpr, SCALE_SPAN: tl.constexpr,
    GROUPS_SPAN: tl.constexpr, ROW_SCALE_SPAN: tl.constexpr, SCALE_STEPS: tl.constexpr, UP: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PREFETCH_TOKENS: tl.constexpr,
    PTX: tl.constexpr, SWAP: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    TOKENS: tl.constexpr = pair.shape[0]
    # Padding repeats a real pair, and rows past N repeat the last one. Neither is stored, so loads need no mask.
    real = tl.where(pair >= 0, pair, tl.max(pair))
    source_row = (real // READERS).to(tl.int64)[:, None]
    row = tl.minimum(band * ROWS + tl.arange(0, ROWS), N - 1)
    PAIRED: tl.constexpr = UP and ACTIVATION.projections == 2
    if PAIRED:  # gate and up rows alternate
        row = row // 2 + row % 2 * (N // 2)
    row = expert.to(tl.int64) * N + row

    total = tl.zeros([TOKENS, ROWS], tl.int32 if source.dtype.element_ty == tl.int8 else tl.float32)
    total = total.T if SWAP else total
    SHARE: tl.constexpr = (K + DEPTH * SPLITS - 1) // (DEPTH * SPLITS) * DEPTH
    split = tl.program_id(1) if SPLITS > 1 else 0
    for start in range(split * SHARE, tl.minimum(split * SHARE + SHARE, K) if SPLITS > 1 else K, DEPTH):
        x = load_columns(source + source_row * K, start, K, DEPTH)
        w = element_tile(data, row[:, None], start, N, K, ELEMENT, DEPTH, PTX)
        if SCALE_STEPS:
            x_scale = tl.load(source_scales + source_row * SCALE_COLUMNS + start // DEPTH)
            w_scale = tl.load(scales + row // SCALE_SPAN * SCALE_COLUMNS + start // DEPTH)
            if SWAP:
                total += tl.dot(w.to(x.dtype), x.T) * x_scale.T * w_scale[:, None]
            else:
                total += tl.dot(x, w.T) * x_scale * w_scale[None, :]
        else:
            if scales is not None:
                if groups is None:
                    group = groups_of_runs(start, K, GROUP, DEPTH, PREFETCH=TOKENS <= PREFETCH_TOKENS)
                else:
                    group = load_columns(groups + row[:, None] // GROUPS_SPAN * K, start, K, DEPTH)
                place = row[:, None] // SCALE_SPAN * SCALE_COLUMNS + group
                HALVES: tl.constexpr = PTX and w.dtype == tl.bfloat16 and x.dtype == tl.bfloat16
                w = scaled_tile(w, scales, zeros, place, ELEMENT, SCALE, tl.bfloat16 if HALVES else tl.float32)
            # Hopper sums FP8 products with fewer bits than fp32 has, so that is allowed only within a step.
            IMPRECISE: tl.constexpr = DEPTH if source.dtype.element_ty == tl.float8e4nv else 0
            left, right = (w.to(x.dtype), x) if SWAP else (x, w.to(x.dtype))
            total = tl.dot(left, right.T, total, max_num_imprecise_acc=IMPRECISE, out_dtype=total.dtype)
            if SWAP and PTX and data.dtype.element_ty != x.dtype:
                total = wait_for_dot(total)

    result = (total.T if SWAP else total).to(tl.float32)
    if source_scales is not None and not SCALE_STEPS:
        result *= tl.load(source_scales + source_row)
    if row_scales is not None:
        result *= tl.load(row_scales + row // ROW_SCALE_SPAN)[None, :]
    if UP and gates is not None:  # No quantizer came between, so the input's factor can wait until here.
        result *= tl.load(gates + real).to(source.dtype.element_ty).to(tl.float32)[:, None]
    if bias is not None:
        result += tl.where(split == 0, tl.load(bias + row).to(tl.float32), 0.0)[None, :]
    if PAIRED:
        gate, up = result.reshape(TOKENS, ROWS // 2, 2).split()
        _store(out, activate(gate, up, ACTIVATION, HOPPER=False), pair, band, N // 2)
    elif UP:
        _store(out, activate(None, result, ACTIVATION, HOPPER=False), pair, band, N)
    else:
        if gates is not None:
            result *= tl.load(gates + real)[:, None]
        _store(out, result, pair * SPLITS + split, band, N)  # padding stays negative


@triton.jit
def _store(out: tl.tensor, values: tl.tensor, pair: tl.tensor, band: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = band * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(out + pair.to(tl.int64)[:, None] * WIDTH + column, values, (pair[:, None] >= 0) & (column < WIDTH))
