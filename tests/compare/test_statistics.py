"""The verdict rule on simulated noise, through the code that judges real runs."""

import math

import numpy as np
import pytest
from scipy import stats

from moebench.compare.interval import Change, overall, paired, unpaired
from moebench.compare.stopping import Sequential
from moebench.compare.verdict import DEFAULT_LOOKS, EARLY_LOOKS, classify, judge, pairs_needed, status_verdict
from moebench.results.records import Outcome, Record, Rule
from moebench.runner.session import abba

# Deviations measured on an H200 at 1, 32, 512 and 8,192 tokens: between processes, and between samples.
BETWEEN_PROCESSES = np.array([0.0025, 0.0013, 0.0012, 0.0062])
BETWEEN_SAMPLES = np.array([0.0009, 0.0012, 0.0063, 0.023])
PAIRS, BLOCKS = DEFAULT_LOOKS[-1], 4


def simulate(seed, tables, rows, effect=0.0, tails=None, drift=0.0):
    """Log ratios [tables, rows, pairs], from samples taken in the runner's own order."""
    random = np.random.default_rng(seed)

    def noise(*shape):
        return random.standard_t(tails, shape) if tails else random.standard_normal(shape)

    kind = np.arange(rows) % 4
    is_pr = np.array([[side == "pr" for side in abba(["base", "pr"], pair) * BLOCKS] for pair in range(PAIRS)])
    # A process is slow or fast for all of its rows, and each allocation adds its own luck.
    offsets = (0.6 * noise(2, tables, 1, PAIRS, 1) + 0.8 * noise(2, tables, rows, PAIRS, 1)) * BETWEEN_PROCESSES[
        kind, None, None
    ]
    samples = noise(tables, rows, *is_pr.shape) * BETWEEN_SAMPLES[kind, None, None]
    samples += np.where(is_pr, offsets[1] + math.log1p(effect), offsets[0])
    samples += drift * -np.expm1(-np.arange(4 * BLOCKS) / 4)  # heating up: always one way, and not linear
    base, pr = (samples[:, :, mask].reshape(tables, rows, PAIRS, -1) for mask in (~is_pr, is_pr))
    return median(pr) - median(base)


def median(samples):
    """Of an even number. Sorting a few is several times faster than np.median."""
    ordered, middle = np.sort(samples), samples.shape[-1] // 2
    return (ordered[..., middle - 1] + ordered[..., middle]) / 2


def verdicts(ratios, margin):
    rule = Rule(margin=margin, looks=DEFAULT_LOOKS, rows=ratios.shape[1], early=EARLY_LOOKS)
    return np.array([[settled(row, rule).verdict for row in table] for table in ratios.tolist()])


def settled(row, rule):
    """As where pairs come one at a time."""
    early = (judge(row[:pairs], rule) for pairs in EARLY_LOOKS.pairs if max(map(abs, row[:pairs])) > 0.1)
    return next((result for result in early if result.verdict != "unresolved"), None) or judge(row, rule)


def test_early_looks_hold_the_5_percent_where_the_noise_is_as_large_as_a_large_change():
    ratios = np.random.default_rng(0).normal(0, 0.5, (1500, 2, PAIRS))
    assert np.isin(verdicts(ratios, margin=0), ["slower", "faster"]).any(1).mean() <= 0.05


def test_processes_of_two_speeds_give_no_early_verdict():
    """Three pairs in a row have the same luck one time in 32, and agree closely with each other."""
    random = np.random.default_rng(0)
    base, pr = 0.15 * random.integers(2, size=(2, 100, 20, PAIRS)) + random.normal(0, 0.001, (2, 100, 20, PAIRS))
    rule = Rule(margin=0.01, looks=DEFAULT_LOOKS, rows=1, early=EARLY_LOOKS)
    assert min(settled(row, rule).pairs for table in (pr - base).tolist() for row in table) == 8
    lucky_configs = [0.400, 0.401, 0.402]
    assert [judge(lucky_configs, rule, autotuned).verdict for autotuned in (False, True)] == ["slower", "unresolved"]


