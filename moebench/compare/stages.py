"""A verdict for each stage of a kernel case. Stages that a PR fused or split are compared as their sum."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from moebench.compare.comparison import Method
from moebench.compare.interval import mean
from moebench.compare.matching import Match
from moebench.compare.measured import Measured, Series
from moebench.results.records import Outcome

STAGE_US = "stage_us"
_OK = Outcome(status="ok")
_CORE = ("gate_up", "activation", "down")
_FUSED_INTO_THE_NEXT = ("route", "sort")  # any other stage is taken to have joined the one before it


@dataclass(frozen=True)
class Stage:
    case: str
    name: str
    base: Series
    pr: Series
    method: Method
    call_us: float  # of all the base's stages


def stages_of(match: Match) -> Iterator[Stage]:
    sides = match.base, match.pr
    if match.mismatch or not all(side.status == "ok" and side.outcomes[0].stage_order for side in sides):
        return
    call_us = mean([sum(outcome.stages_us.values()) for outcome in match.base.outcomes])
    for group in stage_groups(match.base.outcomes[0].stage_order, match.pr.outcomes[0].stage_order):
        base, pr = (_series(side, group) for side in sides)
        if base.values and pr.values:
            yield Stage(match.name, " + ".join(group), base, pr, match.method, call_us)


def stage_groups(base: Sequence[str], pr: Sequence[str]) -> list[list[str]]:
    """From each side's stages in the order of a call. Stages that only changed places stay apart."""
    before, after = Counter(base), Counter(pr)
    groups = {stage: [stage] for stage in (*base, *pr)}

    def join(joined: list[str]) -> None:
        merged = [stage for stage in groups if any(stage in groups[own] for own in joined)]
        groups.update(dict.fromkeys(merged, merged))

    if any(before[stage] != after[stage] for stage in ("gate_up", "down")):  # a matmul may hide under any name
        join([stage for stage in groups if before[stage] != after[stage] or stage in _CORE])
        return _distinct(groups)
    for edit, start, end, pr_start, pr_end in SequenceMatcher(None, base, pr, autojunk=False).get_opcodes():
        old, new = ([s for s in run if before[s] != after[s]] for run in (base[start:end], pr[pr_start:pr_end]))
        if edit == "equal" or not (joined := [*old, *new]):
            continue
        if not (old and new):
            joined += _neighbour(base, start, end) if old else _neighbour(pr, pr_start, pr_end)
        join(joined)
    return _distinct(groups)


def _distinct(groups: dict[str, list[str]]) -> list[list[str]]:
    return [group for stage, group in groups.items() if stage == group[0]]


def _neighbour(order: Sequence[str], start: int, end: int) -> Sequence[str]:
    """The stage that most likely took over the work of order[start:end], or that it was split from."""
    previous, following = order[max(0, start - 1) : start], order[end : end + 1]
    prepares = order[start] == "quantize" and "activation" not in previous and "gate_up" not in previous
    return (following or previous) if prepares or order[start] in _FUSED_INTO_THE_NEXT else (previous or following)


def _series(side: Measured, group: list[str]) -> Series:
    # Stages are kept until the last case is read, so they hold only what a verdict needs of an outcome.
    autotuned = side.outcome and side.outcome.autotuned
    reduced = Outcome(status="ok", autotuned=autotuned) if autotuned else _OK
    totals = {n: sum(outcome.stages_us.get(stage, 0) for stage in group) for n, outcome in side.replicates.items()}
    return Series(True, reduced, {index: total for index, total in totals.items() if total > 0})
