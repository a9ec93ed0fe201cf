import pytest
from kernel_cases import (
    DECODED,
    FOUR_BITS,
    HOPPER_FORMATS,
    QUANTIZED,
    VARIATIONS,
    W4A8,
    Case,
    check,
    check_checkpoint,
    check_decoding,
    check_portable_decoding,
    check_quantizer,
    check_quantizing_in_place,
    check_rule,
    check_sort,
    check_watched_flags,
    portable,
)

from moebench.formats.facts import NAMES, RULES
from moebench.kernels.hopper.grouped import Grouped, Tile
from moebench.kernels.hopper.prefill import Block, Prefill
from moebench.kernels.hopper.single import Single, Slice
from moebench.kernels.portable.tiled import Tiled

# The interpreter's cost is per program, so most Hopper cases name larger tiles than the rules would.
SINGLE = Single(Slice(128, 1), Slice(128, 2, ahead=2))
GEMVS = Single(Slice(128, 1), Slice(128, 2))
SPLIT = Grouped(16, Tile(128, repeats=2), Tile(64, repeats=2, splits=2), sort=False)
HALVED = Grouped(64, Tile(256), Tile(), halvings=2)
OVERFULL = Grouped(32, Tile(256), Tile(), halvings=1, extra=16, flags=True)
WIDE = Grouped(128, Tile(masked=False), Tile(masked=False))
WIDE_SPLIT = Grouped(128, Tile(repeats=2), Tile(repeats=2, splits=2))
FLAGGED = Grouped(16, Tile(64), Tile(64), sort=False, flags=True)
PREFILL = Prefill(64, Block(band=2), Block(repeats=2, band=2), flags=True)
EXTRA = Prefill(64, Block(band=1), Block(band=1), extra=16)
SHARED = Prefill(64, Block(band=1), Block(128, splits=2, repeats=3, band=1), extra=16)
WHOLE = Prefill(64, Block(128, band=1), Block(64, repeats=3, band=1, whole=True), extra=16)
HOPPER = [
    case
    for format in HOPPER_FORMATS
    for case in (
        Case(format, 256, 256, 4, 3, 1, "hopper-single", plan=SINGLE),
        Case(format, 256, 256, 3, 3, 3, "hopper-grouped", plan=SPLIT),
        Case(format, 256, 256, 3, 1, 110, "hopper-grouped", plan=HALVED),
        Case(format, 256, 256, 3, 1, 111, "hopper-grouped", plan=OVERFULL),
        Case(format, 512, 256, 2, 1, 110, "hopper-prefill", plan=PREFILL),
    )
] + [
    # Rows of several panels, which on the way down are only 128 high.
    *(
        Case(format, 384, 512, 2, 2, tokens, f"hopper-{type(plan).__name__.lower()}", 0, plan=plan)
        for format in HOPPER_FORMATS[:4]
        for tokens, plan in ((1, SINGLE), (2, Grouped(16, Tile(256), Tile(64, repeats=2, splits=2))), (70, SHARED))
    ),
    *(Case(format, 384, 256, 2, 2, 70, "hopper-prefill", 0, plan=WHOLE) for format in ("bf16", "fp8-channel")),
    Case("nvfp4-a16", 128, 128, 2, 2, 9, "hopper-grouped", plan=WIDE),
    Case("fp8-channel", 128, 128, 2, 2, 9, "hopper-grouped", plan=WIDE),
    Case("int4-g128", 256, 128, 2, 2, 3, "hopper-grouped", plan=FLAGGED),
    *(Case(format, 256, 128, 2, 2, 75, "hopper-prefill", 0, plan=EXTRA) for format in HOPPER_FORMATS[:4]),
    *(Case(format, 256, 128, 2, 2, 41, "hopper-grouped", 0, plan=OVERFULL) for format in HOPPER_FORMATS[:4]),
    Case("fp8-channel", 384, 128, 2, 1, 80, "hopper-prefill"),
    Case("fp16", 128, 128, 4, 3, 5, "hopper-grouped"),
    Case("fp16", 128, 128, 2, 1, 80, "hopper-prefill"),
    Case("fp8-block", 384, 128, 2, 1, 80, "hopper-prefill"),
    Case("int4-g128", 128, 128, 2, 2, 21, "hopper-grouped", max_tokens=8),
]


