"""From a call's launches to a verdict for each stage."""

import random

import pytest
from report.documents import render

from moebench.cli.outcome import exit_status
from moebench.compare.build import document_of
from moebench.compare.comparison import Method
from moebench.compare.matching import Match
from moebench.compare.measured import Measured
from moebench.compare.stages import stage_groups, stages_of
from moebench.report.sections import section_plots
from moebench.results.records import CaseRecord, Header, Outcome, Record, Rule, SideRecord
from moebench.results.store import Run
from moebench.worker.launches import summarize_stages

COPY = "Memcpy DtoD (Device -> Device)"
FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<int>>(int)"
VLLM = {  # as an H200's profiles name them
    "void per_token_group_quant_8bit_kernel<c10::BFloat16>(int)": "quantize",
    "void vllm::moe::moe_align_block_size_kernel<int>(int const*, int topk)": "sort",
    "void vllm::moe::count_and_sort_expert_tokens_kernel<int>(int const*)": "sort",
    FILL: FILL,
    "void marlin_moe_wna16::Marlin<1125899906909960l, 128>(int4 const*)": "gate_up",
    "void vllm::silu_and_mul_per_block_quant_kernel<c10::BFloat16>(int)": "activation",
    "void cutlass::device_kernel<(anonymous namespace)::GemmUniversal<int>>(int)": "down",
    "void at::native::reduce_kernel<128, 4, at::native::ReduceOp<c10::BFloat16>>(int)": "sum",
    COPY: COPY,
}


def profiled(launches, calls=2):
    spans = [(1000 * place, 1000 * place + 500, name) for place, name in enumerate(launches * calls)]
    return summarize_stages(spans, calls, skip_nested=False)


def test_launches_are_sorted_into_stages():
    found = profiled(list(VLLM))
    assert found["stage_order"] == list(dict.fromkeys(VLLM.values()))
    assert found["stages_us"] == dict.fromkeys(VLLM.values(), 0.5) | {"sort": 1.0}
    assert profiled(["fused_moe_swiglu_kernel", "_moe_gemm_sorted"])["stage_order"] == ["gate_up", "down"]
    built_in = profiled(["_sort", "_quantize", "_project", "_quantize", "_project", "_sum"])
    assert built_in["stage_order"] == ["sort", "quantize", "gate_up", "quantize", "down", "sum"]


@pytest.mark.parametrize("count", [1, 4])
def test_matrix_products_that_cannot_be_told_apart_keep_their_name(count):
    assert profiled(["fused_moe_kernel"] * count)["stages_us"] == {"fused_moe_kernel": 0.5 * count}


@pytest.mark.parametrize(
    ("base", "pr", "sums"),
    [
        ("sort gate_up activation down", "sort gate_up down", ["gate_up activation"]),
        ("sort gate_up down", "sort gate_up down sum", ["down sum"]),
        ("sort gate_up down", "gate_up down", ["sort gate_up"]),
        ("sort quantize gate_up down", "sort gate_up down", ["quantize gate_up"]),
        ("quantize gate_up activation quantize down", "quantize gate_up activation down", ["quantize activation"]),
        ("sort gate_up activation down sum", "sort fused sum", ["gate_up activation down fused"]),
        ("sort gate_up activation down", "sort activation gemm", ["gate_up activation down gemm"]),
        ("sort gate_up down copy", "align gate_up down", ["sort align", "down copy"]),
        ("sort quantize gate_up down", "quantize sort gate_up down", []),
    ],
)
def test_stages_that_were_fused_or_split_are_summed(base, pr, sums):
    groups = stage_groups(base.split(), pr.split())
    assert [" ".join(group) for group in groups if len(group) > 1] == sums
    assert sorted(stage for group in groups for stage in group) == sorted({*base.split(), *pr.split()})


def compared(pr_stages, seed=0, pr_bits="a"):
    noise, base_stages = random.Random(seed), {"sort": 4.0, "gate_up": 180.0, "activation": 6.0, "down": 110.0}

    def outcome(stages, **facts):
        times = {stage: time * noise.gauss(1, 0.01) for stage, time in stages.items()}
        sample = sum(stages.values()) * noise.gauss(1, 0.001)
        return Outcome(status="ok", samples_us=[sample], stages_us=times, stage_order=list(stages), inputs="x", **facts)

    cases = {f"layer tokens={tokens}": {"tokens": tokens, "format": "bf16"} for tokens in (1, 8)}
    header = Header(
        **{"moebench": "0", "created": "", "command": [], "scenarios": {}},
        sides=[SideRecord(name="base"), SideRecord(name="pr")],
        rule=Rule(margin=0.01, looks=(8,), rows=2),
        cases=[CaseRecord(name=name, kind="kernel", sides={"base": keys, "pr": keys}) for name, keys in cases.items()],
    )

    def record(case, replicate):
        pr = outcome(pr_stages or base_stages, outputs=pr_bits, error=None if pr_bits == "a" else 0.004)
        sides = {"base": outcome(base_stages, outputs="a", error=0.002), "pr": pr}
        return Record(case=case, replicate=replicate, sides=sides)

    return document_of(Run(header, {case: [record(case, replicate) for replicate in range(8)] for case in cases}))


def test_a_small_stage_is_found_though_the_layer_is_the_same():
    document = compared({"sort": 2.8, "gate_up": 186.0, "down": 110.0})
    assert [row["verdict"] for row in document.rows] == ["same", "same"]
    assert [detail["name"] for detail in document.details] == ["sort", "gate_up + activation", "down"] * 2
    for detail in document.details:
        assert (detail["verdict"] == "faster") == (detail["name"] == "sort")
    sort = document.details[0]
    assert sort["low"] < -0.3 < sort["high"]
    assert sort["share"] == pytest.approx(-0.004, abs=0.0003)
    assert "Of 6 stages, 2 changed" in render(document, "markdown")
    assert "stages" in [plot.name for plot in section_plots(document)]


def test_identical_code_has_no_changed_stage_and_only_a_gate_fails_on_one():
    changed = ({d["verdict"] for d in compared(None, seed).details} & {"slower", "faster"} for seed in range(100))
    assert sum(map(bool, changed)) <= 5
    document = compared({"sort": 5.0, "gate_up": 180.0, "activation": 6.0, "down": 110.0})
    assert [exit_status(document, False, gates) for gates in ((), ("stage_us",))] == [0, 3]


@pytest.mark.parametrize(("bits", "expected"), [("a", (0.002, 0.002, True)), ("b", (0.002, 0.004, False))])
def test_a_row_has_each_sides_error_and_whether_the_bits_agree(bits, expected):
    row = compared({"gate_up": 150.0}, pr_bits=bits).rows[0]
    assert (row["base_error"], row["pr_error"], row["same_bits"]) == expected
    assert row["speedup"] == pytest.approx(row["base"] / row["pr"])


@pytest.mark.parametrize("autotuned", [{}, {"kernel": "BLOCK=64"}])
def test_a_stage_keeps_no_samples_but_knows_of_an_autotuner(autotuned):
    """Holding each case's whole outcome would take a third of a large comparison's memory."""
    outcome = Outcome(status="ok", samples_us=[3.0], stages_us={"down": 3.0}, stage_order=["down"], autotuned=autotuned)
    side = Measured.stored({}, [Record(case="layer", replicate=0, sides={"run": outcome})], "run")
    (stage,) = stages_of(Match("layer", "kernel", side, side, Method(Rule(margin=0.01, looks=(8,), rows=1), True)))
    assert stage.base.values == {0: 3.0}
    assert stage.base.outcome == Outcome(status="ok", autotuned=autotuned)
