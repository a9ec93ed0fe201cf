"""The points that tile_search.py measures, and the plans that it tries at each."""

from dataclasses import replace

from moebench.kernels.hopper.grouped import Grouped, Tile
from moebench.kernels.hopper.plans import LONG, Design, fit
from moebench.kernels.hopper.prefill import Block, Prefill
from moebench.kernels.hopper.single import Single, Slice

Shape = tuple[int, int, int, int]  # hidden, intermediate, experts, top-k

SHAPES: dict[str, Shape] = {
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "mixtral-8x7b-tp2": (4096, 7168, 8, 2),
    "deepseek-v3-tp8": (7168, 256, 256, 8),
    "tiny": (128, 128, 2, 1),  # for Triton's interpreter
}
FORMATS = ("fp8-block", "int4-g128", "bf16")
TOKENS = (1, 8, 32, 128, 512, 2048, 8192)


def alternatives(default: Design, shape: Shape, tokens: int) -> list[Design]:
    """Plans for fp8-block, likeliest first. Most differ from a base in one projection, so their gains add up."""
    hidden, inner, experts, top_k = shape
    load, long = tokens * top_k / experts, inner >= LONG
    if isinstance(default, Single):
        ups = [Slice(16, 16, 4), Slice(4, 16, 4, 2), Slice(8, 8, 2, 4), Slice(4, 8, 2, 7), Slice(8, 4, 1, 2)]
        downs = [Slice(8, 16, 4), Slice(16, 16, 4), Slice(8, 16, 4, 2), Slice(4, 16, 4), Slice(2, 16, 4, 7)]
        grouped = Grouped(16, Tile(64, stages=6), Tile(64, stages=4, splits=4 if long else 1), sort=False)
        plans = [grouped, *_varied(default, ups, downs)]
    elif isinstance(default, Grouped) and load <= 8:
        tiles = [Tile(256, 8, 3), Tile(stages=4), Tile(64, stages=6), Tile(256, 8, 6), Tile(64), Tile(256, 4, 3)]
        plans = _varied(default, tiles, _down_tiles(long))
    elif isinstance(default, Grouped):
        tiles = [Tile(256, 8, 4), Tile(64, stages=4), Tile(128, 8, 4), Tile(stages=4)]
        plans = [*_short_prefills(long), *_varied(default, tiles, _down_tiles(long))]
    else:
        band = default.up.band
        blocks = [replace(default.up, stages=3), replace(default.up, band=8 if band < 8 else 16)]
        others = [Block(repeats=4), Block(repeats=2), Block(), Block(128, stages=4, repeats=4), Block(band=1)]
        plans = [*_short_prefills(long), *_varied(default, blocks, others)]
        if load <= 128:
            plans.insert(2, Grouped(64, Tile(256, 8, 4), Tile(repeats=1 if long else 4), halvings=2))
    fitted = dict.fromkeys(fit(plan, hidden, inner, top_k) for plan in plans)
    return [plan for plan in fitted if plan != default]


def _down_tiles(long: bool) -> list[Tile]:
    if long:
        return [Tile(stages=4, splits=4), Tile(64, stages=4), Tile(64, stages=4, splits=4), Tile(128, 8, 4, splits=2)]
    return [Tile(64, stages=4, repeats=4), Tile(), Tile(128, 8, 4, repeats=4), Tile(stages=4, repeats=8), Tile(64)]


def _short_prefills(long: bool) -> list[Design]:
    """Tiles of 64 tokens, of which a multiprocessor can hold two or three."""
    repeats, band = (1, 8) if long else (4, 2)
    base = Prefill(64, Block(band=band), Block(128, 4, 3, repeats, registers=168), narrow=False)
    return [base, *_varied(base, [Block(256, 4, 2, band=band)], [Block(128, 4, 4, repeats), Block(256, 4, 2, repeats)])]


def _varied(base: Design, ups: list, downs: list) -> list[Design]:
    """The base with one projection changed, up and down in turn."""
    plans = [(rank, replace(base, up=up)) for rank, up in enumerate(ups)]
    plans += [(rank, replace(base, down=down)) for rank, down in enumerate(downs)]
    return [plan for _, plan in sorted(plans, key=lambda ranked: ranked[0])]
