"""Triton kernels for what lies around a library's two GEMMs: sorting, quantization, the activation and the sum.

A pair is one (token, expert) choice, numbered token * top_k + choice. A row is a pair's place in a GEMM's operand.
With `overlap`, each launch starts while the one before it ends, as the libraries' own can.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moebench.formats.facts import Rule
from moebench.kernels import Activation
from moebench.kernels.activation import activate
from moebench.kernels.overlap import launch_options, start_next, wait_for_previous
from moebench.kernels.quantize import Rows, fit_codes

_CODES = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}
_MOST_COUNTED_TOKENS = 512  # beyond, a launch of its own counts each expert's pairs, and not every program


class Order(NamedTuple):
    """Pairs sorted by expert. The tables after `rows` exist only if they were asked for."""

    size: int  # in rows, enough for any routing
    rows: Tensor  # [pairs]; -1 for a pair without an expert
    row_pairs: Tensor | None = None  # [size]; the number of pairs pads an expert's last tile
    row_experts: Tensor | None = None  # [size]; -1 pads
    tile_experts: Tensor | None = None  # [size / tile]
    total: Tensor | None = None  # [1]; rows in use, with their padding
    starts: Tensor | None = None  # [E + 1]; the last is the total
    ends: Tensor | None = None  # [E]; without padding
    sizes: Tensor | None = None  # [E]


@dataclass(frozen=True)
class RowKernels:
    experts: int
    activation: Activation
    rule: Rule | None  # by token or by group; None leaves the rows in 16 bits
    overlap: bool

    def sort(self, ids: Tensor, *tables: str, tile: int = 1, capacity: int = 0) -> Order:
        """An expert's rows start at a multiple of `tile`, or else at its number times `capacity`."""
        (tokens, top_k), pairs, experts = ids.shape, ids.numel(), self.experts
        active = min(pairs, experts)
        count = experts * capacity or (active + (pairs - active) // tile) * tile
        lengths = (count, count, count // tile, 1, experts + 1, experts, experts)
        wanted = {name: ids.new_empty(n) for name, n in zip(Order._fields[2:], lengths, strict=True) if name in tables}
        order, counts = Order(count, ids.new_empty(pairs), **wanted), None
        if tokens > _MOST_COUNTED_TOKENS:
            counts = ids.new_empty(experts)
            _sort_counts[(experts,)](ids, counts, pairs, BLOCK=16384, num_warps=16, **self._options)
        choices = triton.next_power_of_2(top_k)
        block = min(max(triton.next_power_of_2(tokens), 16), max(16384 // choices, 1))
        _sort_pairs[(experts,)](
            ids,
            counts,
            *order[1:],
            tokens,
            count,
            capacity,
            EXPERTS=experts,
            TOP_K=top_k,
            TILE=tile,
            BLOCK=block,
            num_warps=min(max(block // 64, 4), 16),
            **self._options,
        )
        return order

    def inputs(self, x: Tensor, rows: Tensor | None = None, count: int = 0, major: int = 0) -> Rows:
        """The first GEMM's operand: each token copied to its pairs' `rows` among `count`, or else left in its place.

        Scales are [count, groups], or with `major` [count / major, groups, major].
        """
        if rows is None and self.rule is None:
            return Rows(x)
        kernel = _quantize_rows if self.rule else _sort_rows
        return self._by_row(kernel, x, rows, len(x), count or len(x), x.shape[1], major)

    def inner(self, gate_up: Tensor, rows: Tensor | None = None, major: int = 0) -> Rows:
        """The second GEMM's operand, in those `rows` or in all. Scales are as in `inputs`."""
        count, width = len(gate_up), gate_up.shape[1] // self.activation.projections
        items = count if rows is None else len(rows)
        return self._by_row(
            _activation_rows, gate_up, rows, items, count, width, major, ACTIVATION=self.activation,
            GATED=self.activation.projections == 2,
        )  # fmt: skip

    def total(self, parts: Tensor, gates: Tensor, ids: Tensor, rows: Tensor | None = None) -> Tensor:
        """[M, H]: each token's `rows` of `parts`, or else its pairs', weighted and added in a fixed order."""
        (tokens, top_k), hidden = ids.shape, parts.shape[1]
        out, block = parts.new_empty(tokens, hidden), min(triton.next_power_of_2(hidden), 1024)
        _sum_rows[(tokens * triton.cdiv(hidden, block),)](
            parts, gates, ids, rows, out, HIDDEN=hidden, TOP_K=top_k, BLOCK=block, **self._options
        )
        return out

    @property
    def _options(self) -> dict[str, bool]:
        return {"OVERLAP": self.overlap, **launch_options(self.overlap)}

    def _by_row(
        self, kernel: triton.JITFunction, source: Tensor, rows: Tensor | None, items: int, count: int, width: int,
        major: int, **constants: object,
    ) -> Rows:  # fmt: skip
        group = (self.rule.group or triton.next_power_of_2(width)) if self.rule else 128
        groups = triton.cdiv(width, group)
        together = next(number for number in (8, 4, 2, 1) if groups % number == 0)
        many = max(1, 2048 // (group * together)) if items >= 2048 else 1
        out = Rows(source.new_empty(count, width, dtype=_CODES[self.rule.element] if self.rule else source.dtype))
        if self.rule:
            shape = (count // major, groups, major) if major else (count, groups)
            out = Rows(out.values, source.new_empty(shape, dtype=torch.float32))
        kernel[(triton.cdiv(items, many), groups // together)](
            source,
            rows,
            *out,
            items,
            major,
            SHAPE=_Shape(width, group, many, together, 1 if rows is None else len(rows) // items, bool(major)),
            num_warps=min(max(many * together * group // 512, 1), 8),
            **constants,
            **self._options,
        )
        return out


@dataclass(frozen=True)
class _Shape:
    """Of a kernel that works row by row. It takes this as a constant."""

    width: int
    group: int  # columns that share a scale; a power of two
    items: int  # tokens or pairs of one program
    groups: int  # of each of them
    copies: int  # rows that an item is written to
    major: bool


@triton.jit
def _begin(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        wait_for_previous()
        start_next()


@triton.jit
def _sort_counts(
    ids: tl.tensor, counts: tl.tensor, pairs: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    _begin(OVERLAP)
    found = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        found += (tl.load(ids + pair, pair < pairs, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit(do_not_specialize=["tokens", "count", "capacity"])
def _sort_pairs(
    ids: tl.tensor, counts: tl.tensor, rows: tl.tensor, row_pairs: tl.tensor, row_experts: tl.tensor,
    tile_experts: tl.tensor, total: tl.tensor, starts: tl.tensor, ends: tl.tensor, sizes: tl.tensor, tokens: tl.tensor,
    count: tl.tensor, capacity: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, TILE: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One program per expert."""
    _begin(OVERLAP)
    BINS: tl.constexpr = triton.next_power_of_2(EXPERTS)
    CHOICES: tl.constexpr = triton.next_power_of_2(TOP_K)
    expert, bins, pairs = tl.program_id(0), tl.arange(0, BINS), tokens * TOP_K
    if counts is None:  # One block holds all pairs. What has no expert goes to the last bin, which is before no other.
        flat = tl.arange(0, BLOCK * CHOICES)
        loads = tl.histogram(tl.load(ids + flat, flat < pairs, -1) & (BINS - 1), BINS)
    else:
        loads = tl.load(counts + bins, bins < EXPERTS, 0)
    first = tl.sum(tl.where(bins < expert, (loads + TILE - 1) // TILE * TILE, 0))
    first = tl.where(capacity > 0, expert * capacity, first)
    end, last = first, expert == EXPERTS - 1
    for start in range(0, tokens, BLOCK):
        choice = tl.arange(0, CHOICES)[None, :]
        every = (start + tl.arange(0, BLOCK))[:, None] * TOP_K + choice
        chosen = tl.load(ids + every, (every < pairs) & (choice < TOP_K), EXPERTS)
        pair = tl.max(tl.where(chosen == expert, every, -1), 1)
        mine = pair >= 0
        row = end + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(rows + pair, row, mine)
        if row_pairs is not None:
            tl.store(row_pairs + row, pair, mine)
        if start // BLOCK % EXPERTS == expert:
            tl.store(rows + every, -1, chosen < 0)
        end += tl.sum(mine.to(tl.int32))
    stop = (end + TILE - 1) // TILE * TILE
    if row_pairs is not None:
        padding = end + tl.arange(0, triton.next_power_of_2(TILE))
        tl.store(row_pairs + padding, pairs, padding < stop)
    if row_experts is not None:
        through = tl.where(last, count, stop)
        for start in range(first, through, 2048):
            place = start + tl.arange(0, 2048)
            tl.store(row_experts + place, tl.where(place < end, expert, -1), place < through)
    if tile_experts is not None:
        for start in range(first // TILE, stop // TILE, 128):
            tile = start + tl.arange(0, 128)
            tl.store(tile_experts + tile, expert, tile < stop // TILE)
    if total is not None:
        tl.store(total, stop, last)
    if starts is not None:
        tl.store(starts + expert, first)
        tl.store(starts + EXPERTS, stop, last)
    if ends is not None:
        tl.store(ends + expert, end)
    if sizes is not None:
        tl.store(sizes + expert, end - first)


@triton.jit
def _lanes(SHAPE: tl.constexpr) -> tl.tuple:
    """The item and the group of each lane [lanes, 1], and its columns [lanes, group]."""
    lane = tl.arange(0, SHAPE.items * SHAPE.groups)[:, None]
    group = tl.program_id(1) * SHAPE.groups + lane % SHAPE.groups
    item = tl.program_id(0) * SHAPE.items + lane // SHAPE.groups
    return item, group, group * SHAPE.group + tl.arange(0, SHAPE.group)[None, :]


@triton.jit
def _store_rows(
    values: tl.tensor, rows: tl.tensor, out: tl.tensor, scales: tl.tensor, items: tl.tensor, major: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    GROUPS: tl.constexpr = (SHAPE.width + SHAPE.group - 1) // SHAPE.group
    COPIES: tl.constexpr = SHAPE.copies
    item, group, column = _lanes(SHAPE)
    if scales is not None:
        values, scale = fit_codes(values, 1, out.dtype.element_ty)
    for copy in tl.static_range(COPIES):
        row = _row_of(rows, item * COPIES + copy, item < items)
        tl.store(out + row.to(tl.int64) * SHAPE.width + column, values, (row >= 0) & (column < SHAPE.width))
        if scales is not None:
            place = (row // major * GROUPS + group) * major + row % major if SHAPE.major else row * GROUPS + group
            tl.store(scales + place, scale, row >= 0)


@triton.jit
def _row_of(rows: tl.tensor, pair: tl.tensor, used: tl.tensor) -> tl.tensor:
    return tl.where(used, pair, -1) if rows is None else tl.load(rows + pair, used, -1)


def _input_rows(
    x: tl.tensor, rows: tl.tensor, out: tl.tensor, scales: tl.tensor, items: tl.tensor, major: tl.tensor,
    SHAPE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    _begin(OVERLAP)
    token, _, column = _lanes(SHAPE)
    values = tl.load(x + token.to(tl.int64) * SHAPE.width + column, (token < items) & (column < SHAPE.width), 0.0)
    _store_rows(values.to(tl.float32), rows, out, scales, items, major, SHAPE)


# A launch's name tells its stage.
_sort_rows = triton.jit(_input_rows, do_not_specialize=["items", "major"], repr=lambda _: "_sort_rows")
_quantize_rows = triton.jit(_input_rows, do_not_specialize=["items", "major"], repr=lambda _: "_quantize_rows")


@triton.jit(do_not_specialize=["items", "major"])
def _activation_rows(
    gate_up: tl.tensor, rows: tl.tensor, out: tl.tensor, scales: tl.tensor, items: tl.tensor, major: tl.tensor,
    SHAPE: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    _begin(OVERLAP)
    pair, _, column = _lanes(SHAPE)
    row = _row_of(rows, pair, pair < items)
    inside = (row >= 0) & (column < SHAPE.width)
    place = gate_up + row.to(tl.int64) * ((2 if GATED else 1) * SHAPE.width) + column
    gate = tl.load(place, inside, 0.0).to(tl.float32) if GATED else None
    up = tl.load(place + (SHAPE.width if GATED else 0), inside, 0.0).to(tl.float32)
    _store_rows(activate(gate, up, ACTIVATION, OVERLAP), rows, out, scales, items, major, SHAPE)


@triton.jit
def _sum_rows(
    parts: tl.tensor, gates: tl.tensor, ids: tl.tensor, rows: tl.tensor, out: tl.tensor, HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    _begin(OVERLAP)
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    token, column = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        row = pair if rows is None else tl.maximum(tl.load(rows + pair), 0).to(tl.int64)
        # A row that no expert wrote is read and then dropped: a mask would make this load wait for the id.
        part = tl.load(parts + row * HIDDEN + column, column < HIDDEN, 0.0).to(tl.float32)
        total += tl.where(tl.load(ids + pair) >= 0, tl.load(gates + pair) * part, 0.0)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
