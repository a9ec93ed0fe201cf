"""What has been measured and what is still wanted. Every record enters a run through here."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from moebench.results.records import Record, Sample
from moebench.results.store import Run
from moebench.runner.resume import CodeWatch
from moebench.scenario.case import Case


class StoppingRule(Protocol):
    def replicates_wanted(self, records: Sequence[Record]) -> int:
        """How many a case should have before the rule is asked again."""

    def wants_samples(self, samples: Sequence[Sequence[Sample]]) -> bool:
        """Whether a replicate needs another block of turns, given each side's samples so far."""


class Progress(Protocol):
    def say(self, text: str) -> None: ...
    def plan(self, replicates: int) -> None: ...
    def working_on(self, text: str) -> None: ...
    def recorded(self, record: Record) -> None: ...

    def under_way(self, cases: list[str]) -> None:
        """Is told of cases before their code runs, so that it is known what a GPU was doing if it is lost."""


class RunState:
    def __init__(
        self,
        run: Run,
        store: Callable[[Record], None],
        rules: Mapping[str, StoppingRule],
        progress: Progress,
        seconds: float = math.inf,
    ) -> None:
        """`store` keeps a record and adds it to `run`. `rules` are by case. `seconds` is what is left of the budget."""
        self.run, self.rules, self.progress, self._store = run, rules, progress, store
        self.gpu_id: str | None = None  # that new records get, unless they have one
        self._deadline = time.monotonic() + seconds
        self._code = CodeWatch(record for records in run.records.values() for record in records)
        self._wanted: dict[str, int] = {}
        self._to_retry: dict[str, set[int]] = {}  # replicates, by case

    def retry_timeouts(self) -> None:
        """For a resumed run. A timeout stays in the run until its replicate has been measured again."""
        for case, records in self.run.records.items():
            self._to_retry[case] = {record.replicate for record in records if record.only_timed_out}

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def records(self, case: str) -> list[Record]:
        to_retry = self._to_retry.get(case, ())
        return [own for own in self.run.records.get(case, []) if own.evaluations or own.replicate not in to_retry]

    def missing(self, case: str) -> list[int]:
        """The replicates that a case lacks for its next look. The first, the check, ignores the budget."""
        timed = [record for record in self.records(case) if not record.evaluations]
        if case not in self._wanted:
            self._wanted[case] = self.rules[case].replicates_wanted(timed)
        wanted = {*range(self._wanted[case]), *self._to_retry.get(case, ())} if self.seconds_left > 0 else {0}
        return sorted(wanted - {record.replicate for record in timed})

    def missing_in(self, cases: Iterable[Case]) -> list[int]:
        return sorted({index for case in cases for index in self.missing(case.name)})

    def plan(self, cases: Iterable[Case]) -> None:
        self.progress.plan(sum(len(self.missing(case.name)) for case in cases))

    def keep(self, record: Record) -> None:
        timed = (earlier.replicate for earlier in self.records(record.case) if earlier.sides)
        assert not record.sides or record.replicate not in timed
        self._code.check(record)
        record.card = record.card or self.gpu_id
        if record.sides and record.replicate in self._to_retry.get(record.case, ()):
            record.retry = True
            self._to_retry[record.case].remove(record.replicate)
        self._store(record)
        self._wanted.pop(record.case, None)
        if record.sides:
            self.progress.recorded(record)
