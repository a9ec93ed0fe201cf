"""From a change and its interval to a verdict."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from moebench.compare.interval import Change, deviation, half_width, mean, paired
from moebench.results.records import EarlyLooks, Rule

DEFAULT_LOOKS, SERVING_LOOKS = (8, 16, 24), (6, 12, 18)
# A process's luck can be 15%, and a few pairs can all have the same luck. So a smaller change waits for a full look.
EARLY_LOOKS = EarlyLooks(pairs=(3, 4, 5, 6, 7), share=0.05, least_change=0.2)
_PAIR_COUNTS = (*range(2, 32), *range(32, 100, 4), *range(100, 1001, 50))


class Judgement(NamedTuple):
    verdict: str
    change: Change
    pairs: int  # behind the change; pairs past the last look that was reached do not count


def classify(change: Change, margin: float) -> str:
    if bounds := change.bounds:
        low, high = bounds
        if low > 0 and change.delta > margin:
            return "slower"
        if high < 0 and change.delta < -margin:
            return "faster"
        if -margin < low and high < margin:
            return "same"
    return "unresolved"


def row_alpha(rule: Rule) -> float:
    """Bonferroni's split, which holds however the rows and looks depend on each other."""
    return rule.alpha * (1 - rule.early.share if rule.early else 1) / (len(rule.looks) * max(rule.rows, 1))


def judge(log_ratios: Sequence[float], rule: Rule, autotuned: bool = False) -> Judgement:
    """The first full look that resolves the row settles it. Before any, only the latest early look counts.

    An `autotuned` row gets no early look: each process draws a config, and a few can draw alike by chance.
    """
    alpha, reached = row_alpha(rule), [look for look in rule.looks if look <= len(log_ratios)]
    for look in reached:
        change = paired(log_ratios[:look], alpha)
        if (verdict := classify(change, rule.margin)) != "unresolved" or look == reached[-1]:
            return Judgement(verdict, change, look)
    early = None if autotuned else _judge_early(log_ratios, rule)
    return early or Judgement("unresolved", paired(log_ratios, alpha), len(log_ratios))


def _judge_early(log_ratios: Sequence[float], rule: Rule) -> Judgement | None:
    """The change must be large, and known to within half of its size."""
    if not (rule.early and len(log_ratios) in rule.early.pairs):
        return None
    change = paired(log_ratios, rule.alpha * rule.early.share / (len(rule.early.pairs) * max(rule.rows, 1)))
    width = math.inf if change.half_width is None else change.half_width
    least = max(math.log1p(rule.early.least_change), 2 * width, 2 * rule.margin)
    verdict = classify(change, rule.margin) if abs(change.log_ratio) >= least else None
    return Judgement(verdict, change, len(log_ratios)) if verdict in ("slower", "faster") else None


def pairs_needed(log_ratios: Sequence[float], rule: Rule) -> int | None:
    """How many would resolve the row if its estimate and noise held. None if no practical number would."""
    if len(log_ratios) < 2:
        return rule.looks[0]
    centre, spread, alpha = mean(log_ratios), deviation(log_ratios), row_alpha(rule)

    def resolves(pairs: int) -> bool:
        return classify(Change(centre, half_width(spread, pairs, alpha)), rule.margin) != "unresolved"

    # More pairs only narrow the interval, so a row that is resolved stays so.
    place = bisect_left(_PAIR_COUNTS, True, lo=bisect_right(_PAIR_COUNTS, len(log_ratios)), key=resolves)
    if place == len(_PAIR_COUNTS):
        return None
    return next((look for look in rule.looks if look >= _PAIR_COUNTS[place]), _PAIR_COUNTS[place])


def status_verdict(base: str | None, pr: str | None) -> str | None:
    """The verdict that the sides' statuses force. None when both are `ok`, and the times decide."""
    if base is None or pr is None:
        return "unmatched"
    if base == "ok":
        return None if pr == "ok" else "broke"
    if pr == "ok":
        return "fixed"
    return "skipped" if base == pr == "skipped" else "failed"
