"""The stopping rules that the runner is handed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moebench.compare.interval import deviation, mean
from moebench.compare.replicates import in_order, log_ratios, paired_times
from moebench.compare.verdict import judge
from moebench.results.records import Record, Rule

STEADY_SAMPLES, DRIFTING_SAMPLES = 4, 16  # per side: 2 and 8 ABBA blocks
DRIFT = 0.003  # relative deviation between samples
SINGLE_SAMPLES = 6
SLOW_CALL_US = 50_000  # calls this long are their own average, and more of them would only run into the timeout


class SingleReplicate:
    """For `run`."""

    def replicates_wanted(self, records: Sequence[Record]) -> int:
        return 1

    def wants_samples(self, samples: Mapping[str, Sequence[float]]) -> bool:
        return any(len(side) < SINGLE_SAMPLES and not _slow(side) for side in samples.values())


@dataclass(frozen=True)
class Sequential:
    """For `ab`: goes on to the next look while the row is unresolved."""

    rule: Rule

    def replicates_wanted(self, records: Sequence[Record]) -> int:
        pairs = paired_times(records)
        if len(pairs) < len(in_order(records)):
            return 1  # a side failed, or there is nothing to time
        if pairs and judge(log_ratios(pairs), self.rule).verdict != "unresolved":
            return 1
        return next((look for look in self.rule.looks if look > len(pairs)), 1)

    def wants_samples(self, samples: Mapping[str, Sequence[float]]) -> bool:
        """Looks only at each side's own spread, never at their difference, so it cannot bias the ratio."""
        if any(_slow(side) for side in samples.values()):
            return False
        return any(
            len(side) < STEADY_SAMPLES or (len(side) < DRIFTING_SAMPLES and deviation(side) > DRIFT * mean(side))
            for side in samples.values()
        )


def _slow(samples: Sequence[float]) -> bool:
    return bool(samples) and min(samples) > SLOW_CALL_US


def stopping_rule(rule: Rule | None) -> SingleReplicate | Sequential:
    return Sequential(rule) if rule else SingleReplicate()
