"""Which design and tile sizes to run. A rule states a wish, and `fit` shrinks it until it suits the shape."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import gcd
from typing import Any, TypeVar

from ..quantize import LONGEST_GROUP
from ..target import Target
from ..weights import Weights
from .grouped import Grouped, Tile
from .layout import is_packed
from .panels import HEIGHTS, SHORT
from .prefill import Block, Prefill
from .single import Single, Slice, takes_gemv

Design = Single | Grouped | Prefill
T = TypeVar("T")

BRIEF, LONG = 1024, 4096  # K of the down projection
FEW_WEIGHTS = 60e6  # of one token. Beyond this, a GEMV that scales by groups is mostly slower than the tensor cores.
SMALL = Block(128, 4, 3)  # two fit a multiprocessor


def accepts(down: Weights) -> bool:
    experts, hidden, inner = down.shape
    if hidden % 64 or down.activation.projections * inner % 64:  # Each projection needs whole runs of 64 rows.
        return False
    if down.input_scaling in ("token", "static") and max(hidden, inner) > LONGEST_GROUP:
        return False
    # These use 32-bit offsets: one expert's weights, all packed words, and the padding of every expert's tiles.
    padded = max(2 * inner * (hidden + -hidden % 128), hidden * (inner + -inner % 128))
    words = experts * padded // (4 if down.element == "int8" else 8) if is_packed(down.kind) else 0
    return max(2 * inner * hidden, words, 512 * experts * max(hidden, inner)) < 2**31


def choose(down: Weights, top_k: int, tokens: int, target: Target) -> Design:
    experts, hidden, inner = down.shape
    rules: dict[str, tuple[Callable[[int, int], Single], Callable[[int, float, int, int], Design]]] = {
        "dense": (_dense_single, _dense),
        "fp8-block": (_fp8_block_single, _fp8_block),
        "fp8-channel": (_fp8_channel_single, partial(_fp8_channel, experts=experts)),
        "fp8-tensor": (_fp8_tensor_single, partial(_fp8_tensor, experts=experts)),
        "int8": (_int8_single, partial(_int8, experts=experts)),
        "int8-a16": (_int8_a16_single, _int8_a16),
        "int4": (_int4_more_scales_single if down.packing and down.packing.scale_words else _int4_single, _packed),
        "int4-fp8": (_int4_single, partial(_int4_fp8, experts=experts)),
        "mxfp4": (_e2m1_single, _packed),
        "nvfp4": (_e2m1_single, _packed),
    }
    single, batched = rules[down.kind]
    cheap = down.scales is None or (down.kind == "fp8-block" and inner >= LONG)
    streams = cheap or 3 * hidden * inner * top_k <= FEW_WEIGHTS
    if (
        down.packing and down.packing.scale_words == 4
    ):  # A GEMV's thread would load as many words of scales as of codes.
        streams = False
    # Below four groups a step, most of a GEMV's threads would idle.
    if tokens == 1 and takes_gemv(down) and streams and hidden % 512 == 0 and inner * top_k % 512 == 0:
        return fit(single(hidden, inner), hidden, inner, top_k)
    pairs = tokens * top_k
    wish, projections = batched(tokens, pairs / experts, hidden, inner), down.activation.projections
    if projections == 1 and isinstance(wish, Grouped | Prefill) and down.quantizer:
        # Half the rows give as many results, and so as large an epilogue, as the rule meant.
        halved: Any = replace(wish.up, rows=min(wish.up.rows, 128))
        wish = replace(wish, up=halved)
    return _spread(fit(wish, hidden, inner, top_k, projections), down, pairs, target.multiprocessors)


def _spread(plan: Design, down: Weights, pairs: int, multiprocessors: int) -> Design:
    """Fewer repeats, where they would leave the down projection too few programs to keep the card busy."""
    experts, hidden, inner = down.shape
    if isinstance(plan, Single) or (isinstance(plan, Grouped) and inner <= SHORT and not is_packed(down.kind)):
        return plan  # Such programs are brief as they are, and more of them were slower.
    tiles = max(min(pairs, experts), pairs / plan.tokens + min(pairs, experts) / 2)  # a last tile is half empty
    wanted = multiprocessors * (8 if isinstance(plan, Prefill) else 2)
    repeats = plan.down.repeats
    while repeats > 1 and tiles * hidden / (plan.down.rows * repeats) < wanted:
        repeats //= 2
    spread: Any = replace(plan.down, repeats=repeats)  # a Tile or a Block, whichever the plan had
    return replace(plan, down=spread)


def fit(plan: Design, hidden: int, inner: int, top_k: int, projections: int = 2) -> Design:
    if isinstance(plan, Single):
        return replace(plan, up=_fit_slice(plan.up, hidden), down=_fit_slice(plan.down, inner * top_k))
    overlaps, rows = hidden % 128 != 0 or inner % 128 != 0, projections * inner
    if isinstance(plan, Grouped):
        up, down = _fit_tile(plan.up, rows, hidden, overlaps), _fit_tile(plan.down, hidden, inner, overlaps)
        return replace(plan, up=up, down=down)
    first, second = _fit_block(plan.up, rows, hidden, overlaps), _fit_block(plan.down, hidden, inner, overlaps)
    return replace(plan, up=first, down=second)


def _fit_slice(part: Slice, columns: int) -> Slice:
    groups = gcd(part.groups, columns // 128)
    warps = max(1, part.warps * groups // part.groups)
    return Slice(part.rows, groups, warps, min(part.ahead, columns // 128 // groups))


def _fit_tile(tile: Tile, rows: int, columns: int, overlaps: bool) -> Tile:
    height = _fit_height(tile.rows, rows, overlaps)
    splits = gcd(tile.splits, -(-columns // tile.depth))
    return replace(tile, rows=height, repeats=gcd(tile.repeats, -(-rows // height)), splits=splits)


def _fit_block(block: Block, rows: int, columns: int, overlaps: bool) -> Block:
    height = _fit_height(block.rows, rows, overlaps)
    splits = 1 if columns % 128 else gcd(block.splits, columns // 128)
    return replace(block, rows=height, repeats=gcd(block.repeats, -(-rows // height)), splits=splits)


def _fit_height(wish: int, rows: int, overlaps: bool) -> int:
    """The tallest tile that divides the rows, or with `overlaps`, that computes at most an eighth of them twice."""
    return max(height for height in HEIGHTS if height <= wish and -rows % height <= (rows // 8 if overlaps else 0))


def _by_depth(inner: int, short: T, medium: T, long: T) -> T:
    return short if inner <= SHORT else medium if inner < LONG else long


def _dense_single(hidden: int, inner: int) -> Single:
    up = Slice(2, 8, 4) if hidden % 2048 else Slice(4, 4, 1, 2) if inner < LONG else Slice(2, 8, 1)
    return Single(up, _by_depth(inner, Slice(4, 8, 1), Slice(2, 16, 4, 2), Slice(4, 16, 8, 2)))


def _dense(tokens: int, load: float, hidden: int, inner: int) -> Design:
    """`load` is the mean number of tokens per expert."""
    short, long = inner <= SHORT, inner >= LONG
    if tokens == 1 and not long:  # The GEMVs could not take this layer.
        up = Tile(64, stages=6 if hidden < 4096 else 8, depth=64)
        return Grouped(16, up, Tile(stages=4, depth=64), sort=False, flags=inner > BRIEF)
    if load <= 8:
        few = tokens <= 16
        up = Tile(128 if few or short else 256, depth=64, stages=4 if few else 3)
        up = Tile(64, stages=4) if tokens <= 4 or (short and few) else up
        down = _by_depth(inner, Tile(repeats=2 if few else 4), Tile(), Tile(64, stages=4, splits=2))
        return Grouped(16, up, down, sort=not few, flags=True)
    if load <= 16:
        up, down = Tile(64, stages=2 if short else 3), Tile(64, stages=4 if long else 3, repeats=4)
        return Grouped(32, up, down, halvings=1, flags=not long)
    if load <= 32 and long:
        return Grouped(64, Tile(64), Tile(64), halvings=1)
    if load <= 32:
        return Prefill(64, Block(128, 4, 2, band=1), Block(128, 4, 4), narrow=False, flags=True)
    if short:
        second = replace(SMALL, repeats=4, band=1) if load <= 128 else Block(64, 4, 3, repeats=16, whole=True)
        return Prefill(128, Block(stages=3, band=1), second, flags=load <= 256)
    if load <= 96:
        return Prefill(128, Block(band=2), Block(), flags=True)
    if load <= 144:  # With more tiles an expert, neither the extra tokens nor the flags save much.
        second = Block(band=1, splits=2) if long else Block(band=4)
        return Prefill(128, Block(band=2), second, extra=32 if long else 16, flags=True)
    if long:
        return Prefill(128, Block(band=16), Block(), narrow=load < 2048)
    return Prefill(128, Block(band=1), Block(repeats=2, band=2))


def _fp8_block_single(hidden: int, inner: int) -> Single:
    up = Slice(4, 8, 2) if hidden % 2048 else Slice(8, 16, 2) if inner < LONG else Slice(8, 32, 4)
    return Single(up, _by_depth(inner, Slice(8, 16, 4), Slice(8, 16, 4, 2), Slice(8, 16, 8)))


def _fp8_block(tokens: int, load: float, hidden: int, inner: int) -> Design:
    long, band = inner >= LONG, _by_depth(inner, 1, 2, 8)
    if load <= 8 and tokens > 8:  # enough programs for tiles that quantize in place
        down = _by_depth(inner, Tile(repeats=4), Tile(), Tile(splits=2))
        return Grouped(16, Tile(256), down, sort=tokens > 16, flags=True)
    if load <= 8:
        return _fp8_few_tiles(tokens, inner)
    if load <= 16:
        return Grouped(32, Tile(256), _by_depth(inner, Tile(repeats=4), Tile(), Tile(splits=2)), halvings=1)
    if load <= 32:
        second = _by_depth(inner, replace(SMALL, repeats=4), SMALL, Block(128, 4, 4))
        return Prefill(64, Block(band=min(band, 2)), second, narrow=False, flags=True)
    if inner <= SHORT:
        return Prefill(128, Block(band=band), replace(SMALL, repeats=8), flags=True)
    if load <= 128:
        second = replace(SMALL, band=1, splits=2) if long else replace(SMALL, repeats=2)
        return Prefill(128, Block(band=band), second, flags=True)
    return Prefill(128, Block(), Block() if long else replace(SMALL, repeats=4))


def _fp8_channel_single(hidden: int, inner: int) -> Single:
    down = _by_depth(inner, Slice(8, 8, 1, 2), Slice(4, 16, 4, 2), Slice(8, 16, 4, 2))
    if hidden == 2048 and inner <= BRIEF:  # The token takes one step, and the call is short enough to feel a launch.
        return Single(Slice(8, 16, 2), down, quantizes=True)
    return Single(Slice(2, 8, 2) if hidden % 2048 else Slice(4, 4, 1) if inner < LONG else Slice(4, 8, 2), down)


def _fp8_few_tiles(tokens: int, inner: int) -> Grouped:
    """Too few to quantize in place, so the second quantizer has a launch of its own."""
    split = Tile(splits=2) if tokens > 2 else Tile(64, stages=4, splits=2)
    up = Tile(64, stages=_by_depth(inner, 3, 4, 8))
    return Grouped(16, up, _by_depth(inner, Tile(repeats=4), Tile(), split), sort=tokens > 16)


def _many_tiles(experts: int, load: float) -> bool:
    """With `flags` one program quantizes a whole tile, which pays only if other tiles keep the card busy."""
    return experts * max(min(load, 1), load / 128) >= 24


def _fp8_channel(tokens: int, load: float, hidden: int, inner: int, experts: int) -> Design:
    short, long = inner <= SHORT, inner >= LONG
    many = _many_tiles(experts, load)
    down = _by_depth(inner, Tile(repeats=4), Tile(), Tile(64, stages=4, splits=2))
    if load <= 4 and long:
        return Grouped(16, Tile(64, stages=4), replace(down, stages=8), flags=True)
    if load <= 8 and many:  # The sort runs beside the first quantizer, and so costs little.
        up = Tile(64, stages=6) if short or long else Tile(64, stages=4) if tokens <= 8 else Tile()
        return Grouped(16, up, down, flags=True)
    if load <= 8:
        return _fp8_few_tiles(tokens, inner)
    if load <= 16:
        return Grouped(32, Tile(stages=2 if short else 3), down, halvings=1, flags=many and not long)
    if load <= 32 and long:
        return Grouped(64, Tile(64), Tile(64), halvings=1)
    if load <= 32:
        return Prefill(64, replace(SMALL, band=1), SMALL, narrow=False, flags=many)
    if 96 < load <= 144 and not short:
        second = Block(band=4) if many else Block(128, band=1)
        return Prefill(128, Block(band=2), second, extra=32 if long and not many else 16, flags=many)
    first = Block(repeats=2 if load >= 512 else 1, band=16 if long else 8 if short else 1)
    second = replace(SMALL, repeats=4) if inner <= BRIEF else Block(band=1) if long else Block(repeats=2, band=2)
    if short and load > 64:
        second = Block(64, 4, 3, repeats=8, registers=168, whole=True)
    return Prefill(128, first, second, flags=many)


def _fp8_tensor_single(hidden: int, inner: int) -> Single:
    """Each gate-up program quantizes the whole token, so fewer and taller ones do less of that."""
    plan = _fp8_channel_single(hidden, inner)
    return Single(Slice(16, 16, 4), plan.down) if plan.quantizes else plan


def _fp8_tensor(tokens: int, load: float, hidden: int, inner: int, experts: int) -> Design:
    """No quantizer runs between the projections, so the flags always apply."""
    plan = _fp8_channel(tokens, load, hidden, inner, experts)
    return plan if isinstance(plan, Single) else replace(plan, flags=True)


def _int8_single(hidden: int, inner: int) -> Single:
    plan = _fp8_channel_single(hidden, inner)
    return Single(Slice(8, 8, 4), Slice(2, 16, 4, 3), quantizes=True) if plan.quantizes and inner > SHORT else plan


def _int8(tokens: int, load: float, hidden: int, inner: int, experts: int) -> Design:
    """Gate-up stores fp32, for which a program with repeats has no shared memory left."""
    plan = _fp8_channel(tokens, load, hidden, inner, experts)
    if not isinstance(plan, Prefill):
        return plan
    plan = replace(plan, up=replace(plan.up, repeats=1))
    return replace(plan, extra=16, flags=False) if load > 256 and SHORT < inner <= BRIEF else plan


def _int8_a16_single(hidden: int, inner: int) -> Single:
    plan = _e2m1_single(hidden, inner)
    return Single(replace(plan.up, ahead=1), plan.down if inner <= SHORT else replace(plan.down, warps=4))


def _int8_a16(tokens: int, load: float, hidden: int, inner: int) -> Design:
    """Beside 128 tokens, weights of twice the size leave no room for two programs of three stages."""
    if load >= 1536:
        return Prefill(128, Block(band=16), Block(), narrow=False)
    plan = _packed(tokens, min(load, 72) if load <= 144 and inner < LONG else load, hidden, inner)  # 64 and 16 extra
    if isinstance(plan, Grouped) and plan.tokens == 128:
        down = plan.down if inner <= SHORT else replace(plan.down, rows=256, warps=8)
        # On other shapes, the second dot for the extra tokens spills.
        extra = 16 if load > 256 and SHORT < inner <= BRIEF and hidden % 128 == inner % 128 == 0 else 0
        return replace(plan, up=replace(plan.up, stages=2), down=down, extra=extra)
    return replace(plan, flags=True) if isinstance(plan, Grouped) and inner >= LONG and tokens > 2 else plan


def _int4_fp8(tokens: int, load: float, hidden: int, inner: int, experts: int) -> Design:
    """A step's product takes as many registers as the sums do, so only narrow tiles fit two to a multiprocessor."""
    many = _many_tiles(experts, load)
    if load <= 8:
        return replace(_packed_few(tokens, hidden, inner), sort=many or tokens > 16, flags=many)
    if load <= 20:
        width, extra, halvings, up = 32, 0, 1, Tile()
    elif load <= 36:
        width, extra, halvings, up = 32, 16, 0, Tile(stages=4, registers=168)
    else:
        width, extra, halvings, up = 64, 16, 2, Tile(stages=4, masked=False)
    repeats = 4 if inner <= (BRIEF if load > 72 else SHORT) else 1
    down = replace(up, repeats=repeats, splits=2 if inner >= LONG and load <= 256 else 1)
    return Grouped(width, up, down, halvings=halvings, extra=extra, flags=many)