def hopper(format, *sizes, plan, **options):
    return Case(format, *sizes, f"hopper-{type(plan).__name__.lower()}", plan=plan, **options)


# Tiles of rows that overlap, in both projections.
OVERLAPPING = Grouped(16, Tile(repeats=3), Tile(), extra=16, flags=True)
OVERLAPPING_BLOCKS = Prefill(64, Block(band=1), Block(128, repeats=2, band=1), extra=16, flags=True)
VARIED = [
    *(hopper(format, 256, 128, 3, 2, 1, plan=GEMVS, extras=extras) for format, extras in VARIATIONS),
    *(hopper(format, 256, 256, 2, 1, 3, plan=SPLIT, extras=extras) for format, extras in VARIATIONS),
    hopper("int4-g32-asym", 128, 128, 2, 1, 9, plan=WIDE),
    *(hopper(format, 256, 512, 2, 1, 3, plan=WIDE_SPLIT) for format in ("nvfp4-a16", "int4-g32-asym")),
    hopper("int4-g32", 128, 128, 2, 1, 9, plan=FLAGGED),
    hopper("int8", 256, 128, 2, 1, 70, plan=EXTRA),
    hopper("fp8-tensor", 128, 128, 2, 1, 9, plan=Prefill(64, Block(128, band=1), Block(128, band=1))),
    hopper("fp8-tensor", 128, 128, 3, 2, 1, plan=GEMVS, dropped=0.5),
    *(hopper(W4A8, 256, 256, 3, 2, tokens, plan=plan) for tokens, plan in ((3, SPLIT), (70, HALVED), (55, OVERFULL))),
    *(hopper(W4A8, 384, 128, 2, 2, 9, plan=OVERFULL, extras=name) for name in ("fp16-scales", "gpt-oss")),
    hopper(W4A8, 128, 256, 2, 2, 9, plan=WIDE, extras="relu2"),
    Case(W4A8, 512, 128, 4, 4, 1, "hopper-grouped"),
    # Sizes that no tile divides, with and without biases and a clamp.
    *(
        hopper(format, 192, 160, 2, 2, tokens, plan=plan, extras=extras, dropped=0.05)
        for format, extras in (
            *(("bf16", "plain"), ("mxfp4-a16", "gpt-oss"), ("int4-g32-asym", "plain"), ("int8-a16", "plain")),
            *(("fp8-tensor", "gpt-oss"), ("int8", "plain")),
        )
        for tokens, plan in ((20, OVERLAPPING), (72, OVERLAPPING_BLOCKS))
    ),
    hopper("fp16", 320, 352, 2, 1, 3, plan=Grouped(16, Tile(256), Tile(256, splits=3)), extras="gpt-oss"),
    hopper("fp8-channel", 192, 96, 2, 1, 9, plan=WHOLE),
    hopper("nvfp4-a16", 64, 32, 2, 1, 3, plan=FLAGGED, extras="gpt-oss"),
    hopper("fp8-block", 256, 256, 2, 1, 3, plan=SPLIT, extras="gpt-oss"),
    hopper("fp8-block", 256, 256, 2, 1, 9, plan=Prefill(64, Block(band=1), Block(band=1, splits=2)), extras="gpt-oss"),
    # A down tile that halves its tokens. One tile is full, and one is not.
    *(
        hopper("fp8-block", 256, 256, 1, 1, 200, plan=Prefill(128, Block(band=1), down), extras=extras)
        for down, extras in ((Block(128, 4, repeats=2, band=1), "gpt-oss"), (Block(128, 4, band=1), "relu2"))
    ),
    hopper("bf16", 384, 256, 2, 1, 9, plan=SHARED, extras="gpt-oss"),
]
GATED = ("geglu", "geglu-tanh", "swiglu-clamp", "swiglu-step", "swigluoai", "situ")
SMALL_BLOCKS = Prefill(64, Block(128, band=1), Block(128, band=1), flags=True)
ACTIVATED = [
    *(portable("bf16", 40, 35, 2, 2, 3, extras=name) for name in (*GATED, "relu", "relu2")),
    *(portable(format, 160, 96, 2, 2, 3, extras="relu2") for format in ("nvfp4", "fp8-tensor", "int4-g32")),
    *(hopper("bf16", 128, 128, 2, 1, 3, plan=OVERFULL, extras=name) for name in GATED),
    # A factor of 4-bit weights passes through GELU's up, and through neither a cap nor a square.
    *(hopper("nvfp4-a16", 128, 128, 2, 1, 3, plan=FLAGGED, extras=name) for name in ("geglu", "situ", "relu2")),
    hopper("mxfp4-a16", 256, 128, 3, 2, 1, plan=GEMVS, extras="geglu-tanh"),
    hopper("fp8-block", 256, 128, 3, 2, 1, plan=GEMVS, extras="swiglu-clamp"),
    # Without a gate, every design stores twice as many results for a tile of rows.
    *(
        hopper(format, 256, 256, 2, 2, tokens, plan=plan, extras="relu2", dropped=0.1)
        for format in ("bf16", "fp8-block", "fp8-channel", "fp8-tensor")
        for tokens, plan in ((1, GEMVS), (3, SPLIT), (9, OVERFULL), (9, EXTRA), (9, SMALL_BLOCKS))
    ),
    hopper("int8-a16", 256, 128, 3, 2, 1, plan=GEMVS, extras="relu2"),
    *(
        hopper(format, 192, 320, 2, 1, 9, plan=plan, extras="relu2")
        for format, plan in (("int8", OVERLAPPING), ("int4-g32", OVERLAPPING_BLOCKS), ("bf16", OVERLAPPING_BLOCKS))
    ),
]
PORTABLE = [
    *(portable(format, 256, 128, 2, 2, 3) for format in (W4A8, "int4-g64-fp8")),
    portable("int4-g32-asym", 160, 96, 2, 2, 3, extras="fp16-scales"),
    *(portable(format, 160, 96, 2, 2, 20, amd=True) for format in ("int4-g32-asym", "nvfp4", "mxfp4-a16")),
    # Steps that are shorter and longer than a block of 4-bit weights, as a tuned file may ask for.
    *(
        portable(format, 288, 160, 2, 2, 3, plan=Tiled(16, 128, depth, 4, 1, ptx=True, swap=depth == 64))
        for format in ("int4-g32", "mxfp4-a16")
        for depth in (32, 64, 256)
    ),
    # The last tile holds 17, 32, 33 or 16 pairs, which lie on both sides of each halving.
    *(
        portable("int4-g32", 128, 128, 1, 1, tokens, dropped=0, plan=Tiled(64, 128, 128, 4, 1, halvings=2))
        for tokens in (17, 32, 33, 80)
    ),
    # The last split is short, and then empty. One of them adds the bias.
    *(
        portable(format, 128, inner, 2, 2, 3, plan=Tiled(16, 128, 128, 4, 1, swap=swap, splits=4), extras="gpt-oss")
        for format, inner, swap in (("bf16", 840, False), ("fp8-block", 384, True), ("int8", 200, True))
    ),
    portable("mxfp4-mxfp8", 160, 32, 2, 2, 3, extras="swiglu-clamp"),
    Case("bf16", 72, 44, 5, 3, 1, "portable-tiled"),
    Case("bf16", 131, 67, 2, 2, 70, "portable-tiled"),
    Case("fp16", 72, 44, 5, 5, 19, "portable-tiled"),
    Case("fp8-block", 256, 256, 3, 2, 3, "portable-tiled"),
    Case("fp8-block", 256, 128, 3, 2, 40, "portable-tiled", emulate=True),
    Case("int4-g128", 256, 128, 3, 2, 20, "portable-tiled"),
    Case("int4-g32-asym", 160, 96, 3, 2, 4, "portable-tiled"),
    Case("int4-g24", 168, 72, 3, 2, 40, "portable-tiled"),
    portable("int4-g64", 192, 64, 2, 2, 2),
    portable("int4-g128-asym", 256, 128, 2, 1, 2),
    portable("int4-g32", 96, 32, 2, 2, 3, extras="act-order"),
    portable("int4-g8-asym", 40, 24, 3, 2, 20, extras="act-order"),
    portable("int8", 131, 35, 3, 2, 20),
    portable("int8-a16", 131, 35, 3, 2, 3),
    portable("int8-a16-g24", 168, 24, 2, 2, 3),
    portable("fp8-tensor", 131, 35, 3, 2, 3),
    portable("fp8-tensor", 40, 35, 3, 2, 3, emulate=True),
    portable("fp8-tensor-a16", 40, 35, 3, 2, 3),
    portable("fp8-tensor-dynamic", 40, 35, 3, 2, 9, max_tokens=2),
    portable("fp8-channel", 131, 35, 3, 2, 3),
    portable("fp8-channel-a16", 40, 35, 2, 2, 3),
    portable("fp8-block-a16", 256, 128, 2, 1, 30),
    portable("nvfp4", 144, 48, 3, 2, 20),
    portable("nvfp4-a16", 144, 48, 3, 2, 3),
    portable("mxfp4", 160, 32, 2, 2, 3),
    portable("mxfp4-a16", 160, 32, 3, 2, 20, extras="gpt-oss"),
    portable("mxfp6-e2m3", 160, 32, 2, 2, 3),
    portable("mxfp6-e3m2", 96, 96, 2, 2, 20),
    portable("mxfp8", 160, 32, 2, 2, 3),
    portable("bf16", 128, 128, 2, 1, 3, extras="llama4"),
    portable("fp16", 40, 35, 3, 2, 3, extras="gpt-oss"),
    portable("int8", 40, 35, 3, 2, 3, extras="gpt-oss"),
    portable("nvfp4", 48, 16, 3, 2, 3, extras="llama4"),
    portable("fp8-tensor-dynamic", 40, 35, 3, 2, 3, extras="llama4"),
]
EMPTY = [
    Case("int4-g128", 256, 256, 4, 3, 1, "hopper-single", dropped=1, plan=SINGLE),
    Case("nvfp4-a16", 256, 256, 4, 3, 1, "hopper-single", dropped=1, plan=SINGLE),
    Case("fp8-channel", 256, 256, 4, 3, 1, "hopper-single", dropped=1, plan=SINGLE),
    Case("fp8-block", 128, 128, 2, 2, 2, "hopper-grouped", dropped=1),
    # A tile's only writer quantizes it directly, and two are counted.
    *(Case("fp8-channel", 128, inner, 2, 2, 2, "hopper-grouped", dropped=1, plan=OVERFULL) for inner in (128, 256)),
    Case("fp8-channel", 512, 128, 2, 1, 2, "hopper-prefill", dropped=1, plan=PREFILL),
    Case("bf16", 128, 128, 2, 1, 70, "hopper-prefill", dropped=1),
    Case("bf16", 72, 44, 2, 2, 20, "portable-tiled", dropped=1),
    Case("fp8-block", 128, 128, 2, 2, 0, "hopper-grouped"),
    Case("bf16", 72, 44, 2, 2, 0, "portable-tiled"),
    portable("fp8-tensor-dynamic", 72, 44, 2, 2, 2, dropped=1, extras="gpt-oss"),
    portable("fp8-tensor-dynamic", 72, 44, 2, 2, 0),
]


