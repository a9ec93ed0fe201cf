"""Serving verdicts on simulated launches, through the code that stops and judges real runs."""

import random
from dataclasses import replace

import pytest
from scipy import stats

from moebench.compare.comparison import Method, compare
from moebench.compare.details import details_of
from moebench.compare.launches import Launches, series_of
from moebench.compare.matching import Match
from moebench.compare.serving import fails_more, request_noise, summarize
from moebench.compare.serving_rows import comparison_rows
from moebench.compare.settling import wants_launches
from moebench.compare.verdict import SERVING_LOOKS
from moebench.results.records import Outcome, Rule
from moebench.results.serving import Percentiles, Profile, Reply, Served, Summary

FIVE_LAUNCHES = Method(Rule(margin=0.01, looks=(5,), rows=8), paired=True)
OK = Outcome(status="ok")


def launch(draw, slowdown, host_ms):
    """With the noise between vLLM launches on an H200: the experts are steady, and other kernels have their luck."""
    kernels = {
        "experts": (1300 + 4000 * (slowdown - 1)) * draw.lognormvariate(0, 0.0012),
        "attention": 2000 * draw.lognormvariate(0, 0.002) * (1.01 if draw.random() < 3 / 7 else 1),
        "autotuned": 700 * draw.lognormvariate(0, 0.002) + (24 if draw.random() < 1 / 7 else 0),
    }
    tpot = sum(kernels.values()) / 1000 * draw.lognormvariate(0, 0.002) + host_ms * draw.lognormvariate(0, 0.1)
    ttft = 23 * draw.lognormvariate(0, 0.012)
    summary = Summary(Percentiles(ttft), Percentiles(tpot), tokens_per_second=128_000 / (ttft + 127 * tpot))
    return summary, Profile(prompt_us=6000 * draw.lognormvariate(0, 0.002), kernels_us=kernels)


def side(launches):
    summaries, profiles = zip(*launches, strict=True)
    outcomes = dict.fromkeys(range(len(launches)), OK)
    return Launches({"temperature": 0}, outcomes, [], list(summaries), dict(enumerate(profiles)))


def measured(draw, method, cases, slowdown=1.0, host_ms=0.0):
    """One case, launched until the stopping rule has enough."""
    base, pr = [], []
    for look in method.rule.looks:
        for launches, own in ((base, 1.0), (pr, slowdown)):
            launches += [launch(draw, own, host_ms) for _ in range(look - len(launches))]
        if not wants_launches(side(base), side(pr), method, cases):
            break
    return Match("a", "serving", side(base), side(pr), method)


def until_settled(margin, cases):
    return Method(Rule(margin=margin, looks=SERVING_LOOKS, rows=2 * cases), paired=True)


def row_verdicts(match):
    sides = match.base, match.pr
    return [compare(*series_of(*sides, metric), match.method).verdict for metric in Launches.metrics]


@pytest.mark.parametrize(("cases", "tables"), [(1, 800), (4, 250)])
def test_at_most_5_percent_of_identical_tables_claim_a_change_and_likewise_their_details(cases, tables):
    """With no margin to hide behind. A margin only takes verdicts away."""
    draw, method, false_rows, false_details = random.Random(0), until_settled(0, cases), 0, 0
    for _ in range(tables):
        matches = [measured(draw, method, cases) for _ in range(cases)]
        false_rows += any({"slower", "faster"} & set(row_verdicts(match)) for match in matches)
        false_details += any(detail["verdict"] != "unresolved" for detail in details_of(matches))
    assert max(false_rows, false_details) <= 0.05 * tables


def test_one_percent_of_tpot_is_found_at_half_that_margin_and_its_kernel_is_named():
    draw = random.Random(0)
    matches = [measured(draw, until_settled(0.005, 1), 1, slowdown=1.01) for _ in range(100)]
    assert sum(row_verdicts(match)[1] == "slower" for match in matches) >= 95
    causes = [max(details_of([match]), key=lambda detail: detail.get("share", 0)) for match in matches]
    assert {(cause["name"], cause["verdict"]) for cause in causes} == {("experts", "slower")}


