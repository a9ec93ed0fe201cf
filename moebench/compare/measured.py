"""One case on one side, read from its records. A replicate gives one number a metric, however many samples it took."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from moebench.results.records import Outcome, Record
from moebench.specs import Keys

NOTHING_TO_TIME = "correct on both sides, with nothing to time"


@dataclass(frozen=True)
class Series:
    """One metric of one case on one side."""

    has_case: bool
    outcome: Outcome | None  # the one that decides the side's status
    values: Mapping[int, float]  # by replicate
    lack: str | None = None  # why a side that is `ok` cannot be judged on this metric
    is_served: bool = False  # rows without times are worded a little differently for servers

    @property
    def status(self) -> str | None:
        return self.outcome.status if self.outcome else None


@dataclass
class Measured:
    """Of a kernel case. A serving case adds to it."""

    metrics: ClassVar[Sequence[str]] = ("time_us",)
    keys: Keys | None = None  # None if the side lacks the case
    replicates: dict[int, Outcome] = field(default_factory=dict)  # in order
    records: list[Record] = field(default_factory=list)

    @classmethod
    def stored(cls, keys: Keys | None, records: list[Record], side: str) -> Self:
        """A replicate that was stored twice counts once."""
        first = {record.replicate: record for record in reversed(records)}
        return cls(keys, {n: first[n].sides[side] for n in sorted(first) if side in first[n].sides}, records)

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        """From runs that were made apart."""
        outcomes = (outcome for part in parts for outcome in part.outcomes)
        return cls(parts[0].keys if parts else None, dict(enumerate(outcomes)), [r for p in parts for r in p.records])

    def __post_init__(self) -> None:
        self.outcomes = list(self.replicates.values())
        # One failure in any replicate fails the side: a kernel that is right most of the time is wrong.
        failures = (outcome for outcome in self.outcomes if outcome.status != "ok")
        self.outcome = next(failures, self.outcomes[0] if self.outcomes else None)
        self.status = self.outcome.status if self.outcome else None

    def key(self, name: str) -> Any:
        return (self.keys or {}).get(name)

    def series(self, metric: str) -> Series:
        sound = self.replicates.items() if self.status == "ok" else ()
        times = {index: statistics.median(outcome.samples_us) for index, outcome in sound if outcome.samples_us}
        return Series(self.keys is not None, self.outcome, times, None if times else NOTHING_TO_TIME)


def agreed_keys(names: Iterable[str], sides: Iterable[Measured]) -> dict[str, Any]:
    """A key that differs between the sides is null."""
    first, *others = [side.keys for side in sides if side.keys] or [{}]
    others = [other for other in others if other != first]
    return {name: first.get(name) if all(o.get(name) == first.get(name) for o in others) else None for name in names}


def gpus_of(*sides: Measured) -> list[str] | None:
    return sorted({record.card for side in sides for record in side.records if record.card}) or None
