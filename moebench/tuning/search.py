"""The search of one target on one GPU. It touches none of the user's files."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from statistics import geometric_mean, median

from moebench.backends import TUNABLE
from moebench.backends.tuned import Config
from moebench.common import counted
from moebench.errors import InputError
from moebench.runner.kernel import sizing
from moebench.tuning import strategy
from moebench.tuning.candidates import Candidate, CandidateRunner, Unusable
from moebench.tuning.confirm import Confirmed, confirm_winners
from moebench.tuning.entries import Log, Survey, Tuned, key_of
from moebench.tuning.space import Space
from moebench.tuning.target import Target

FIRST_WIDTH, WIDEST = 2, 6  # candidates for each size in one round
CONFIRMING_TRIALS = 24  # what a size's paired trial, soak and edges cost, in trials
MOST_CONFIRMING_SHARE = 0.5
Say = Callable[[str], None]


def search_target(runner: CandidateRunner, target: Target, log: Log, seconds: float, say: Say) -> Tuned:
    """Goes on from the log. Winners are confirmed and checked even if that takes more than `seconds`."""
    misfits = {size: sizing.too_big(target.at(size), runner.machine, 1) for size in target.sizes}
    target = replace(target, sizes=tuple(size for size, misfit in misfits.items() if not misfit))
    if not target.sizes:
        return not_tuned(target.name, f"skipped: {misfits[min(misfits)]}")
    try:
        runner.turn_to(target)
        return search_on(runner, target, log, seconds, say)
    except Unusable as reason:
        return not_tuned(target.name, str(reason))


def not_tuned(target: str, reason: str) -> Tuned:
    return Tuned(target=target, warnings=(f"{target} was not tuned ({reason}).",))


def search_on(runner: CandidateRunner, target: Target, log: Log, seconds: float, say: Say) -> Tuned:
    deadline = runner.now() + seconds
    survey = runner.survey()
    if survey.warning:
        say(survey.warning)
    _note_survey(log, survey)
    space: Space = resolve_name(TUNABLE[target.spec.backend].space)(target.spec, survey)
    starts = {size: space.fitted(start, size) or start for size, start in zip(target.sizes, survey.starts, strict=True)}
    width = FIRST_WIDTH

    def seconds_left() -> float:
        return deadline - runner.now() - min(_confirming_seconds(log), MOST_CONFIRMING_SHARE * seconds)

    while (candidates := _next_round(space, starts, log, width)) and seconds_left() > 0:
        began, timed = runner.now(), len(log.trials)
        log.add(*runner.compile(candidates, began + seconds_left() / 2))
        _time(runner, log, candidates, seconds_left)
        say(f"{target.name}: {_progress(starts, log)}")
        # Two narrow rounds learn more than a wide one, and a round that is cut short leaves out the large sizes.
        affordable = seconds_left() / (runner.now() - began) * (len(log.trials) - timed) / len(starts)
        width = max(1, int(min(WIDEST, affordable / 2 - 1)))
    confirmed = confirm_winners(runner, log, survey, starts)
    say(f"{target.name}: {_summary(confirmed, len(starts), log)}")
    cut_short = f"The budget ended the search of {target.name} before it ran out of candidates." if candidates else None
    warnings = tuple(filter(None, (survey.warning, cut_short)))
    log.add(
        tuned := Tuned(
            target=target.name, file=survey.file, table=confirmed.table, warnings=warnings, exhausted=not candidates
        )
    )
    return tuned


def _note_survey(log: Log, survey: Survey) -> None:
    earlier = next((entry for entry in log.entries if isinstance(entry, Survey)), None)
    if earlier is None:
        log.add(survey)
    elif earlier != survey.model_copy(update={"card": earlier.card}):
        what = "its kernels" if earlier.code != survey.code else "the tiles that it starts from"
        raise InputError(f"cannot resume {survey.target}: {what} changed. Undo that, or start again without --resume.")


def _next_round(space: Space, starts: Mapping[int, Config], log: Log, width: int) -> list[Candidate]:
    """Small sizes go first, since large ones lower the clock.

    Each size begins with its leader, which may have been lucky, and which shows what is hopeless now.
    """
    ranked = strategy.standings(starts, log.trials)
    broken = {trial.tokens for trial in log.failures if trial.config is None}
    candidates: list[Candidate] = []
    for size, configs in strategy.propose(space, starts, log.trials, width, log.elsewhere).items():
        if ranked[size] and ranked[size][0].config != starts[size]:
            candidates.append(Candidate(size, ranked[size][0].config))
        elif size not in broken:
            candidates.append(Candidate(size, None))
        candidates += [Candidate(size, config) for config in configs]
    return candidates


def _time(runner: CandidateRunner, log: Log, candidates: list[Candidate], seconds_left: Callable[[], float]) -> None:
    best: dict[int, float] = {}
    for size, config in candidates:
        if seconds_left() <= 0:
            return
        if config is None or key_of(config) not in strategy.excluded(log.failures, size):
            wants_sample = partial(strategy.wants_sample, best_us=best.get(size, math.inf))
            trial = runner.run(Candidate(size, config), "search", wants_sample)
            log.add(trial)
            best[size] = min(best.get(size, math.inf), median(trial.samples_us or [math.inf]))


def _confirming_seconds(log: Log) -> float:
    """Judged by the quickest trial of each size: the others may have compiled."""
    quickest: dict[int, float] = {}
    for trial in log.trials:
        if len(trial.samples_us) == strategy.SAMPLES:
            quickest[trial.tokens] = min(trial.seconds, quickest.get(trial.tokens, math.inf))
    return CONFIRMING_TRIALS * sum(quickest.values())


def _progress(starts: Mapping[int, Config], log: Log) -> str:
    ratios = [
        ranked[0].time_us / standing.time_us
        for size, ranked in strategy.standings(starts, log.trials).items()
        for standing in ranked
        if standing.config == starts[size]
    ]
    gain = f"; the leaders take {1 - geometric_mean(ratios):.1%} less time, not yet confirmed" if ratios else ""
    return f"{counted(len(log.trials), 'trial')}, {len(log.failures)} failed{gain}"


def _summary(confirmed: Confirmed, sizes: int, log: Log) -> str:
    tried = {(trial.tokens, key_of(trial.config)) for trial in log.trials if trial.config}
    failed = Counter({key_of(trial.config): trial.status for trial in log.failures if trial.config}.values())
    return (
        f"new tiles for {confirmed.improved} of {sizes} sizes, from {counted(len(tried), 'candidate')}"
        f"{''.join(f' ({count} {status})' for status, count in sorted(failed.items()))}. "
        f"Sizes checked between the entries: {confirmed.checked}, of which {confirmed.mended} got their old tiles back."
    )
