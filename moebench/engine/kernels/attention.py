"""Attention over the static cache, for prompts, decoding and verification alike.

A program takes the query heads of a few tokens that share one KV head. It reads their positions from memory, so one
captured launch serves every length. With few tokens, several programs split the keys and `join_splits` adds them up.
"""

import triton
import triton.language as tl

from moebench.engine.kernels.overlap import take_turn


@triton.jit(do_not_specialize=["tokens"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    tokens: int,
    capacity: int,
    scale: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out` is [N * heads, SPLITS, D], and `log_sums` holds the logarithm of each split's softmax denominator."""
    take_turn(OVERLAP)
    request, kv_head, split = tl.program_id(2).to(tl.int64), tl.program_id(1) // SPLITS, tl.program_id(1) % SPLITS
    query, column = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, D)[None, :]
    real, token = query < tokens * GROUP, request * tokens + query // GROUP
    head = (token * KV_HEADS + kv_head) * GROUP + query % GROUP
    position = tl.load(positions + token, real, 0).to(tl.int32)
    q = tl.load(queries + head[:, None] * D + column, real[:, None], 0)
    first = (tl.load(slots + request) * KV_HEADS + kv_head) * capacity * D
    end = tl.max(position) + 1
    share = (end + KEYS * SPLITS - 1) // (KEYS * SPLITS) * KEYS

    largest = tl.full([QUERIES], -1e30, tl.float32)  # finite, for a query that sees no key of this split
    denominator, total = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, D], tl.float32)
    for start in range(split * share, tl.minimum(end, (split + 1) * share), KEYS):
        key = start + tl.arange(0, KEYS)
        k = tl.load(keys + first + key[:, None] * D + column, key[:, None] < end, 0)
        v = tl.load(values + first + key[:, None] * D + column, key[:, None] < end, 0)
        scores = tl.where(key[None, :] <= position[:, None], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        grown = tl.maximum(largest, tl.max(scores, 1))
        shares, fade = tl.exp(scores - grown[:, None]), tl.exp(largest - grown)
        denominator = denominator * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(v.dtype), v, total * fade[:, None])
        largest = grown
    denominator = tl.maximum(denominator, 1e-30)
    tl.store(out + (head[:, None] * SPLITS + split) * D + column, total / denominator[:, None], real[:, None])
    if SPLITS > 1:
        tl.store(log_sums + head * SPLITS + split, largest + tl.log(denominator), real)


@triton.jit
def join_splits(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, D: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    take_turn(OVERLAP)
    head, column = tl.program_id(0), tl.arange(0, D)
    split = head * SPLITS + tl.arange(0, SPLITS)
    logs, own = tl.load(log_sums + split), tl.load(parts + split[:, None] * D + column[None, :])
    shares = tl.exp(logs - tl.max(logs))
    tl.store(out + head * D + column, tl.sum(own * shares[:, None], 0) / tl.sum(shares))
