import pytest
import torch
from kernel_cases import (
    HOPPER_FORMATS,
    PACKED,
    Case,
    assert_right,
    build,
    check,
    check_decoding,
    check_quantizer,
    check_rule,
    check_sort,
    draw,
    portable,
)

from moebench.formats.facts import RULES
from moebench.kernels import find_target
from moebench.kernels.hopper.grouped import Grouped, Tile

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

UNMASKED = Grouped(64, Tile(masked=False), Tile(masked=False, prefetch=4))  # only the tuner chooses these
ODD = [
    *(Case(format, 1536, 640, 20, 4, 1, "hopper-single") for format in (*HOPPER_FORMATS, "fp16")),
    *(Case(format, 1408, 384, 20, 6, 3, "hopper-grouped") for format in HOPPER_FORMATS),
    *(Case(format, 1408, 384, 20, 3, 200, "hopper-grouped") for format in HOPPER_FORMATS),
    *(Case(format, 1408, 384, 5, 5, 333, "hopper-prefill") for format in ("fp16", "fp8-block", "fp8-channel")),
    *(Case(format, 1408, 384, 20, 6, 3, "hopper-grouped", dropped=1) for format in HOPPER_FORMATS),
    Case("fp8-block", 1408, 384, 5, 5, 333, "hopper-prefill", dropped=1),
    *(Case(format, 512, 384, 3, 3, 2100, "hopper-prefill") for format in PACKED),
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
    *(Case(format, 2048, 768, 32, 8, tokens, "hopper-grouped") for format in PACKED for tokens in (8, 200, 1024)),
    *(Case(format, 2048, 768, 32, 8, 200, "hopper-grouped", plan=UNMASKED) for format in ("bf16", "mxfp4-a16")),
    Case("int4-g32-asym", 2048, 768, 32, 8, 200, "portable-tiled"),
    Case("int4-g128", 2048, 768, 32, 8, 1024, "portable-tiled"),
    portable("fp8-tensor-dynamic", 2048, 768, 32, 8, 8),
    portable("nvfp4", 2048, 768, 32, 8, 200),
]


@pytest.fixture(autouse=True)
def hopper_cases_need_one(request):
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None
    if case and case.kernel.startswith("hopper") and (torch.version.hip or torch.cuda.get_device_capability()[0] != 9):
        pytest.skip("needs a Hopper GPU")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("case", REPLAYED, ids=str)
def test_graph_replays_are_right_and_identical(case):
    experts, layer = build(case, "cuda")
    draws = [draw(case, experts, seed) for seed in range(2)]
    expected = [layer(*one) for one in draws]
    for out, one in zip(expected, draws, strict=True):
        assert_right(out, experts, one)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Two draws share their scratch memory, so a read that comes too early shows.
        outputs = [layer(*one) for one in draws]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(300):
        graph.replay()
        for out, first in zip(outputs, expected, strict=True):
            differences += (out != first).any()
    assert differences == 0


@pytest.mark.parametrize("case", ODD + PORTABLE, ids=str)
def test_odd_shapes_and_routing(case):
    check(case, "cuda")


@pytest.mark.parametrize("case", HUGE, ids=str)
def test_huge_offsets_and_grids(case):
    if torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    check(case, "cuda")


@pytest.mark.parametrize("format", PACKED)
def test_repacked_weights_decode_exactly(format):
    if not find_target().hopper:
        pytest.skip("needs a Hopper GPU")
    check_decoding(format, "cuda")


def test_quantizer_is_bit_exact():
    if not find_target().multiplies_e4m3:
        pytest.skip("needs e4m3")
    check_quantizer("cuda")


@pytest.mark.parametrize(("rule", "native"), [*((rule, True) for rule in RULES), ("fp8-group128", False)])
def test_every_activation_rule_is_bit_exact(rule, native):
    check_rule(rule, native and find_target().multiplies_e4m3, 200, "cuda")


@pytest.mark.parametrize(("tokens", "top_k", "experts", "size"), [(100, 3, 5, 16), (9000, 6, 40, 128)])
def test_sort_groups_pairs_in_order(tokens, top_k, experts, size):
    check_sort(tokens, top_k, experts, size, "cuda")
