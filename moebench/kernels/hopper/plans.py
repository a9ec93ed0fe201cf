"""Which design and tile sizes to run. A rule states a wish, and `fit` shrinks it until it divides the shape."""

from dataclasses import replace
from math import gcd

import torch

from ..quantize import LONGEST_GROUP
from ..weights import Weights
from .grouped import Grouped, Tile
from .layout import is_packed
from .prefill import Block, Prefill
from .single import Single, Slice

Design = Single | Grouped | Prefill

SHORT, LONG = 256, 4096  # K of the down projection


def accepts(down: Weights) -> bool:
    experts, hidden, inner = down.shape
    if hidden % 128 or inner % 128:
        return False
    if down.kind == "int4" and down.scales is not None and down.scales.dtype != torch.bfloat16:
        return False
    if down.kind == "fp8-channel" and max(hidden, inner) > LONGEST_GROUP:
        return False
    # These use 32-bit offsets: one expert's weights, all packed 4-bit words, and the padding of every expert's tiles.
    words = experts * 2 * inner * hidden // 8 if is_packed(down.kind) else 0
    return max(2 * inner * hidden, words, 512 * experts * max(hidden, inner)) < 2**31


def choose(down: Weights, top_k: int, tokens: int) -> Design:
    experts, hidden, inner = down.shape
    single, batched = {
        "dense": (_dense_single, _dense),
        "fp8-block": (_fp8_single, _fp8),
        "fp8-channel": (_fp8_single, _fp8_channel),
        "int4": (_int4_single, _packed),
        "mxfp4": (_e2m1_single, _packed),
        "nvfp4": (_e2m1_single, _packed),
    }[down.kind]
    # Below four groups a step, most of a GEMV's threads would idle.
    if tokens == 1 and hidden % 512 == 0 and inner * top_k % 512 == 0 and (plan := single(hidden, inner)):
        return fit(plan, hidden, inner, top_k)
    return fit(batched(tokens, tokens * top_k / experts, hidden, inner), hidden, inner, top_k)


def fit(plan: Design, hidden: int, inner: int, top_k: int) -> Design:
    if isinstance(plan, Single):
        return Single(_fit_slice(plan.up, hidden), _fit_slice(plan.down, inner * top_k))
    if isinstance(plan, Grouped):
        return replace(plan, up=_fit_tile(plan.up, 2 * inner, hidden), down=_fit_tile(plan.down, hidden, inner))
    return replace(plan, up=_fit_block(plan.up, 2 * inner), down=_fit_block(plan.down, hidden))


