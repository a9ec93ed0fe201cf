"""The two ends of a call: finding each expert's pairs, and the sum over each token's experts."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from .overlap import launch_options, start_next, wait_for_previous

# Each expert's program reads all the ids. From this many reads in total, it is faster to sort each chunk first.
MIN_READS_FOR_CHUNKS = 2**22
MAX_EXPERTS_FOR_CHUNKS = 1024  # Each warp holds a histogram of the experts in its registers.
CHUNK = 512  # pairs


@dataclass(frozen=True)
class Tiles:
    """Pairs grouped by expert into tiles of equal size."""

    experts: Tensor  # [tiles]; -1 marks an unused tile, whose pairs are left unwritten
    pairs: Tensor  # [tiles, size]; -1 pads an expert's last tile
    filled: Tensor | None = None  # [tiles]; each one's number of pairs
    finished: Tensor | None = None  # [tiles]; zeros, for `finishes_last`
    # Kept alive, since a launch that overlaps the sort could otherwise reuse their memory.
    chunks: tuple[Tensor, Tensor] | None = None


def sort_pairs(ids: Tensor, experts: int, size: int, overlap: bool, extra: int = 0, counted: bool = False) -> Tiles:
    """An expert's last tile takes up to `extra` more pairs, which lie in the slots of the next, unused one."""
    if extra > size:
        raise ValueError(f"{extra} extra tokens do not fit a tile of {size}")
    tokens, top_k = ids.shape
    count = ids.numel() // size + experts
    finished = ids.new_empty(count) if counted else None
    chunked = experts * ids.numel() >= MIN_READS_FOR_CHUNKS and experts <= MAX_EXPERTS_FOR_CHUNKS
    chunks = _sorted_chunks(ids, experts, overlap) if chunked else None
    tiles = Tiles(ids.new_empty(count), ids.new_empty(count, size), ids.new_empty(count), finished, chunks)
    chunk_pairs, chunk_ends = chunks or (None, None)
    choices = triton.next_power_of_2(top_k)
    block = 128 if chunked else min(max(triton.next_power_of_2(tokens), 64), max(16384 // choices, 1))
    _sort[(experts,)](
        ids=ids,
        chunk_pairs=chunk_pairs,
        chunk_ends=chunk_ends,
        tile_experts=tiles.experts,
        tile_pairs=tiles.pairs,
        tile_filled=tiles.filled,
        tile_finished=finished,
        tokens=tokens,
        TOP_K=top_k,
        CHOICES=choices,
        SIZE=size,
        EXTRA=extra,
        BLOCK=block,
        CHUNK=CHUNK,
        OVERLAP=overlap,
        num_warps=min(max(block // 32, 4), 16),
        **launch_options(overlap and chunked),
    )
    return tiles


def _sorted_chunks(ids: Tensor, experts: int, overlap: bool) -> tuple[Tensor, Tensor]:
    """Each chunk's pairs in order of expert, [chunks, CHUNK], and where each expert's run ends, [E, chunks]."""
    chunks = triton.cdiv(ids.numel(), CHUNK)
    chunk_pairs, chunk_ends = ids.new_empty(chunks, CHUNK), ids.new_empty(experts, chunks)
    _sort_chunk[(chunks,)](
        ids=ids,
        chunk_pairs=chunk_pairs,
        chunk_ends=chunk_ends,
        pairs=ids.numel(),
        EXPERTS=experts,
        CHUNK=CHUNK,
        OVERLAP=overlap,
        num_warps=4,
        **launch_options(),
    )
    return chunk_pairs, chunk_ends


def unsorted(ids: Tensor, size: int) -> Tiles:
    """One tile per pair, to be read with `pairs_of`."""
    if len(ids) > size:
        raise ValueError(f"{len(ids)} tokens do not fit one tile of {size}; turn sort on")
    return Tiles(ids.view(-1), ids)


def sum_pairs(parts: Tensor, ids: Tensor, out: Tensor, overlap: bool, swapped: bool = False) -> None:
    """Adds parts [pairs * splits, H] in a fixed order. The rows of pairs without an expert are never read.

    `swapped` parts have their columns in the order of `store_as_held`.
    """
    tokens, hidden = out.shape
    block = min(triton.next_power_of_2(hidden), 1024)
    _sum[(triton.cdiv(hidden, block), tokens)](
        parts=parts,
        ids=ids,
        out=out,
        HIDDEN=hidden,
        TOP_K=ids.shape[1],
        SPLITS=len(parts) // ids.numel(),
        BLOCK=block,
        OVERLAP=overlap,
        SWAPPED=swapped,
        **launch_options(overlap),
    )


@triton.jit
def pairs_of(
    expert: tl.tensor, ids: tl.tensor, pairs: tl.tensor, TOP_K: tl.constexpr, CHOICES: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """For a batch that fits one tile: the expert's first pair, and each token's pair with it or -1."""
    choice = tl.arange(0, CHOICES)[None, :]
    every = tl.arange(0, SIZE)[:, None] * TOP_K + choice
    same = tl.load(ids + every, (every < pairs) & (choice < TOP_K), -1) == expert
    return tl.min(tl.where(same, every, pairs)), tl.max(tl.where(same, every, -1), 1)


@triton.jit
def runs_at(LEVEL: tl.constexpr, filled: tl.tensor, SIZE: tl.constexpr, HALVINGS: tl.constexpr) -> tl.tensor:
    """Whether that is the narrowest width for so many pairs. Level -1 has the extra ones, and from 0 on each halves."""
    above = filled > (0 if LEVEL == HALVINGS else SIZE >> LEVEL + 1)
    return above if LEVEL < 0 else above & (filled <= SIZE >> LEVEL)


@triton.jit(do_not_specialize=["pairs"])
def _sort_chunk(
    ids: tl.tensor,
    chunk_pairs: tl.tensor,
    chunk_ends: tl.tensor,
    pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        start_next()
    BINS: tl.constexpr = triton.next_power_of_2(EXPERTS)
    first, place, expert = tl.program_id(0) * CHUNK, tl.arange(0, CHUNK), tl.arange(0, BINS)
    chosen = tl.load(ids + first + place, first + place < pairs, -1)
    routed = chosen.to(tl.uint32) < EXPERTS
    ends = tl.cumsum(tl.histogram(chosen, BINS, mask=routed))
    tl.store(chunk_ends + expert * tl.num_programs(0) + tl.program_id(0), ends, expert < EXPERTS)
    keys = tl.sort(tl.where(routed, chosen, EXPERTS) * CHUNK + place)
    tl.store(chunk_pairs + first + place, first + keys % CHUNK)


@triton.jit
def _collect_from_ids(
    ids: tl.tensor, tile_pairs: tl.tensor, tokens: tl.tensor, TOP_K: tl.constexpr, CHOICES: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Writes this expert's pairs to its tiles. Returns how many pairs the lower experts have, and how many it has."""
    expert = tl.program_id(0)
    token, choice = tl.arange(0, BLOCK)[:, None], tl.arange(0, CHOICES)[None, :]
    lane = token * TOP_K + choice
    lower = tl.zeros([BLOCK], tl.int32)
    for start in range(0, tokens, BLOCK):
        chosen = tl.load(ids + start * TOP_K + lane, (start + token < tokens) & (choice < TOP_K), -1)
        lower += tl.sum((chosen.to(tl.uint32) < expert.to(tl.uint32)).to(tl.int32), 1)  # unsigned, so -1 is not lower
    before, count = tl.sum(lower), 0
    first = before // SIZE + expert
    for start in range(0, tokens, BLOCK):
        chosen = tl.load(ids + start * TOP_K + lane, (start + token < tokens) & (choice < TOP_K), -1)
        pair = tl.max(tl.where(chosen == expert, start * TOP_K + lane, -1), 1)
        mine = (pair >= 0).to(tl.int32)
        tl.store(tile_pairs + first * SIZE + count + tl.cumsum(mine) - 1, pair, pair >= 0)
        count += tl.sum(mine)
    return before, count


@triton.jit
def _collect_from_chunks(
    chunk_pairs: tl.tensor, chunk_ends: tl.tensor, tile_pairs: tl.tensor, chunks: tl.tensor, SIZE: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Like `_collect_from_ids`, but reads the results of `_sorted_chunks`, BLOCK chunks at a time."""
    RUN: tl.constexpr = 16  # pairs that a step copies from each chunk
    expert = tl.program_id(0)
    chunk_ends += expert * chunks
    lower = tl.zeros([BLOCK], tl.int32)
    for start in range(0, chunks, BLOCK):
        chunk = start + tl.arange(0, BLOCK)
        lower += tl.load(chunk_ends - chunks + chunk, (chunk < chunks) & (expert > 0), 0)
    before, count = tl.sum(lower), 0
    tile_pairs += (before // SIZE + expert) * SIZE
    for start in range(0, chunks, BLOCK):
        chunk = start + tl.arange(0, BLOCK)
        begin = tl.load(chunk_ends - chunks + chunk, (chunk < chunks) & (expert > 0), 0)
        own = tl.load(chunk_ends + chunk, chunk < chunks, 0) - begin
        source, slot = (chunk * CHUNK + begin)[:, None], (count + tl.cumsum(own) - own)[:, None]
        for done in range(0, tl.max(own), RUN):
            place = done + tl.arange(0, RUN)[None, :]
            inside = place < own[:, None]
            tl.store(tile_pairs + slot + place, tl.load(chunk_pairs + source + place, inside), inside)
        count += tl.sum(own)
    return before, count


@triton.jit(do_not_specialize=["tokens"])
def _sort(
    ids: tl.tensor,
    chunk_pairs: tl.tensor,
    chunk_ends: tl.tensor,
    tile_experts: tl.tensor,
    tile_pairs: tl.tensor,
    tile_filled: tl.tensor,
    tile_finished: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    EXTRA: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per expert, and none waits for another.

    Expert e starts at tile e + (pairs of lower experts) // SIZE. That leaves gaps, but needs no other expert's count.
    """
    if OVERLAP:
        start_next()
    expert = tl.program_id(0)
    if chunk_pairs is None:
        before, count = _collect_from_ids(ids, tile_pairs, tokens, TOP_K, CHOICES, SIZE, BLOCK)
    else:
        if OVERLAP:
            wait_for_previous()
        chunks = tl.cdiv(tokens * TOP_K, CHUNK)
        before, count = _collect_from_chunks(chunk_pairs, chunk_ends, tile_pairs, chunks, SIZE, CHUNK, BLOCK)
    first = before // SIZE + expert
    # The last expert also marks the tiles that ids of -1 leave over.
    through = tl.where(expert == tl.num_programs(0) - 1, tokens * TOP_K, before + count)
    used, owned = tl.cdiv(count, SIZE), through // SIZE + expert + 1 - first
    padding = count + tl.arange(0, SIZE)
    tl.store(tile_pairs + first * SIZE + padding, -1, padding < used * SIZE)
    if EXTRA > 0:
        used = tl.minimum(used, tl.maximum(tl.cdiv(count - EXTRA, SIZE), 1))
    for start in range(0, owned, 128):
        tile = start + tl.arange(0, 128)
        tl.store(tile_experts + first + tile, tl.where(tile < used, expert, -1), tile < owned)
        filled = tl.where(tile < used - 1, SIZE, tl.where(tile < used, count - tile * SIZE, 0))
        tl.store(tile_filled + first + tile, filled, tile < owned)
        if tile_finished is not None:
            tl.store(tile_finished + first + tile, 0, tile < owned)


@triton.jit
def _sum(
    parts: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    token = tl.program_id(1).to(tl.int64)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (column < HIDDEN) | (HIDDEN % BLOCK == 0)
    routed = ()  # type: tl.tuple
    for choice in tl.static_range(TOP_K):
        routed += (tl.load(ids + token * TOP_K + choice) >= 0,)
    if OVERLAP:
        wait_for_previous()
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(TOP_K * SPLITS):
        row = token * (TOP_K * SPLITS) + part
        total += tl.load(parts + row * HIDDEN + column, inside & routed[part // SPLITS], 0.0).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    if SWAPPED:
        result = result.reshape(BLOCK // 32, 4, 4, 2).permute(0, 2, 1, 3).reshape(BLOCK)
    tl.store(out + token * HIDDEN + column, result, inside)