def _int4_single(hidden: int, inner: int) -> Single:
    up = Slice(4, 8, 1, 7) if hidden % 2048 else Slice(4, 16, 1)
    return Single(up, Slice(16, 8, 2, 2) if inner <= SHORT else Slice(4, 16, 2, 3))


def _int4_more_scales_single(hidden: int, inner: int) -> Single:
    """For groups of fewer than 128 columns, or zero points. Both load more bytes of scales."""
    plan = _int4_single(hidden, inner)
    return replace(plan, down=Slice(8, 16, 4, 3)) if SHORT < inner <= BRIEF else plan


def _e2m1_single(hidden: int, inner: int) -> Single:
    up = Slice(4, 8, 1) if hidden % 2048 else Slice(4, 4, 1, 2)
    return Single(up, Slice(8, 8, 1, 2) if inner <= SHORT else Slice(4, 16, 2, 3))


def _packed(tokens: int, load: float, hidden: int, inner: int) -> Design:
    """A cap of 128 registers lets four programs share a multiprocessor, and one of 168 three."""
    short, long = inner <= SHORT, inner >= LONG
    if load <= 8:
        return _packed_few(tokens, hidden, inner)
    if load >= 4096:
        return Prefill(128, Block(), Block())
    if load <= 20:
        width, extra, halvings, up = 32, 0, 1, Tile(registers=128)
    elif load <= 36:
        width, extra, halvings, up = 32, 16, 0, Tile(registers=168)
    elif load <= 52:
        width, extra, halvings, up = 64, 0, 2, Tile(registers=168)
    elif load <= 72:
        width, extra, halvings, up = 64, 16, 1, Tile(masked=False)
    else:
        width, extra, halvings, up = 128, 0, 3, Tile(masked=False)
    down = replace(up, repeats=4 if short else 1, splits=2 if long and load <= 256 else 1)
    if short and not up.masked:
        down = replace(down, repeats=8, warps=8, registers=128) if width == 64 else replace(down, repeats=8, stages=2)
    flags = short or long or load <= (52 if hidden % 128 else 256)
    return Grouped(width, up, down, halvings=halvings, extra=extra, flags=flags)


def _packed_few(tokens: int, hidden: int, inner: int) -> Grouped:
    up = Tile(stages=4, registers=128)
    if inner >= LONG:
        return Grouped(16, up, replace(up, splits=4 if tokens <= 2 else 2), sort=tokens > 16)
    if tokens <= 8:
        up = Tile(64, stages=6 if hidden > 4096 else 4)
    if inner > 2 * BRIEF and tokens <= (8 if hidden % 128 else 2):  # Tall tiles would be few, and each take long.
        return Grouped(16, up, Tile(64, stages=4), sort=False, flags=tokens > 2)
    repeats = _by_depth(inner, 2, 1, 1) if tokens <= 16 else _by_depth(inner, 8, 2, 2)
    return Grouped(16, up, Tile(repeats=repeats, registers=128), sort=tokens > 16, flags=tokens > 4)
