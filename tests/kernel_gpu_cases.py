"""Layers that only a GPU can run in time. Which kernel each one reaches is also checked without one."""

from kernel_cases import HOPPER_FORMATS, PACKED, VARIATIONS, Case, portable

from moebench.kernels.hopper.grouped import Grouped, Tile
from moebench.kernels.hopper.prefill import Block, Prefill
from moebench.kernels.hopper.single import Single, Slice

UNMASKED = Grouped(64, Tile(masked=False), Tile(masked=False))
EXTRA = Prefill(128, Block(), Block(), extra=16, flags=True)
COUNTED = Grouped(32, Tile(64), Tile(), halvings=1, extra=16, flags=True)
WHOLE = Prefill(128, Block(band=1), Block(64, 4, 3, repeats=16, whole=True), flags=True)
TOKEN_HALVES = Prefill(128, Block(band=2), Block(128, 4, 3, repeats=4))  # in fp8-block, down takes 64 tokens at a time
# The last writer of a tile quantizes it. Rows have one, three or seven pieces, and tiles up to 224 writers.
IN_PLACE = [
    *(Case("fp8-channel", 2048, 768, 128, 8, tokens, "hopper-grouped", plan=COUNTED) for tokens in (32, 700)),
    Case("fp8-channel", 1024, 7168, 8, 2, 128, "hopper-grouped", plan=COUNTED),
    Case("fp8-channel", 1024, 7168, 8, 2, 2048, "hopper-prefill", plan=EXTRA),
    Case("fp8-channel", 2048, 256, 128, 8, 4096, "hopper-prefill", plan=WHOLE),
    Case("int8", 2048, 768, 32, 8, 200, "hopper-grouped", plan=COUNTED),
    Case("int8", 2048, 768, 32, 8, 520, "hopper-prefill", plan=EXTRA),
    # And a GEMV quantizes its token, in one step or seven.
    Case("fp8-channel", 2048, 768, 32, 8, 1, "hopper-single", plan=Single(Slice(8, 16, 2), Slice(), quantizes=True)),
    Case("fp8-channel", 7168, 256, 32, 8, 1, "hopper-single", plan=Single(Slice(4, 8, 2), Slice(), quantizes=True)),
    Case("int8", 2048, 768, 32, 8, 1, "hopper-single", plan=Single(Slice(8, 16, 2), Slice(), quantizes=True)),
]
# Each variation of a format in every design and tile width that its rule picks.
VARIED = [
    *(
        Case(format, 2048, 768, 32, 8, 1, "hopper-single", plan=Single(Slice(), Slice()), extras=extras)
        for format, extras in VARIATIONS
    ),
    *(Case(format, 2048, 768, 32, 8, 8, "hopper-grouped", extras=extras) for format, extras in VARIATIONS),
    *(
        Case(format, 2048, 768, 32, 8, tokens, "hopper-grouped", extras=extras)
        for format, extras in (("int4-g32", "plain"), ("int4-g64", "plain"), ("int4-g32-asym", "fp16-scales"))
        for tokens in (130, 1024)
    ),
    Case("int8-a16", 2048, 768, 32, 8, 130, "hopper-grouped"),
    Case("int8-a16", 2048, 768, 32, 8, 1024, "hopper-grouped"),
    *(Case("int4-g128-fp8", 2048, 768, 32, 8, tokens, "hopper-grouped") for tokens in (1, 8, 64, 130, 1024)),
    Case("fp8-tensor", 2048, 768, 32, 8, 64, "hopper-grouped"),
    *(
        Case(format, 2048, 768, 32, 8, tokens, "hopper-prefill")
        for format in ("fp8-tensor", "int8")
        for tokens in (128, 2048)
    ),
]
# Sizes that tiles do not divide, so that two programs store the same rows; and biases with a clamp.
RAGGED = [
    *(Case("mxfp4-a16", 2880, 2880, 8, 4, tokens, "hopper-grouped", extras="gpt-oss") for tokens in (1, 64, 500)),
    Case("mxfp4-a16", 960, 480, 3, 3, 4200, "hopper-prefill", extras="gpt-oss"),
    *(Case("bf16", 4096, 352, 32, 8, tokens, "hopper-grouped") for tokens in (1, 32)),
    *(Case("bf16", 4096, 352, 32, 8, tokens, "hopper-prefill") for tokens in (520, 2048)),
    Case("fp16", 2688, 1856, 8, 6, 3, "hopper-grouped", extras="gpt-oss"),
    Case("bf16", 2880, 96, 8, 4, 600, "hopper-prefill", extras="gpt-oss"),
    *(
        Case(format, 2880, 352, 8, 4, tokens, f"hopper-{design}", extras=extras)
        for format, extras in (("fp8-channel", "plain"), ("fp8-tensor", "gpt-oss"), ("int8", "gpt-oss"))
        for tokens, design in ((5, "grouped"), (600, "prefill"))
    ),
    Case("fp8-block", 2048, 768, 32, 8, 16, "hopper-grouped", extras="gpt-oss"),
    Case("fp8-block", 2048, 768, 32, 8, 1024, "hopper-prefill", extras="gpt-oss"),
    *(Case(format, 2816, 352, 8, 4, 5, "hopper-grouped") for format in ("int4-g32-asym", "int8-a16", "nvfp4-a16")),
    Case("int8-a16", 960, 480, 3, 3, 4200, "hopper-prefill"),
]
ODD = [
    *(Case(format, 1536, 640, 20, 4, 1, "hopper-single") for format in (*HOPPER_FORMATS, "fp16")),
    *(Case(format, 1408, 384, 20, 6, 3, "hopper-grouped") for format in HOPPER_FORMATS),
    *(Case(format, 1408, 384, 20, 3, 100, "hopper-grouped") for format in HOPPER_FORMATS),
    *(Case(format, 1408, 384, 20, 3, 500, "hopper-grouped") for format in PACKED),
    *(Case(format, 1408, 384, 20, 3, 200, "hopper-prefill") for format in ("fp8-block", "fp8-channel")),
    *(Case(format, 1408, 384, 5, 5, 333, "hopper-prefill") for format in ("fp16", "fp8-block", "fp8-channel")),
    *(Case(format, 1408, 384, 20, 6, 3, "hopper-grouped", dropped=1) for format in HOPPER_FORMATS),
    Case("fp8-block", 1408, 384, 5, 5, 333, "hopper-prefill", dropped=1),
    *(Case(format, 512, 384, 3, 3, 4200, "hopper-prefill") for format in PACKED),
    Case("bf16", 512, 384, 3, 3, 0, "hopper-grouped"),
    Case("bf16", 2880, 2880, 4, 3, 2, "portable-tiled"),
    Case("fp16", 131, 67, 7, 3, 300, "portable-tiled"),
    Case("fp8-block", 1408, 384, 20, 6, 3, "portable-tiled"),
    Case("fp8-block", 1408, 384, 20, 3, 200, "portable-tiled"),
    Case("fp8-block", 1408, 384, 20, 3, 200, "portable-tiled", emulate=True),
    Case("int4-g32-asym", 2880, 736, 20, 6, 3, "portable-tiled"),
    Case("int4-g24", 360, 168, 7, 3, 300, "portable-tiled"),
]
# The other formats and the extras. Each kind of dot runs with 16 tokens a tile, and with 64 or more.
PORTABLE = [
    portable("fp8-tensor", 1000, 360, 20, 6, 3),
    portable("fp8-channel", 1008, 368, 7, 3, 300),
    portable("fp8-tensor-dynamic", 523, 267, 7, 3, 100, extras="llama4"),
    portable("fp8-block-a16", 1408, 384, 20, 6, 3),
    portable("int8", 1000, 360, 20, 6, 3, extras="gpt-oss"),
    portable("int8", 1008, 368, 7, 3, 300),
    portable("int8-a16", 1008, 368, 20, 6, 3, extras="llama4"),
    portable("int8-a16-g32", 1056, 352, 7, 3, 300),
    portable("int4-g64", 1088, 320, 20, 6, 3, extras="act-order"),
    portable("int4-g128-asym", 1408, 384, 7, 3, 300, extras="act-order"),
    portable("nvfp4", 1008, 368, 20, 6, 3, extras="llama4"),
    portable("nvfp4-a16", 1008, 368, 7, 3, 300),
    portable("mxfp4", 1056, 352, 7, 3, 300),
    portable("mxfp4-a16", 2880, 2880, 8, 4, 3, extras="gpt-oss"),
    portable("mxfp6-e2m3", 1056, 352, 20, 6, 3),
    portable("mxfp6-e3m2", 1056, 352, 7, 3, 300),
    portable("mxfp8", 1056, 352, 7, 3, 100),
    *(portable("int4-g128-fp8", 1408, 384, 7, 3, tokens) for tokens in (3, 300)),
]
# This year's layers with fewer experts, and the other activations, in every design that they reach.
ACTIVATED = [
    *(Case("bf16", 2816, 704, 16, 8, tokens, "hopper-grouped", extras="geglu-tanh") for tokens in (1, 16)),
    Case("bf16", 2816, 704, 16, 8, 600, "hopper-prefill", extras="geglu-tanh"),
    *(
        Case(format, 1024, 2688, 64, 22, tokens, f"hopper-{design}", extras="relu2")
        for format in ("bf16", "fp8-block", "fp8-channel", "fp8-tensor", "int8")
        for tokens, design in ((3, "grouped"), (20, "grouped"), (600, "prefill"))
    ),
    *(Case(format, 2048, 1024, 32, 8, 1, "hopper-single", extras="relu2") for format in ("bf16", "fp8-block")),
    *(Case("nvfp4-a16", 2688, 1856, 16, 6, tokens, "hopper-grouped", extras="relu2") for tokens in (1, 500)),
    *(Case("mxfp4-a16", 4096, 2048, 16, 6, tokens, "hopper-grouped", extras="swiglu-clamp") for tokens in (1, 200)),
    Case("mxfp4-a16", 3584, 3072, 32, 16, 8, "hopper-grouped", extras="situ"),
    *(
        Case("fp8-block", 2048, 768, 32, 8, tokens, f"hopper-{design}", extras=name)
        for name in ("geglu", "swiglu-step", "swigluoai", "situ")
        for tokens, design in ((1, "single"), (1024, "prefill"))
    ),
    portable("nvfp4", 1024, 2688, 64, 22, 40, extras="relu2"),
    portable("mxfp4-mxfp8", 4096, 2048, 16, 6, 40, extras="swiglu-clamp"),
    *(portable("bf16", 1000, 360, 20, 6, 40, extras=name) for name in ("geglu", "geglu-tanh", "relu", "situ")),
]
HUGE = [
    # The last experts' weights lie past 2^31 elements.
    Case("bf16", 4096, 2048, 144, 8, 1, "hopper-single", dropped=0),
    Case("bf16", 4096, 2048, 144, 8, 1024, "hopper-prefill"),
    Case("fp8-block", 4096, 2048, 144, 8, 8, "hopper-grouped"),
    Case("fp8-channel", 4096, 2048, 144, 8, 1024, "hopper-prefill"),
    *(Case(format, 4096, 2048, 144, 8, 8, "hopper-grouped") for format in ("int4-g128", "nvfp4-a16")),
    Case("bf16", 4096, 2048, 144, 8, 8, "portable-tiled"),
    portable("mxfp6-e2m3", 4096, 2048, 176, 8, 8),
    # More than 65,535 tokens, whose pairs' results pass 2^31 elements.
    Case("bf16", 4096, 128, 16, 8, 70_000, "hopper-prefill"),
    Case("bf16", 72, 40, 16, 8, 1_100_000, "portable-tiled"),
    portable("fp8-tensor-dynamic", 4096, 128, 16, 8, 70_000, dropped=0.9),  # in one pass
]
REPLAYED = [
    *(
        Case(format, 2048, 768, 32, 8, tokens, f"hopper-{design}")
        for format in ("fp8-block", "fp8-channel")
        for tokens, design in ((1, "single"), (8, "grouped"), (64, "grouped"), (128, "prefill"), (1024, "prefill"))
    ),
    # Without a sort, gate-up starts beside the first quantizer.
    Case("fp8-channel", 2048, 768, 32, 8, 2, "hopper-grouped"),
    Case("fp8-block", 2048, 768, 32, 8, 16, "hopper-grouped"),
    *(Case(format, 2048, 768, 32, 8, tokens, "hopper-grouped") for format in PACKED for tokens in (8, 200, 1024)),
    *(Case(format, 2048, 768, 32, 8, 200, "hopper-grouped", plan=UNMASKED) for format in ("bf16", "mxfp4-a16")),
    # Tiles with extra tokens, and more programs than fit the card, so that some wait for flags while others run.
    *(Case(format, 2048, 768, 128, 8, tokens, "hopper-grouped") for format in PACKED for tokens in (64, 570, 1100)),
    *(Case(format, 2048, 768, 128, 8, 64, "hopper-grouped") for format in ("bf16", "fp8-block")),
    # The tokens stay in registers, and programs share K.
    *(Case(format, 2048, 256, 32, 8, 1024, "hopper-prefill") for format in ("bf16", "fp16")),
    Case("bf16", 1024, 4096, 8, 2, 512, "hopper-prefill"),
    *(Case(format, 2048, 768, 128, 8, 2048, "hopper-prefill", plan=EXTRA) for format in HOPPER_FORMATS[:3]),
    *(Case("fp8-block", 2048, 768, 32, 8, tokens, "hopper-prefill", plan=TOKEN_HALVES) for tokens in (520, 2048)),
    # The sort takes two launches, and a quantizer runs beside them.
    Case("fp8-block", 2048, 768, 128, 8, 4100, "hopper-prefill"),
    portable("fp8-block", 2048, 768, 128, 8, 4100),
    # Scales are prefetched, across repeats and in each split.
    *(Case(format, 2048, 256, 32, 8, 1024, "hopper-grouped") for format in ("nvfp4-a16", "int4-g32-asym")),
    Case("nvfp4-a16", 1024, 4096, 8, 2, 512, "hopper-grouped"),
    *IN_PLACE,
    *VARIED,
    *RAGGED,
    *ACTIVATED,
    Case("int4-g32-asym", 2048, 768, 32, 8, 200, "portable-tiled"),
    Case("int4-g128", 2048, 768, 32, 8, 1024, "portable-tiled"),
    *(portable(format, 2048, 768, 32, 8, 8) for format in ("int4-g32", "mxfp4-a16", "fp8-block")),
    portable("int4-g128-asym", 1024, 4096, 8, 2, 2, extras="fp16-scales"),  # programs share K
    portable("bf16", 2048, 768, 32, 8, 1024),
    portable("fp8-tensor-dynamic", 2048, 768, 32, 8, 8),
    portable("nvfp4", 2048, 768, 32, 8, 200),
    # Each of Hopper's rules for the portable path. Launches overlap, and part-filled tiles are narrower.
    *(
        portable(format, 2048, 768, 32, 8, tokens)
        for format in ("bf16", "fp8-block", "int4-g32")
        for tokens in (1, 80, 160, 600, 1100)
    ),
]
