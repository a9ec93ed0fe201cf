"""What to try next, from the trials so far. Pure functions.

Each size climbs from its best config to that one's neighbours. The sizes beside it lend their best configs, and what
each step gained there decides which steps are tried first.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, permutations
from statistics import fmean, median
from typing import Any

from moebench.backends.tuned import Config
from moebench.tuning.entries import Key, Trial, key_of
from moebench.tuning.space import Space

SAMPLES = 3
HOPELESS = 1.06  # times the best: one such sample ends a trial
RIVAL = 1.03  # a runner-up this close is climbed from too
OTHER_DESIGN = 1.15  # and so is the best of another design, which has had less tuning
RUNNERS_UP = 2
REACH = 2  # sizes on each hand that lend what they have learnt
COSTLY_STEP = math.log(1.2)
LEAST_GAIN = math.log(0.995)
Step = tuple[str, Any, Any]  # a key, from one value to another


@dataclass(frozen=True)
class Standing:
    config: Config
    time_us: float


def excluded(failures: Sequence[Trial], tokens: int) -> set[Key]:
    """A config that failed at one size is out at all, unless what ran before fails at that size too."""
    broken = {trial.tokens for trial in failures if trial.config is None} - {tokens}
    return {key_of(trial.config) for trial in failures if trial.config and trial.tokens not in broken}


def standings(starts: Mapping[int, Config], trials: Sequence[Trial]) -> dict[int, list[Standing]]:
    """For each size, the configs that never failed, fastest first. `starts` spells out what ran before."""
    samples: dict[int, dict[Key, list[float]]] = {tokens: defaultdict(list) for tokens in starts}
    configs: dict[Key, Config] = {}
    failures = [trial for trial in trials if trial.status != "ok"]
    out = {tokens: excluded(failures, tokens) for tokens in starts}
    broken = {trial.tokens for trial in failures if trial.config is None}
    for trial in trials:
        if trial.stage == "search" and trial.samples_us:
            key = key_of(config := trial.config or starts[trial.tokens])
            if key not in out[trial.tokens] if trial.config else trial.tokens not in broken:
                configs[key] = config
                samples[trial.tokens][key] += trial.samples_us
    return {
        tokens: sorted((Standing(configs[key], median(times)) for key, times in own.items()), key=lambda s: s.time_us)
        for tokens, own in samples.items()
    }


def wants_sample(samples: Sequence[float], best_us: float) -> bool:
    return not samples or (len(samples) < SAMPLES and min(samples) < HOPELESS * best_us)


def propose(
    space: Space, starts: Mapping[int, Config], trials: Sequence[Trial], width: int, elsewhere: Sequence[Trial] = ()
) -> dict[int, list[Config]]:
    """Up to `width` untried configs for each size that has any left, likeliest first.

    The leaders among another GPU's trials, `elsewhere`, are the first guesses.
    """
    ranked, hints, sizes = standings(starts, trials), standings(starts, elsewhere), sorted(starts)
    failures = [trial for trial in trials if trial.status != "ok"]
    effects = {tokens: step_effects(ranked[tokens]) for tokens in sizes}
    proposals = {}
    for place, tokens in enumerate(sizes):
        near = sorted(sizes[max(0, place - REACH) : place + REACH + 1], key=lambda size: abs(sizes.index(size) - place))
        tried = {key_of(trial.config) for trial in trials if trial.tokens == tokens and trial.config}
        lent = [ranked[size][0].config for size in near[1:] if ranked[size]]
        # Until something is timed, the climb sets out from what ran before: it may be that no seed fits.
        climbs = _climbs(
            space, tokens, ranked[tokens] or [Standing(starts[tokens], 1.0)], [effects[size] for size in near[:3]]
        )
        wishes = chain((hint.config for hint in hints[tokens][:1]), space.seeds(tokens, starts[tokens]), lent, climbs)
        fitted = filter(None, (space.fitted(config, tokens) for config in wishes))
        seen = excluded(failures, tokens) | tried | {key_of(starts[tokens])}
        if fresh := list(islice(_unseen(fitted, seen), width)):
            proposals[tokens] = fresh
    return proposals


def step_effects(ranked: Sequence[Standing]) -> dict[Step, float]:
    """The mean log ratio of times, over the pairs of configs that differ in that one key alone."""
    lines: dict[tuple[str, Key], list[tuple[Any, float]]] = defaultdict(list)
    for standing in ranked:
        key = key_of(standing.config)
        for at, (name, value) in enumerate(key):
            lines[name, key[:at] + key[at + 1 :]].append((value, math.log(standing.time_us)))
    ratios: dict[Step, list[float]] = defaultdict(list)
    for (name, _), line in lines.items():
        for (old, before), (new, after) in permutations(line, 2):
            ratios[name, old, new].append(after - before)
    return {step: fmean(values) for step, values in ratios.items()}


def finalists(ranked: Sequence[Standing], start: Config, count: int) -> list[Config]:
    """The fastest configs that are ahead of what ran before."""
    before = next((standing.time_us for standing in ranked if standing.config == start), math.inf)
    return [standing.config for standing in ranked[:count] if standing.time_us < before * math.exp(LEAST_GAIN)]


def _climbs(
    space: Space, tokens: int, ranked: Sequence[Standing], effects: Sequence[Mapping[Step, float]]
) -> Iterator[Config]:
    """`effects` are those of this size, then of the sizes beside it."""

    def seen(origin: Config, config: Config) -> list[list[float]]:
        steps = [(key, origin.get(key), value) for key, value in config.items() if origin.get(key) != value]
        return [[known[step] for known in effects if step in known] for step in steps]

    def expected(origin: Config, config: Config) -> float:
        """A step that nobody has tried counts as harmless. Joint steps come after their like among single ones."""
        each = seen(origin, config)
        return sum(values[0] for values in each if values) + 0.01 * len(each)

    def costly(origin: Config, config: Config) -> bool:
        each = seen(origin, config)
        return len(each) == 1 and len(each[0]) >= 2 and min(each[0]) > COSTLY_STEP

    for origin in _origins(ranked):
        around = filter(None, (space.fitted(config, tokens) for config in space.neighbours(origin)))
        ordered = sorted((c for c in around if not costly(origin, c)), key=lambda c: expected(origin, c))
        # Gains in different keys mostly add up, above all those of different projections.
        merged = dict(origin)
        for config in reversed(ordered):
            changes = {key: value for key, value in config.items() if origin.get(key) != value}
            if len(changes) == 1 and any(values and values[0] < LEAST_GAIN for values in seen(origin, config)):
                merged |= changes
        yield merged
        yield from ordered


def _origins(ranked: Sequence[Standing]) -> Iterator[Config]:
    designs = set()
    for place, standing in enumerate(ranked):
        behind, design = standing.time_us / ranked[0].time_us, standing.config.get("design")
        if (place <= RUNNERS_UP and behind <= RIVAL) or (design not in designs and behind <= OTHER_DESIGN):
            yield standing.config
        designs.add(design)


def _unseen(configs: Iterable[Config], seen: set[Key]) -> Iterator[Config]:
    for config in configs:
        if (key := key_of(config)) not in seen:
            seen.add(key)
            yield config
