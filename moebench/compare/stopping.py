"""The stopping rules that the runner is handed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moebench.compare.comparison import Method, compare
from moebench.compare.interval import deviation, mean
from moebench.compare.launches import Launches
from moebench.compare.measured import Measured
from moebench.compare.settling import wants_launches
from moebench.results.records import BASE, PR, Header, Record, Rule, Sample

STEADY_SAMPLES, DRIFTING_SAMPLES = 4, 16  # per side: 2 and 8 ABBA blocks
DRIFT = 0.003  # relative deviation between samples
NEGLIGIBLE = 1 / 6  # of the margin: a pair has enough samples once each side's standard error is less
SINGLE_SAMPLES = 6
SLOW_CALL_US = 50_000  # calls this long are their own average, and more of them would only run into the timeout
FEWEST_FIRST_TOKENS, MOST_FIRST_TOKENS = 8, 200  # turns of a launch, with requests for one token
FIRST_TOKEN_SECONDS, FIRST_TOKEN_SHARE = 8.0, 4  # of a launch: in all, and as a multiple of its timed requests' time


@dataclass(frozen=True)
class Sequential:
    """For a kernel case: goes on to the next look while its row is unresolved."""

    rule: Rule | None  # without one there is a single replicate, as in `run`

    def replicates_wanted(self, records: Sequence[Record]) -> int:
        if self.rule is None or (records and not self.is_open(list(records), Method(self.rule, True))):
            return 1
        pairs = len({record.replicate for record in records})
        return next((look for look in self.rule.looks if look > pairs), 1)

    def is_open(self, records: list[Record], method: Method) -> bool:
        base, pr = (Measured.stored({}, records, side).series("time_us") for side in (BASE, PR))
        result = compare(base, pr, method)
        return result.verdict == "unresolved" and result.change is not None

    def wants_samples(self, samples: Sequence[Sequence[Sample]]) -> bool:
        """Looks only at each side's own spread, never at their difference, so it cannot bias the ratio."""
        sides = [[sample["time_us"] for sample in side] for side in samples]
        if any(side and min(side) > SLOW_CALL_US for side in sides):
            return False
        if self.rule is None:
            return any(len(side) < SINGLE_SAMPLES for side in sides)
        if all(len(side) > 1 and _relative_error(side) < NEGLIGIBLE * self.rule.margin for side in sides):
            return False
        return any(
            len(side) < STEADY_SAMPLES or (len(side) < DRIFTING_SAMPLES and deviation(side) > DRIFT * mean(side))
            for side in sides
        )


@dataclass(frozen=True)
class ServingSequential(Sequential):
    cases: int = 1  # that share the details' error
    fewest_launches: int = 0

    def is_open(self, records: list[Record], method: Method) -> bool:
        base, pr = (Launches.stored({}, records, side) for side in (BASE, PR))
        if len(method.rule.looks) == 1 or len(base.replicates) < self.fewest_launches:  # a number was asked for
            return base.status == pr.status == "ok"
        return wants_launches(base, pr, method, self.cases)

    def wants_samples(self, samples: Sequence[Sequence[Sample]]) -> bool:
        """The timed requests, then requests for one token until a launch's own noise no longer matters."""
        return any(map(self._lacks_first_tokens, samples))

    def _lacks_first_tokens(self, side: Sequence[Sample]) -> bool:
        times = [sample["first_token_ms"] for sample in side if "first_token_ms" in sample]
        if len(times) < 2 or self.rule is None:
            return True
        spent = math.fsum(sample["seconds"] for sample in side if "first_token_ms" in sample)
        timed = math.fsum(sample["seconds"] for sample in side) - spent
        if len(times) < FEWEST_FIRST_TOKENS:
            return spent < FIRST_TOKEN_SHARE * timed
        if len(times) >= MOST_FIRST_TOKENS or spent > min(FIRST_TOKEN_SECONDS, FIRST_TOKEN_SHARE * timed):
            return False
        return _relative_error(times) > self.rule.margin / 4


def _relative_error(times: Sequence[float]) -> float:
    """The standard error of their mean, as a share of it."""
    return deviation(times) / math.sqrt(len(times)) / mean(times)


def stopping_rules(header: Header, fewest_launches: int = 0) -> dict[str, Sequential]:
    """By case. Going on to a later look adds no error, since each look has its part whether it is reached or not."""
    served = sum(case.kind == "serving" for case in header.cases)
    served *= 1 if served == len(header.cases) else 2  # kernel cases take half of the details' error
    rules = {case.name: (case.kind, header.rule_of(case)) for case in header.cases}
    return {
        name: ServingSequential(rule, served, fewest_launches) if kind == "serving" else Sequential(rule)
        for name, (kind, rule) in rules.items()
    }