def test_no_format_is_left_out():
    assert {case.format for case in PORTABLE} >= set(NAMES)


@pytest.mark.parametrize("case", HOPPER + VARIED + ACTIVATED + PORTABLE, ids=str)
def test_matches_the_reference(interpreted, case):
    interpreted(check, case, "cpu")


@pytest.mark.parametrize("case", EMPTY, ids=str)
def test_no_routed_pair_gives_zeros(interpreted, case):
    interpreted(check, case, "cpu")


@pytest.mark.parametrize("plan", [FLAGGED, Prefill(64, Block(64, band=1), Block(128, band=1), flags=True)])
def test_a_down_tile_waits_for_all_the_smallest_tiles_that_write_its_input(interpreted, plan):
    interpreted(
        check_watched_flags, Case("bf16", 128, 128, 2, 2, 3, f"hopper-{type(plan).__name__.lower()}", plan=plan)
    )


@pytest.mark.parametrize(
    ("tokens", "plan"), [(41, OVERFULL), (75, Prefill(64, Block(band=2), Block(128, band=1), extra=16, flags=True))]
)
def test_the_last_of_three_writers_quantizes_a_tile_with_its_extra_tokens(interpreted, tokens, plan):
    case = Case("fp8-channel", 128, 384, 2, 2, tokens, f"hopper-{type(plan).__name__.lower()}", 0, plan=plan)
    interpreted(check_quantizing_in_place, case, "cpu")


