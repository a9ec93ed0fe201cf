"""Kernels in which a program takes one token, or one head of one. Their twins in `ops.Ops` say what they compute."""

import triton
import triton.language as tl

from moebench.engine.kernels.overlap import take_turn
from moebench.engine.ops import MIXERS

_FIRST_MIXER, _SECOND_MIXER = (tl.constexpr(mixer) for mixer in MIXERS)


@triton.jit
def _rounded(values: tl.tensor, like: tl.tensor) -> tl.tensor:
    """To the precision of the tensor that `like` points into, where the twin rounds too."""
    return values.to(like.dtype.element_ty).to(tl.float32)


@triton.jit
def add_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    update_stride: int,
    epsilon: float,
    scale: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < SIZE
    x = tl.load(update + row * update_stride + column, inside, 0).to(tl.float32)
    gain = tl.load(weight + column, inside, 0).to(tl.float32)
    if residual is not None:
        x = _rounded(x * scale, normed) + tl.load(residual + row * SIZE + column, inside, 0).to(tl.float32)
        x = _rounded(x, normed)
        tl.store(total + row * SIZE + column, x, inside)
    x = _rounded(x * tl.rsqrt(tl.sum(x * x) / SIZE + epsilon), normed)
    tl.store(normed + row * SIZE + column, x * gain, inside)


@triton.jit(do_not_specialize=["tokens"])
def rotate_and_store(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    turns: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tokens: int,
    capacity: int,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has a query head, or a key head and the value head that goes with it."""
    take_turn(OVERLAP)
    row, head, half = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, D // 2)
    position = tl.load(positions + row)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * D
    low, high = tl.load(source + half).to(tl.float32), tl.load(source + D // 2 + half).to(tl.float32)
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high) / D + epsilon)
        low = _rounded(_rounded(low * factor, qkv) * _gains(query_norm, key_norm, half, head < HEADS), qkv)
        high = _rounded(_rounded(high * factor, qkv) * _gains(query_norm, key_norm, D // 2 + half, head < HEADS), qkv)
    cosines = tl.load(turns + position * D + half).to(tl.float32)
    sines = tl.load(turns + position * D + D // 2 + half).to(tl.float32)
    low, high = low * cosines - high * sines, high * cosines + low * sines
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * D + half, low)
        tl.store(queries + (row * HEADS + head) * D + D // 2 + half, high)
    else:
        place = ((tl.load(slots + row // tokens) * KV_HEADS + head - HEADS) * capacity + position) * D
        tl.store(keys + place + half, low)
        tl.store(keys + place + D // 2 + half, high)
        tl.store(values + place + tl.arange(0, D), tl.load(source + KV_HEADS * D + tl.arange(0, D)))


@triton.jit
def _gains(query_norm: tl.tensor, key_norm: tl.tensor, column: tl.tensor, is_query: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query_norm + column).to(tl.float32), tl.load(key_norm + column).to(tl.float32))


@triton.jit(do_not_specialize=["tokens", "table_rows"])
def route(
    logits: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    table_rows: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PLACES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP, ADMIT_NEXT=False)  # the kernel under test may take its inputs to be ready
    row, expert, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, PLACES)
    x = tl.load(logits + row * EXPERTS + expert, expert < EXPERTS, 0).to(tl.float32)
    x = tl.where(expert < EXPERTS, tl.where(tl.abs(x) < float("inf"), x, 0.0), float("-inf"))
    scores = x
    if table is not None:
        entry = (tl.load(positions + row) + tl.load(starts + row // tokens)).to(tl.int32) % table_rows
        allowed = expert < 0
        for index in tl.static_range(TOP_K):
            allowed |= expert == tl.load(table + entry * TOP_K + index)
        scores = tl.where(allowed, x, float("-inf"))
    chosen, chosen_ids = tl.full([PLACES], float("-inf"), tl.float32), tl.zeros([PLACES], tl.int32)
    for index in tl.static_range(TOP_K):
        best = tl.max(scores)
        winner = tl.min(tl.where(scores == best, expert, BLOCK))
        chosen, chosen_ids = tl.where(place == index, best, chosen), tl.where(place == index, winner, chosen_ids)
        scores = tl.where(expert == winner, float("-inf"), scores)
    among = chosen if RENORMALIZE else x
    largest = tl.max(among)
    tl.store(weights + row * TOP_K + place, tl.exp(chosen - largest) / tl.sum(tl.exp(among - largest)), place < TOP_K)
    tl.store(ids + row * TOP_K + place, chosen_ids, place < TOP_K)


@triton.jit
def _mixed(words: tl.tensor) -> tl.tensor:
    words = (words ^ words >> 16) * _FIRST_MIXER
    words = (words ^ words >> 15) * _SECOND_MIXER
    return words ^ words >> 16


@triton.jit(do_not_specialize=["tokens"])
def sample_blocks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    tokens: int,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The winner of each block of the vocabulary."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * VOCABULARY + column, column < VOCABULARY, 0).to(tl.float32)
    temperature = tl.load(temperatures + row // tokens)
    if temperature > 0:
        key = _mixed(_mixed(tl.load(seeds + row // tokens).to(tl.uint32)) + tl.load(positions + row).to(tl.uint32))
        bits = _mixed(_mixed(column.to(tl.uint32)) ^ key)
        scores -= temperature * tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
    scores = tl.where(column < VOCABULARY, tl.where(scores == scores, scores, float("inf")), float("-inf"))
    best, place = tl.max(scores), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + place, best)
    tl.store(best_tokens + place, tl.min(tl.where(scores == best, column, VOCABULARY - 1)))
