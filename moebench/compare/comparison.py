"""The one function that judges: kernels and servers, interleaved or measured apart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moebench.compare.interval import Change, geometric_mean, unpaired
from moebench.compare.measured import Series
from moebench.compare.verdict import classify, judge, pairs_needed, row_alpha, status_verdict
from moebench.results.records import Outcome, Rule

NOT_MEASURED = "not measured yet"  # the reason of a row without a record


@dataclass(frozen=True)
class Method:
    """How the two sides' replicates came about."""

    rule: Rule
    paired: bool  # they took turns, replicate by replicate
    obstacle: str | None = None  # why no interval could be trusted
    runs: tuple[int, int] = (0, 0)  # of each side, with kernel cases, if they are unpaired


@dataclass(frozen=True)
class Comparison:
    verdict: str
    reason: str | None = None  # None for an unresolved row that only more pairs would help: see `all_ratios`
    base_values: Sequence[float] = ()  # those behind the verdict
    pr_values: Sequence[float] = ()
    change: Change | None = None
    pairs: int = 0  # behind the change
    pairs_needed: int | None = None  # to settle it, if the planned ones did not
    all_ratios: Sequence[float] = ()  # logarithms, of every pair

    def overruled(self, verdict: str, reason: str) -> "Comparison":
        return Comparison(verdict, reason, self.base_values, self.pr_values)

    def to_row(self) -> dict[str, Any]:
        low, high = (self.change and self.change.bounds) or (None, None)
        base, pr = (geometric_mean(values) if values else None for values in (self.base_values, self.pr_values))
        row = {"base": base, "pr": pr, "delta": self.change and self.change.delta, "low": low, "high": high}
        return row | {"verdict": self.verdict, "reason": self.reason, "pairs": self.pairs}


def compare(base: Series, pr: Series, method: Method) -> Comparison:
    old, new, rule = list(base.values.values()), list(pr.values.values()), method.rule
    if forced := _forced(base, pr):
        return Comparison(*forced, old, new)
    ratios, reason, needed = list[float](), None, None
    if not method.paired:
        change = unpaired(old, new, row_alpha(rule))
        one, several = ("launch", "launches") if base.is_served else ("run", "runs")
        verdict, pairs = classify(change, rule.margin), min(len(old), len(new))
        if change.bounds is None:
            reason = f"one {one} cannot show its own noise: give each side several, or use moebench ab"
        elif verdict == "unresolved":
            reason = f"the {several} differ too much among themselves: add more, or use moebench ab"
    elif both := [index for index in base.values if index in pr.values]:
        ratios = [math.log(pr.values[index] / base.values[index]) for index in both]
        autotuned = any(side.outcome and side.outcome.autotuned for side in (base, pr))
        verdict, change, pairs = judge(ratios, rule, autotuned)
        old, new = ([side.values[index] for index in both[:pairs]] for side in (base, pr))
        needed = pairs_needed(ratios, rule) if verdict == "unresolved" and pairs >= max(2, rule.looks[-1]) else None
    else:
        return Comparison("unresolved", "no replicate has both sides", old, new)
    if method.obstacle:
        verdict, reason, change, needed = "unresolved", method.obstacle, Change(change.log_ratio), None
    return Comparison(verdict, reason, old, new, change, pairs, needed, ratios)


def _forced(base: Series, pr: Series) -> tuple[str, str | None] | None:
    """The verdict and its reason, where the times have no say."""
    unmeasured = [side.status is None for side in (base, pr)]
    if base.has_case and pr.has_case and (all if base.is_served else any)(unmeasured):
        return "unresolved", NOT_MEASURED
    verdict = status_verdict(base.status, pr.status)
    if verdict is None:
        return ("skipped", lack) if (lack := base.lack or pr.lack) else None
    if verdict == "unmatched":
        return verdict, f"only the {'base' if base.status or not pr.has_case else 'PR'} has this case"
    sides = (("PR", pr.outcome), ("base", base.outcome))
    failed = {name: _failure_text(outcome) for name, outcome in sides if outcome and outcome.status != "ok"}
    if failed.get("PR") == failed.get("base") and pr.outcome and (base.is_served or verdict == "skipped"):
        return verdict, f"each side {failed['PR']}" if base.is_served else pr.outcome.reason
    return verdict, "; ".join(f"{name} {text}" for name, text in failed.items())


def _failure_text(outcome: Outcome) -> str:
    what = {"wrong": "is wrong", "timeout": "timed out", "skipped": "skips it"}.get(outcome.status, outcome.status)
    where = f" ({outcome.phase})" if outcome.phase and outcome.status != "skipped" else ""
    return f"{what}{where}: {outcome.reason}"