def test_a_case_that_waits_for_the_host_stops_on_its_gpu_time():
    draw = random.Random(0)
    matches = [measured(draw, until_settled(0.01, 1), 1, slowdown=1.03, host_ms=8) for _ in range(50)]
    assert all(comparison_rows(match)[1]["step_waits_for_host"] for match in matches)
    steps = [detail for match in matches for detail in details_of([match]) if detail["metric"] == "gpu_step_ms"]
    assert {detail["verdict"] for detail in steps} == {"slower"}
    assert sum(detail["pairs"] < SERVING_LOOKS[-1] for detail in steps) >= 45


def test_five_launches_find_four_percent():
    draw = random.Random(0)
    rows = [comparison_rows(measured(draw, FIVE_LAUNCHES, 4, slowdown=1.04))[1] for _ in range(100)]
    assert sum(row["verdict"] == "slower" for row in rows) >= 95


@pytest.mark.parametrize("base_failed", [1, 3, 20])
def test_more_failures_are_judged_by_fishers_test(base_failed):
    for failed in range(49):
        table = [[failed, 48 - failed], [base_failed, 40 - base_failed]]
        expected = stats.fisher_exact(table, alternative="greater").pvalue < 0.01
        assert fails_more((base_failed, 40), (failed, 48)) == expected


def test_thousands_of_failures_are_judged_too():
    assert [fails_more((6000, 60_000), (failed, 60_000)) for failed in (6100, 6300)] == [False, True]


@pytest.mark.parametrize(("base_failed", "pr_failed", "broke"), [(0, 1, True), (1, 2, False), (1, 20, True)])
def test_a_pr_that_fails_more_requests_broke_however_fast_the_rest_are(base_failed, pr_failed, broke):
    match = measured(random.Random(0), FIVE_LAUNCHES, 4, slowdown=0.9)
    for own, failed in ((match.base, base_failed), (match.pr, pr_failed)):
        own.launches = [replace(each, requests=32, failed=failed * (i == 0)) for i, each in enumerate(own.launches)]
    assert comparison_rows(match)[1]["verdict"] == ("broke" if broke else "faster")
    assert ("faster" in {detail["verdict"] for detail in details_of([match])}) != broke


def answering(draw, within, between, launches=5):
    """Launches whose later requests have longer prompts and so slower steps."""
    outcomes = {}
    for index in range(launches):
        step = 4 * draw.lognormvariate(0, between)
        steps = [step * (1 + request / 100) * draw.lognormvariate(0, within) for request in range(4)]
        replies = [Reply(ttft_ms=20, latency_ms=20 + 100 * own, output_tokens=101) for own in steps]
        outcomes[index] = Outcome(status="ok", serving=Served(replies=replies, seconds=2, sharing="together"))
    return Launches({"temperature": 0}, outcomes, [], [summarize(own.serving) for own in outcomes.values()])


@pytest.mark.parametrize(("within", "between", "advised"), [(0.03, 0.002, True), (0.002, 0.03, False)])
def test_more_requests_are_advised_only_if_the_noise_is_within_a_launch(within, between, advised):
    draw = random.Random(0)
    base, pr = (answering(draw, within, between) for _ in range(2))
    _, tpot = comparison_rows(Match("a", "serving", base, pr, FIVE_LAUNCHES))
    assert (tpot["verdict"], "within a launch" in tpot["reason"]) == ("unresolved", advised)
    many = (answering(draw, within, between, 400).served for _ in range(2))
    assert request_noise(*many) == pytest.approx(within * (2 / 4) ** 0.5, rel=0.06)


def test_a_strained_client_is_reported():
    def doubts(**strain):
        summary = summarize(Served(replies=[Reply(ttft_ms=1, latency_ms=2, output_tokens=2)], seconds=5, **strain))
        return " ".join(Launches({}, {0: Outcome(status="ok")}, [], [summary]).doubts())

    assert "bottleneck" in doubts(client_busy=0.95)
    assert "bottleneck" in doubts(client_lag_ms=20)
    assert doubts(client_busy=0.3, client_lag_ms=1) == ""