@pytest.mark.parametrize("format", ["fp8-channel", "int8"])
def test_a_gemv_quantizes_a_token_of_three_steps_as_the_separate_launch_does(interpreted, format):
    plan = Single(SINGLE.up, SINGLE.down, quantizes=True)
    interpreted(check_quantizing_in_place, Case(format, 384, 256, 4, 3, 1, "hopper-single", plan=plan), "cpu")


def test_every_checkpoint(interpreted, shared_data):
    folders = sorted(path.parent for path in shared_data.glob("checkpoints/*/config.json"))
    assert folders
    for folder in folders:
        print(folder.name)
        interpreted(check_checkpoint, folder, "cpu")


@pytest.mark.parametrize(("format", "extras"), DECODED)
def test_repacked_weights_decode_exactly(interpreted, format, extras):
    interpreted(check_decoding, format, extras, "cpu")


@pytest.mark.parametrize("ptx", [True, False])
@pytest.mark.parametrize(("format", "extras"), FOUR_BITS)
def test_the_portable_path_rounds_each_weight_once(interpreted, format, extras, ptx):
    interpreted(check_portable_decoding, format, extras, ptx, "cpu")


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantizer_is_bit_exact(interpreted, format):
    interpreted(check_quantizer, format, "cpu")


@pytest.mark.parametrize(("rule", "native"), [*((rule, True) for rule in RULES), ("fp8-group128", False)])
def test_every_activation_rule_is_bit_exact(interpreted, rule, native):
    interpreted(check_rule, rule, native, 7, "cpu")


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "extra"), [(1, 1, 1, 0), (100, 3, 5, 0), (100, 3, 9, 8), (4500, 5, 6, 16)]
)
def test_sort_groups_pairs_in_order(interpreted, tokens, top_k, experts, extra):
    interpreted(check_sort, tokens, top_k, experts, 16, extra, False, "cpu")


@pytest.mark.parametrize(("tokens", "top_k", "experts", "extra"), [(1, 1, 1, 0), (200, 3, 5, 8), (130, 4, 8, 0)])
def test_sorting_chunks_first_gives_the_same_tiles(interpreted, tokens, top_k, experts, extra):
    interpreted(check_sort, tokens, top_k, experts, 16, extra, True, "cpu")
