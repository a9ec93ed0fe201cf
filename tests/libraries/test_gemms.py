"""The backends whose library has only the GEMMs, on stand-ins and in Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from libraries import compiled, probes

from moebench.formats.variants import FORMULAS
from moebench.worker.stages import stages_of

pytestmark = pytest.mark.slow
LIMIT = 0.01  # of a 16-bit kernel; the nearest reference rounds as a quantizing one does
HUMMING = (
    *("fp8-block", "fp8-channel", "int8", "int4-g128", "int4-g32-asym", "int4-g128-fp8", "int8-a16", "nvfp4-a16"),
    *("mxfp4-a16", "mxfp6-e2m3-a16", "mxfp6-e3m2-a16", "mxfp8-a16", "fp8-tensor-a16", "fp8-block-a16"),
)


@pytest.mark.parametrize("format", ["bf16", "fp8-block"])
@pytest.mark.parametrize("layout", ["contiguous", "psum", "masked"])
def test_each_layout_of_deepgemm(ask, layout, format):
    assert ask(probes.error_of_one_call, f"deepgemm-{layout}", format) < LIMIT


@pytest.mark.parametrize(
    ("layout", "format"),
    [*(("indexed", format) for format in HUMMING), *(("grouped", format) for format in HUMMING[:4])],
)
def test_each_format_and_layout_of_humming(ask, layout, format):
    assert ask(probes.error_of_one_call, f"humming-{layout}", format) < LIMIT


@pytest.mark.parametrize("variant", [*FORMULAS, "gpt-oss"][1:])
def test_every_activation(ask, variant):
    assert ask(probes.error_of_one_call, "humming-indexed", "nvfp4-a16", variant, tokens=2) < LIMIT


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "tile"), [(1, 1, 1, 1), (40, 3, 4, 24), (7, 2, 5, 64), (600, 2, 3, 128)]
)
def test_the_tables_of_the_sort(ask, tokens, top_k, experts, tile):
    generator = torch.Generator().manual_seed(0)
    ids = torch.rand(tokens, experts + 1, generator=generator).topk(top_k).indices.int() - 1
    tables, flat, by_row = ask(probes.sorted_tables, ids, experts, tile), ids.flatten().tolist(), []
    for expert in range(experts):
        own = [pair for pair, chosen in enumerate(flat) if chosen == expert]
        found = [tables[name][expert] for name in ("starts", "sizes", "ends")]
        assert found == [len(by_row), len(own), len(by_row) + len(own)]
        by_row += own + [len(flat)] * (-len(own) % tile)
    of_rows = [[*flat, -1][pair] for pair in by_row]
    assert tables["rows"] == [by_row.index(pair) if expert >= 0 else -1 for pair, expert in enumerate(flat)]
    assert tables["total"] == tables["starts"][-1:] == [len(by_row)]
    assert tables["row_pairs"][: len(by_row)] == by_row
    assert tables["row_experts"] == of_rows + [-1] * (len(tables["row_experts"]) - len(by_row))
    assert tables["tile_experts"][: len(by_row) // tile] == of_rows[::tile]


@pytest.mark.parametrize(
    ("backend", "keys"), [("deepgemm", {"ep": 2}), ("humming", {"format": "fp8-block"}), ("deepgemm", {"tokens": 0})]
)
def test_the_check_passes_and_the_row_says_what_is_built_in(ask, backend, keys):
    facts = ask(probes.checked, backend, **{"tokens": 2} | keys)
    assert facts["status"] == "ok", facts["reason"]
    assert "only the GEMMs are" in facts["notes"][0]
    assert len(facts["autotuned"]) == bool(keys.get("tokens", 2))  # so that each worker searches alone on the GPU


def test_the_fastest_plan_is_searched_once_and_serves_every_copy(ask):
    chosen, timed = ask(probes.searched, [3.0, 1.0, 2.0])
    assert (chosen, timed) == ([("psum", {"DeepGEMM": "psum, aligned to 64"})] * 2, 3)


@pytest.mark.parametrize(
    ("backend", "keys", "reason"),
    [
        ("deepgemm", {"format": "int4-g128"}, "not int4-g128"),
        ("deepgemm", {"variant": "gpt-oss"}, "no biases"),
        ("deepgemm", {"variant": "llama4"}, "lack input-side routing weights"),
        ("deepgemm", {"intermediate": 96}, "multiples of 64"),
        ("humming", {}, "takes quantized weights"),
        ("humming", {"format": "nvfp4"}, "its -a16 format can run"),
    ],
)
def test_what_a_library_lacks_is_skipped(ask, backend, keys, reason):
    facts = ask(probes.checked, backend, **keys)
    assert facts["status"] == "skipped" and reason in facts["reason"]


def test_another_interface_is_a_crash_that_names_the_known_versions(ask):
    facts = ask(probes.without, "deep_gemm.set_pdl", "deepgemm", tokens=9)
    assert facts["status"] == "crashed"
    assert all(part in facts["reason"] for part in ("set_pdl", "DeepGEMM 2.5.0 may", "2.5.0 to 2.8.1"))


def test_the_kernels_compile_and_their_names_tell_their_stages():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        names = pool.submit(compiled.launches, "fp8-group128", 600, experts=4, top_k=2).result()
    gemm = "void humming<MmaOpClass>(void*)"
    stages = stages_of([*names[:3], gemm, names[3], gemm, names[4]], 1)
    assert stages == ["sort", "sort", "quantize", "gate_up", "activation", "down", "sum"]
