import pytest
import torch
from kernel_cases import (
    DECODED,
    FOUR_BITS,
    QUANTIZED,
    assert_right,
    build,
    check,
    check_decoding,
    check_portable_decoding,
    check_quantizer,
    check_quantizing_in_place,
    check_rule,
    check_sort,
    draw,
)
from kernel_gpu_cases import HUGE, IN_PLACE, ODD, PORTABLE, REPLAYED

from moebench.formats.facts import RULES
from moebench.kernels import find_target

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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


@pytest.mark.parametrize("case", IN_PLACE, ids=str)
def test_quantizing_in_place_changes_no_bit(case):
    check_quantizing_in_place(case, "cuda")


@pytest.mark.parametrize("case", ODD + PORTABLE, ids=str)
def test_odd_shapes_and_routing(case):
    check(case, "cuda")


@pytest.mark.parametrize("case", HUGE, ids=str)
def test_huge_offsets_and_grids(case):
    if torch.cuda.get_device_properties(0).total_memory < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    check(case, "cuda")


@pytest.mark.parametrize(("format", "extras"), DECODED)
def test_repacked_weights_decode_exactly(format, extras):
    if not find_target().hopper:
        pytest.skip("needs a Hopper GPU")
    check_decoding(format, extras, "cuda")


@pytest.mark.parametrize(("format", "extras"), FOUR_BITS)
def test_the_portable_path_rounds_each_weight_once(format, extras):
    check_portable_decoding(format, extras, find_target().backend == "cuda", "cuda")


@pytest.mark.parametrize("format", QUANTIZED)
def test_quantizer_is_bit_exact(format):
    if not find_target().multiplies_e4m3:
        pytest.skip("needs e4m3")
    check_quantizer(format, "cuda")


@pytest.mark.parametrize(("rule", "native"), [*((rule, True) for rule in RULES), ("fp8-group128", False)])
def test_every_activation_rule_is_bit_exact(rule, native):
    check_rule(rule, native and find_target().multiplies_e4m3, 200, "cuda")


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "size", "extra"),
    [(100, 3, 5, 16, 0), (9000, 6, 40, 128, 32), (30_000, 10, 1024, 64, 0), (70_000, 1, 1, 128, 0)],
)
def test_sort_groups_pairs_in_order(tokens, top_k, experts, size, extra, chunked):
    check_sort(tokens, top_k, experts, size, extra, chunked, "cuda")
