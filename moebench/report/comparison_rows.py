"""The rows of a comparison: of the two sides of an `ab` run, or of two sets of stored runs."""

from collections.abc import Sequence
from typing import Any

from moebench.compare.differences import case_differences
from moebench.compare.interval import Change, geometric_mean, mean, unpaired
from moebench.compare.replicates import deciding, log_ratios, outcomes, paired_times, time_of
from moebench.compare.verdict import classify, judge, pairs_needed, status_verdict
from moebench.report.cards import cards_of
from moebench.report.document import NOT_MEASURED, Row
from moebench.report.run_rows import case_keys, condition_notes, floor_us, launches_of
from moebench.results.records import BASE, PR, CaseRecord, Header, Outcome, Record, Roofline, Rule

NOTHING_TO_TIME = "correct on both sides, with nothing to time"


class Measured:
    """One case on one side. `settings` is None if the side lacks the case."""

    def __init__(self, settings: dict[str, Any] | None, outcomes: list[Outcome], records: list[Record]) -> None:
        self.settings, self.outcomes, self.records = settings, outcomes, records
        self.outcome = deciding(outcomes)
        self.status = self.outcome.status if self.outcome else None
        self.times = list(filter(None, map(time_of, outcomes))) if self.status == "ok" else []


def interleaved_row(case: CaseRecord, records: list[Record], header: Header, rule: Rule) -> tuple[Row, list[float]]:
    """The row, and the log ratios behind its estimate."""
    base, pr = (Measured(case.sides.get(side), outcomes(records, side), records) for side in (BASE, PR))
    row = _statuses(case.name, case.kind, base, pr, header.roofline)
    for side in (side for side in header.sides if side.name not in (BASE, PR)):
        outcome = deciding(outcomes(records, side.name))
        row["also"][side.ref] = {"status": outcome and outcome.status, "reason": outcome and outcome.reason}
    if row["verdict"] is not None:
        return row, []
    whole = len(base.times) == len(pr.times) == len(records)
    pairs = list(zip(base.times, pr.times, strict=True)) if whole else paired_times(records)
    if not pairs:
        return row | {"verdict": "unresolved", "reason": "no replicate has both sides"}, []
    ratios = log_ratios(pairs)
    judgement = judge(ratios, rule)
    row |= change_keys(judgement.change) | {"verdict": judgement.verdict, "pairs": judgement.pairs}
    if not (whole and judgement.pairs == len(pairs)):
        row["base"], row["pr"] = (geometric_mean(times) for times in zip(*pairs[: judgement.pairs], strict=True))
    if judgement.verdict == "unresolved":
        row["reason"] = _what_it_would_take(ratios, records, rule)
    return row, ratios[: judgement.pairs]


def separate_row(name: str, base: Measured, pr: Measured, rule: Rule, obstacle: str | None) -> Row:
    """Each stored run is one replicate. `obstacle` says why no interval could be trusted, if so."""
    row = _statuses(name, "kernel", base, pr, None)
    if row["verdict"] is None:
        change = unpaired(base.times, pr.times, rule.alpha / rule.rows)
        change = Change(change.log_ratio) if obstacle else change
        row |= change_keys(change) | {"verdict": classify(change, rule.margin)}
        row["pairs"] = min(len(base.times), len(pr.times))
        if change.bounds is None:
            row["reason"] = obstacle or "one run cannot show its own noise: give each side several, or use moebench ab"
        elif row["verdict"] == "unresolved":
            row["reason"] = "the runs differ too much among themselves: add more, or use moebench ab"
    return row


def _statuses(case: str, kind: str, base: Measured, pr: Measured, roofline: Roofline | None) -> Row:
    """The row as far as statuses decide it. Its verdict is None if the times must."""
    verdict, reason = status_verdict(base.status, pr.status), None
    failed = [(name, side.outcome) for name, side in (("PR", pr), ("base", base)) if side.status not in ("ok", None)]
    if base.settings and pr.settings and None in (base.status, pr.status):
        verdict, reason = "unresolved", NOT_MEASURED
    elif verdict == "unmatched":
        reason = f"only the {'base' if base.settings else 'PR'} has this case"
    elif verdict is None and not (base.times and pr.times):
        verdict, reason = "skipped", NOTHING_TO_TIME
    elif verdict == "skipped" and base.outcome and pr.outcome and base.outcome.reason == pr.outcome.reason:
        reason = base.outcome.reason
    elif failed:
        reason = "; ".join(f"{name} {failure_text(outcome)}" for name, outcome in failed if outcome)
    first = [side.outcomes[0] if side.outcomes else None for side in (base, pr)]
    floors = {floor_us(outcome, roofline) for outcome in first} - {None}
    records = base.records if base.records is pr.records else [*base.records, *pr.records]
    return case_keys(case, kind, [side.settings for side in (base, pr) if side.settings] or [{}]) | {
        "metric": "time_us",
        "base": geometric_mean(base.times) if base.times else None,
        "pr": geometric_mean(pr.times) if pr.times else None,
        **dict.fromkeys(("delta", "low", "high")),
        "verdict": verdict,
        "reason": reason,
        "pairs": 0,
        "base_status": base.status,
        "pr_status": pr.status,
        "also": {},
        "cards": cards_of(records),
        "log": next((outcome.log for _, outcome in failed if outcome and outcome.log), None),
        "floor_us": floors.pop() if len(floors) == 1 else None,
        "base_launches": launches_of(first[0]),
        "pr_launches": launches_of(first[1]),
        "differences": list(case_differences(base.outcomes, pr.outcomes)),
        "notes": [
            *dict.fromkeys(f"declares: {outcome.declared}" for outcome in first if outcome and outcome.declared),
            *condition_notes(records, [*base.outcomes, *pr.outcomes]),
        ],
    }


def failure_text(outcome: Outcome) -> str:
    what = {"wrong": "is wrong", "timeout": "timed out", "skipped": "skips it"}.get(outcome.status, outcome.status)
    where = f" ({outcome.phase})" if outcome.phase and outcome.status != "skipped" else ""
    return f"{what}{where}: {outcome.reason}"


def change_keys(change: Change) -> Row:
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high}


def _what_it_would_take(ratios: Sequence[float], records: Sequence[Record], rule: Rule) -> str:
    needed = pairs_needed(ratios, rule)
    if needed is None:
        return "too noisy, or too near the margin, for 1,000 pairs to settle: try another --margin"
    resumable = needed <= rule.looks[-1]  # other looks need a new run, which starts from no pair
    to_measure = needed - len(ratios) if resumable else needed
    seconds = to_measure * mean([record.seconds + record.start_seconds for record in records])
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    remedy = "repeat the command with --resume" if resumable else f"run again with --looks {needed}"
    cost = f"some {duration} {'more' if resumable else 'in all'} for this row alone"
    return f"{len(ratios)} of about {needed} pairs needed, {cost}: {remedy}"