@pytest.mark.parametrize(("rows", "effect"), [(1, 0.25), (21, -0.3), (100, 1.66)])
def test_a_large_change_settles_in_3_to_5_pairs_and_its_interval_holds(rows, effect):
    rule = Rule(margin=0.01, looks=DEFAULT_LOOKS, rows=rows, early=EARLY_LOOKS)
    up_to_512_tokens = simulate(3, 400 // rows, rows, effect)[:, np.arange(rows) % 4 < 3]
    found = [settled(row, rule) for table in up_to_512_tokens.tolist() for row in table]
    assert np.mean([result.pairs <= 5 for result in found]) >= 0.95
    assert np.mean([result.change.bounds[0] < effect < result.change.bounds[1] for result in found]) >= 0.99


def test_a_rule_without_early_looks_keeps_its_verdicts():
    assert judge([1.0, 1.01, 0.99, 1.0], Rule(margin=0.01, looks=DEFAULT_LOOKS, rows=1)).verdict == "unresolved"


@pytest.mark.parametrize(("rows", "tables"), [(1, 3000), (5, 800), (21, 400), (100, 120)])
@pytest.mark.parametrize("conditions", [{}, {"tails": 2.5, "drift": 0.14}], ids=["measured", "heavy tails and drift"])
def test_at_most_5_percent_of_identical_tables_hold_a_false_change(rows, tables, conditions):
    """With no margin to hide behind. A margin only takes verdicts away."""
    ratios = simulate(rows, tables, rows, **conditions)
    assert np.isin(verdicts(ratios, margin=0), ["slower", "faster"]).any(1).mean() <= 0.05


def test_the_simulation_would_catch_a_rule_without_the_correction():
    rule = Rule(margin=0, looks=DEFAULT_LOOKS, rows=1)
    false = [any(judge(row, rule).verdict != "unresolved" for row in table) for table in simulate(0, 100, 21).tolist()]
    assert np.mean(false) > 0.25


@pytest.mark.parametrize(
    ("effect", "margin", "verdict"), [(0, 0.01, "same"), (0.02, 0.01, "slower"), (-0.02, 0.01, "faster")]
)
def test_rows_up_to_512_tokens_settle(effect, margin, verdict):
    small = np.arange(21) % 4 < 3
    assert (verdicts(simulate(1, 60, 21, effect), margin)[:, small] == verdict).mean() >= 0.95


def test_the_geometric_mean_allows_for_rows_that_share_processes():
    changes = [overall([row[:8] for row in table], 0.05) for table in simulate(2, 400, 21).tolist()]
    assert 0.92 < np.mean([change.bounds[0] < 0 < change.bounds[1] for change in changes]) < 0.98


def test_intervals_are_students():
    values = [0.01, 0.03, -0.005, 0.02, 0.011]
    expected = stats.t.interval(0.99, 4, np.mean(values), stats.sem(values))
    assert paired(values, 0.01).bounds == pytest.approx(np.expm1(expected))
    assert paired([0.5], 0.05).bounds is None
    assert unpaired([10.0], [20.0, 21.0], 0.05).bounds is None


@pytest.mark.parametrize(
    ("centre", "width", "verdict"),
    [
        (0.02, 0.015, "slower"),
        (-0.02, 0.015, "faster"),
        (0.02, 0.025, "unresolved"),
        (0.0, 0.011, "unresolved"),
        (0.008, 0.004, "unresolved"),
        (0.005, 0.001, "same"),
        (0.5, None, "unresolved"),
    ],
)
def test_classify(centre, width, verdict):
    assert classify(Change(centre, width), 0.01) == verdict


def test_only_whole_looks_count():
    rule, slower = Rule(margin=0.01, looks=(8, 16), rows=1), [0.1, 0.101] * 8
    assert judge(slower[:7], rule).verdict == "unresolved"
    assert (judge(slower, rule).verdict, judge(slower, rule).pairs) == ("slower", 8)
    noisy = [0.03, -0.03] * 8
    assert judge(noisy[:15], rule) == judge(noisy[:8], rule)
    needed = pairs_needed(noisy, rule)
    longer = rule.model_copy(update={"looks": (8, needed)})
    assert 40 < needed < 60
    assert judge((noisy * 4)[:needed], longer).verdict == "same"
    assert pairs_needed([math.log(1.01) + step for step in (0.02, -0.0201) * 8], rule) is None


@pytest.mark.parametrize(
    ("base", "pr", "verdict"),
    [
        ("ok", "ok", None),
        *(("ok", status, "broke") for status in ("wrong", "crashed", "timeout", "skipped")),
        ("skipped", "ok", "fixed"),
        ("skipped", "skipped", "skipped"),
        ("skipped", "wrong", "failed"),
        ("ok", None, "unmatched"),
    ],
)
def test_status_verdict(base, pr, verdict):
    assert status_verdict(base, pr) == verdict


def test_many_samples_of_one_pair_are_one_replicate():
    sides = {"base": Outcome(status="ok", samples_us=[10] * 500), "pr": Outcome(status="ok", samples_us=[20] * 500)}
    stopping = Sequential(Rule(margin=0.01, looks=DEFAULT_LOOKS, rows=1))
    assert stopping.replicates_wanted([Record(case="c", replicate=0, sides=sides)] * 9) == 8


def test_only_a_drifting_case_gets_more_blocks():
    stopping = Sequential(Rule(margin=0.01, looks=DEFAULT_LOOKS, rows=1))

    def wants_samples(*sides):
        return stopping.wants_samples([[{"time_us": time} for time in side] for side in sides])

    assert wants_samples([], [])
    assert not wants_samples([10, 10.02], [20, 20.04])
    assert wants_samples([10, 10.02], [10, 10.04])
    assert wants_samples([10] * 4, [10, 10.07] * 2)
    assert not wants_samples([10] * 6, [10, 10.07] * 3)  # as noisy, but their mean is now known well enough
    assert not wants_samples([10] * 4, [20] * 4)
    assert wants_samples([10] * 4, [10, 10.1, 10.2, 10.3])
    assert not wants_samples([10, 11] * 8, [10, 11] * 8)
