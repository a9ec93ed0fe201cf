"""The search and its referee, on a made-up GPU whose best tiles are known."""

import math
from collections import Counter
from functools import cache, partial

import pytest
from tuning.surface import SHAPES, against_the_best, modelled_us, search, survey_of, tiles

from moebench.errors import InputError
from moebench.tuning import strategy
from moebench.tuning.entries import Trial, key_of
from moebench.tuning.table import entry_at, entry_before
from moebench.tuning.vllm_space import GROUP, STAGES, WARPS, K, M, N, VllmSpace

QWEN = cache(lambda tokens, key: modelled_us(SHAPES["qwen"], 0, tokens, dict(key)))
FEW = (8, 64, 1024)


def qwen(tokens, config):
    return QWEN(tokens, key_of(config))


def searched(runner):
    return [(tokens, key_of(config)) for stage, tokens, config in runner.runs if stage == "search" and config]


@pytest.mark.parametrize("name", SHAPES)
def test_it_comes_near_an_exhaustive_search_with_a_fraction_of_the_trials(name):
    cost = partial(modelled_us, SHAPES[name], 0)
    tuned, runner, _ = search(cost, seconds=210, shape=SHAPES[name])
    assert against_the_best(SHAPES[name], cost, tuned.table) < 1.02
    assert len(runner.runs) < 18 * 1920 / 30
    assert 190 < runner.clock < 220
    assert not tuned.exhausted
    assert "budget ended the search" in tuned.warnings[0]


def test_it_begins_with_what_ran_before_and_drops_losers_after_one_sample():
    tuned, runner, entries = search(qwen, FEW)
    assert tuned.exhausted
    assert all(next(config for _, tokens, config in runner.runs if tokens == size) is None for size in FEW)
    trials = [entry for entry in entries if isinstance(entry, Trial) and entry.samples_us]
    hopeless = [t for t in trials if runner.true_us(t.tokens, t.config) > 1.5 * qwen(t.tokens, tuned.table[t.tokens])]
    assert {len(trial.samples_us) for trial in hopeless if trial.config} == {1}


def test_a_size_learns_from_its_neighbour_what_it_could_not_reach():
    """Both sizes have the same best tiles, but at 16 tokens the slope leads away from them."""
    best = {M: 64, N: 32, K: 32}

    def cost(tokens, config):
        steps = sum(abs(math.log2(config[key] / value)) for key, value in best.items())
        others = 1.1 ** (config[STAGES] + config[WARPS] + math.log2(config[GROUP]))
        return others * 100 * (1.1**steps if tokens == 8 or not steps else 3 / 1.1**steps)

    assert not search(cost, (16,))[0].table[16].items() >= best.items()
    assert search(cost, (8, 16))[0].table[16].items() >= best.items()


def test_a_search_in_which_no_seed_fits_climbs_from_the_old_tiles(monkeypatch):
    monkeypatch.setattr(VllmSpace, "seeds", lambda *arguments: [])
    assert search(lambda tokens, config: config[N], (8,), seconds=50)[0].table[8][N] == 32


def test_luck_alone_seldom_changes_an_entry():
    """The best of many noisy trials always looks ahead, so only the duel can hold this."""
    changed = 0
    for seed in range(10):
        tuned, runner, _ = search(lambda tokens, config: 100, FEW, seconds=50, noise=0.02, seed=seed)
        assert any(stage == "duel" for stage, *_ in runner.runs)
        changed += sum(tuned.table[size] != entry_before(survey_of(), size) for size in FEW)
    assert changed <= 6


@pytest.mark.parametrize("status", ["wrong", "crashed", "timeout"])
def test_a_config_that_fails_at_one_size_is_in_no_entry(status):
    def cost(tokens, config):
        if config[STAGES] == 4:
            return status if tokens == 64 else qwen(tokens, config) / 2
        return qwen(tokens, config)

    tuned, runner, entries = search(cost, (32, 64), seconds=80)
    failed = [entry.config for entry in entries if isinstance(entry, Trial) and entry.status == status]
    assert failed
    assert not any(entry in failed for entry in tuned.table.values())
    assert max(Counter(job for job in searched(runner) if dict(job[1]) in failed and job[0] == 64).values()) == 1
    assert qwen(64, tuned.table[64]) < runner.true_us(64, None)


def test_where_the_old_tiles_fail_any_right_ones_win():
    old = entry_before(survey_of(), 8)
    tuned, *_ = search(lambda tokens, config: "crashed" if config == old else qwen(tokens, config), (8,), seconds=50)
    assert tuned.table[8] != old


@pytest.mark.parametrize("fault", ["slow", "wrong"])
@pytest.mark.parametrize("first_bad", [257, 300, 380])
def test_sizes_between_entries_never_lose(fault, first_bad):
    """Eight warps win at 256 tokens, and are bad from some size above it."""

    def cost(tokens, config):
        if config[WARPS] == 8 and tokens >= first_bad:
            return 200 if fault == "slow" else "wrong"
        return 100 * (0.8 if config[WARPS] == 8 else 1) * (1 + 0.1 * abs(math.log2(config[N] / 128)))

    tuned, runner, _ = search(cost, (256,), seconds=60, noise=0.001)
    times = {size: cost(size, entry_at(tuned.table, size)) for size in range(1, 1100)}
    assert "wrong" not in times.values()
    assert all(time <= runner.true_us(size, None) for size, time in times.items())
    assert fault == "wrong" or times[256] == times[193] == 80


def test_a_resumed_search_repeats_no_candidate_but_its_leaders():
    _, first, entries = search(qwen, FEW, seconds=45)
    tuned, second, later = search(qwen, FEW, entries=entries)
    assert later[: len(entries)] == entries
    assert len(set(searched(first)) & set(searched(second))) <= 2 * len(FEW) < len(set(searched(first)))
    assert tuned.exhausted
    again, third, _ = search(qwen, FEW, entries=later)
    assert (again.table, third.runs) == (tuned.table, [])


def test_another_cards_times_only_give_the_first_guess():
    first, _, entries = search(lambda tokens, config: qwen(tokens, config) / 2, (64,))
    leader = strategy.standings({64: {}}, [entry for entry in entries if isinstance(entry, Trial)])[64][0].config
    assert qwen(64, first.table[64]) < qwen(64, entry_before(survey_of(), 64))

    def elsewhere(tokens, config):
        return 100 + 10 * abs(math.log2(config[N] / 32)) + 500 * (config == leader)

    tuned, runner, _ = search(elsewhere, (64,), entries=entries, card="b", seconds=60)
    assert [config for _, _, config in runner.runs[:2]] == [None, leader]
    assert tuned.table[64][N] == 32


@pytest.mark.parametrize(
    ("change", "message"), [({"code": "new"}, "its kernels changed"), ({"starts": [tiles(16, 32, 32)]}, "starts from")]
)
def test_resuming_after_the_backend_changed_is_refused(change, message):
    entries = search(qwen, (8,), seconds=0)[2]
    with pytest.raises(InputError, match=message):
        search(qwen, (8,), entries=entries, survey=survey_of((8,)).model_copy(update=change))