def _fit_slice(part: Slice, columns: int) -> Slice:
    groups = gcd(part.groups, columns // 128)
    warps = max(1, part.warps * groups // part.groups)
    return Slice(part.rows, groups, warps, min(part.ahead, columns // 128 // groups))


def _fit_tile(tile: Tile, rows: int, columns: int) -> Tile:
    height = gcd(tile.rows, rows)
    return replace(
        tile, rows=height, repeats=gcd(tile.repeats, rows // height), splits=gcd(tile.splits, columns // tile.depth)
    )


def _fit_block(block: Block, rows: int) -> Block:
    height = gcd(block.rows, rows)
    return replace(block, rows=height, repeats=gcd(block.repeats, rows // height))


def _dense_single(hidden: int, inner: int) -> Single | None:
    up = Slice(2, 8, 2, 7) if hidden % 2048 else Slice(2, 16, 8)
    return Single(up, Slice(2, 16, 4) if inner <= SHORT else Slice(8, 16, 8))


def _dense(tokens: int, load: float, hidden: int, inner: int) -> Design:
    """`load` is the mean number of tokens per expert."""
    short, long = inner <= SHORT, inner >= LONG
    if load <= 8:
        down = Tile(64, stages=4, splits=2) if long else Tile(repeats=2 if short else 1)
        return Grouped(16, Tile(64, stages=3 if load > 1 and not long else 4), down, sort=tokens > 16)
    if load <= 16:
        return Grouped(32, Tile(64), Tile(64, stages=4, repeats=4), halvings=1)
    if load <= 32:
        return Grouped(64, Tile(64), Tile(64) if long else Tile(stages=4, depth=64), halvings=1)
    if load <= 128 and long:
        wide = Tile(warps=8, stages=4, depth=64)
        return Grouped(256, wide, wide, halvings=4)
    return _dense_prefill(load, inner)


def _dense_prefill(load: float, inner: int) -> Prefill:
    short, long = inner <= SHORT, inner >= LONG
    block = Block(128, 4, 3, repeats=4) if short else Block(repeats=2 if load > 128 and not long else 1)
    return Prefill(128, Block(band=8 if long else 1 if short else 2), block)


def _fp8_single(hidden: int, inner: int) -> Single | None:
    up = Slice(8, 8, 2, 2) if hidden % 2048 else Slice(8, 16, 4)
    return Single(up, Slice(8, 16, 4, 2) if SHORT < inner < LONG else Slice(4, 16, 4))


def _fp8(tokens: int, load: float, hidden: int, inner: int) -> Design:
    short, long = inner <= SHORT, inner >= LONG
    down = Tile(64, stages=4, splits=2) if long else Tile(repeats=4 if short else 1)
    if load <= 8:
        return Grouped(16, Tile(64, stages=3 if short and tokens <= 16 else 4), down, sort=tokens > 16)
    if load <= 16:
        return Grouped(32, Tile(stages=3), down, halvings=1)
    band, repeats = 8 if long else 1 if short else 2, 1 if long else 4
    if load <= 32:
        return Prefill(64, Block(band=band), Block(128, 4, 4, repeats=repeats), narrow=False)
    up = Block(stages=3 if load >= 512 else 4, band=band)
    return Prefill(128, up, Block(stages=4 if long else 3, repeats=repeats))


def _fp8_channel(tokens: int, load: float, hidden: int, inner: int) -> Design:
    """Its grouped loop is fp8-block's, and its prefill loop that of 16 bits with twice the columns a step."""
    return _fp8(tokens, load, hidden, inner) if load <= 32 else _dense_prefill(load, inner)


def _int4_single(hidden: int, inner: int) -> Single | None:
    if inner >= LONG:
        return None
    up = Slice(8, 8, 2, 7) if hidden % 2048 else Slice(8, 16, 2)
    return Single(up, Slice(8, 16, 4, 3))


def _e2m1_single(hidden: int, inner: int) -> Single | None:
    """Its scales take more registers than int4's, so seven steps ahead would spill on two warps."""
    plan = _int4_single(hidden, inner)
    return replace(plan, up=replace(plan.up, warps=4)) if plan and plan.up.ahead > 1 else plan


def _packed(tokens: int, load: float, hidden: int, inner: int) -> Design:
    short, long = inner <= SHORT, inner >= LONG
    if load <= 8:
        narrow = Tile(stages=4, registers=128)  # four programs per multiprocessor
        up = narrow if long or tokens > 4 else Tile(64, stages=6 if hidden > 4096 else 4)
        if long:
            down = replace(narrow, splits=4 if tokens <= 2 else 2)
        elif short and tokens > 4:
            down = replace(narrow, repeats=4)
        else:
            down = replace(narrow, stages=3, repeats=2) if short or tokens > 4 else narrow
        return Grouped(16, up, down, sort=tokens > 16)
    if load >= 2048:
        return Prefill(128, Block(), Block())
    splits = 4 if long and load <= 128 else 1
    if load <= 64:
        medium = Tile(registers=168)  # three programs per multiprocessor
        down = Tile(repeats=4, registers=168 if load <= 32 else None) if short else medium
        return Grouped(64, medium, replace(down, splits=splits), halvings=2)
    return Grouped(128, Tile(), Tile(256, 8, repeats=4) if short else Tile(splits=splits), halvings=3)
