"""What has been measured, what is still wanted, and the one door through which records enter a run."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from moebench.results.records import Record
from moebench.results.store import Run
from moebench.runner.resume import CodeWatch

UnderWay = Callable[[list[str]], None]  # is told of cases before their code runs


class StoppingRule(Protocol):
    def replicates_wanted(self, records: Sequence[Record]) -> int:
        """How many a case should have before the rule is asked again."""

    def wants_samples(self, samples: Mapping[str, Sequence[float]]) -> bool:
        """Whether a replicate needs another block, given each side's samples so far."""


class Progress(Protocol):
    def say(self, text: str) -> None: ...
    def plan(self, replicates: int) -> None: ...
    def working_on(self, text: str) -> None: ...
    def recorded(self, record: Record) -> None: ...


class Ledger:
    def __init__(
        self, run: Run, store: Callable[[Record], None], rule: StoppingRule, seconds: float = math.inf
    ) -> None:
        """`store` keeps a record and adds it to `run`. `seconds` is what is left of the budget."""
        self.run, self.rule, self._store = run, rule, store
        self.card: str | None = None  # the name that new records get, unless they have one
        self.under_way: UnderWay = lambda _: None
        self._deadline = time.monotonic() + seconds
        self._code = CodeWatch(record for records in run.records.values() for record in records)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def records(self, case: str) -> list[Record]:
        return self.run.records.get(case, [])

    def missing(self, case: str) -> list[int]:
        """The replicates that a kernel case lacks for its next look. The first, the check, ignores the budget."""
        records = self.records(case)
        wanted = self.rule.replicates_wanted(records) if self.seconds_left > 0 else 1
        return sorted(set(range(wanted)) - {record.replicate for record in records})

    def keep(self, record: Record) -> None:
        assert all(earlier.replicate != record.replicate for earlier in self.records(record.case))
        self._code.check(record)
        record.card = record.card or self.card
        self._store(record)
