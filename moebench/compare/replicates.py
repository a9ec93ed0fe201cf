"""Reads one case's records. A replicate gives one number a side, however many samples it took."""

import math
import statistics
from collections.abc import Sequence

from moebench.results.records import BASE, PR, Outcome, Record


def outcomes(records: Sequence[Record], side: str) -> list[Outcome]:
    return [record.sides[side] for record in in_order(records) if side in record.sides]


def deciding(side_outcomes: Sequence[Outcome]) -> Outcome | None:
    """One failure in any replicate fails the side: a kernel that is right most of the time is wrong."""
    failures = (outcome for outcome in side_outcomes if outcome.status != "ok")
    return next(failures, side_outcomes[0] if side_outcomes else None)


def time_of(outcome: Outcome) -> float | None:
    return statistics.median(outcome.samples_us) if outcome.status == "ok" and outcome.samples_us else None


def paired_times(records: Sequence[Record]) -> list[tuple[float, float]]:
    pairs = (
        (time_of(record.sides[BASE]), time_of(record.sides[PR]))
        for record in in_order(records)
        if BASE in record.sides and PR in record.sides
    )
    return [(base, pr) for base, pr in pairs if base and pr]


def log_ratios(pairs: Sequence[tuple[float, float]]) -> list[float]:
    return [math.log(pr / base) for base, pr in pairs]


def in_order(records: Sequence[Record]) -> list[Record]:
    """A replicate that was stored twice counts once."""
    first = {record.replicate: record for record in reversed(records)}
    return [first[replicate] for replicate in sorted(first)]
