"""From a kernel case to TPOT, in stored runs whose times are known."""

import pytest
from commands import write
from report.documents import render

from moebench.compare.build import document_of
from moebench.results.records import Outcome, Record, Rule, SideRecord
from moebench.results.serving import Drafts, MoeLayers, Reply, Served
from moebench.results.store import Run
from moebench.runner.request import RunRequest
from moebench.scenario.source import open_scenario

LAYERS = MoeLayers(count=8, hidden=256, intermediate=128, experts=8, top_k=2, format="bf16")
OUTSIDE_MS = 2.4  # of a step, beside 8 calls of 200 us for each token


def document(folder, kernel_keys, serving_keys="", slowdown=1.25):
    text = f"model: tiny\ncases:\n- {{{kernel_keys}}}\n- {{name: s, kind: serving, server: builtin, {serving_keys}}}"
    scenario = open_scenario(str(write(folder, {"s.yaml": text}) / "s.yaml"))
    request = RunRequest(
        [scenario], (), {"base": {}, "pr": {}}, [], rule=Rule(margin=0.01, looks=(3,), rows=0), serving_looks=(3,)
    )
    run = Run(request.header(request.cases(False), [SideRecord(name=side) for side in request.side_settings]))

    def outcome(keys, factor):
        if "tokens" in keys:
            return Outcome(status="ok", samples_us=[200 * keys["tokens"] * factor])
        drafts = Drafts(accepted=5) if keys["speculative"] else None
        steps, tokens = (5, 4) if drafts else (10, 1)
        step_ms = OUTSIDE_MS + 1.6 * tokens * keys["concurrency"] * factor
        reply = Reply(ttft_ms=1, latency_ms=1 + steps * step_ms, output_tokens=11)
        return Outcome(status="ok", serving=Served(replies=[reply], seconds=1, drafts=drafts, moe=LAYERS))

    for case in run.header.cases:
        for replicate, noise in enumerate((1.001, 1, 1 / 1.001)):
            sides = {"base": outcome(case.sides["base"], 1), "pr": outcome(case.sides["pr"], slowdown * noise)}
            run.add(Record(case=case.name, replicate=replicate, sides=sides))
    return document_of(run)


@pytest.mark.parametrize(
    ("keys", "tokens", "share"),
    [("", 1, 0.4), ("speculative: ngram", 4, 6.4 / 8.8), ("concurrency: 2", 2, 3.2 / 5.6)],
)
def test_the_kernels_change_predicts_that_of_tpot(tmp_path, keys, tokens, share):
    ttft, tpot = document(tmp_path, "tokens: [1, 2, 4], format: [fp16, bf16]", keys).rows[-2:]
    assert tpot["kernel_case"] == f"tiny bf16 torch tokens={tokens}"
    assert tpot["base_moe_share"] == pytest.approx(share)
    assert tpot["predicted_low"] < tpot["predicted_delta"] == pytest.approx(tpot["delta"], rel=1e-3)
    assert ttft["predicted_delta"] is None


def test_the_report_puts_the_two_side_by_side(tmp_path):
    text = render(document(tmp_path, "name: k"), "markdown")
    assert "share of a step is base 40%, PR 45%. k predicts a TPOT change of +10.0% (" in text
    assert "measured: +10.0%." in text


@pytest.mark.parametrize(
    ("kernel_keys", "serving_keys"),
    [
        *(
            (keys, "")
            for keys in ("tokens: 2", "format: fp16", "backend: transformers", "routing: last", "padding: 0.5")
        ),
        ("intermediate: 256, tp: 2", ""),
        ("scope: block", ""),
        ("tokens: 1", "request_rate: 5, concurrency: 1"),
    ],
)
def test_another_call_predicts_nothing(tmp_path, kernel_keys, serving_keys):
    tpot = document(tmp_path, kernel_keys, serving_keys).rows[-1]
    assert (tpot["kernel_case"], tpot["base_moe_share"], tpot["predicted_delta"]) == (None, None, None)
