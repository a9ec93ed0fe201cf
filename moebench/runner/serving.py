"""Measures serving cases. A replicate is one launch of each side's server, and the sides take turns."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass

from moebench.errors import InputError
from moebench.results.records import Outcome, Record, Telemetry
from moebench.runner.ledger import Ledger, Progress
from moebench.runner.serving_plan import Job
from moebench.runner.serving_turn import take_turn
from moebench.runner.side import Side
from moebench.runner.telemetry import Monitor
from moebench.runner.wave import TIMED_SIDES

Group = dict[str, dict[str, Job]]  # cases that share their launches: by name, then by side


def launches_of(cases: dict[str, dict[str, Job]]) -> list[Group]:
    groups: dict[tuple[object, ...], Group] = {}
    for name, jobs in cases.items():
        groups.setdefault(tuple((side, job.spec) for side, job in jobs.items()), {})[name] = jobs
    return list(groups.values())


def launches_left(names: Iterable[str], ledger: Ledger) -> int:
    return sum(_lacks(name, index, ledger) for name in names for index in _replicates(ledger))


def _replicates(ledger: Ledger) -> range:
    rule = ledger.run.header.serving_rule
    return range(rule.looks[-1] if rule else 1)


def _lacks(name: str, index: int, ledger: Ledger) -> bool:
    records = ledger.records(name)
    statuses = {own.status for record in records for side, own in record.sides.items() if side in TIMED_SIDES}
    return statuses <= {"ok"} and all(record.replicate != index for record in records)


@dataclass
class ServingSchedule:
    sides: list[Side]
    ledger: Ledger
    progress: Progress
    monitor: Monitor | None

    def measure(self, groups: list[Group]) -> None:
        """Every group gets a pair before any gets another, so that a short budget is spread over the table."""
        self.progress.plan(launches_left((name for group in groups for name in group), self.ledger))
        for index in _replicates(self.ledger):
            for group in groups:
                open_cases = {name: jobs for name, jobs in group.items() if _lacks(name, index, self.ledger)}
                if open_cases and (index == 0 or self._seconds(open_cases) < self.ledger.seconds_left):
                    self._measure_pair(open_cases, index)

    def _seconds(self, cases: Group) -> float:
        """What the latest pair took."""
        return sum(record.seconds for name in cases for record in self.ledger.records(name)[-1:])

    def _measure_pair(self, cases: Group, index: int) -> None:
        first, began = next(iter(cases.values())), time.monotonic()
        sides = [side for side in self.sides if side.name in first and (index == 0 or side.name in TIMED_SIDES)]
        outcomes: dict[str, dict[str, Outcome]] = {}
        salt, urls, others = secrets.token_hex(8), set(), 0
        for side in reversed(sides) if index % 2 else sides:
            spec = first[side.name].spec
            if not spec.is_url:
                others = max(others, len(self.monitor.process_ids() or []) if self.monitor else 0)
            elif spec.server in urls:  # one server for both sides must not answer the second from its cache
                salt = secrets.token_hex(8)
            urls.add(spec.server)
            jobs = {name: by_side[side.name] for name, by_side in cases.items()}
            outcomes[side.name] = take_turn(side, jobs, salt, self.progress, self.ledger.under_way)
            for name, outcome in outcomes[side.name].items():
                self._check_program(name, side, outcome)
        for name in cases:
            record = Record(
                case=name,
                replicate=index,
                sides={side.name: outcomes[side.name][name] for side in sides},
                telemetry=Telemetry(other_processes=others) if others else None,
                seconds=round((time.monotonic() - began) / len(cases), 3),
            )
            self.ledger.keep(record)
            self.progress.recorded(record)

    def _check_program(self, name: str, side: Side, outcome: Outcome) -> None:
        """Its id covers a file's time stamp, which means nothing on another node. The ledger compares contents."""
        for record in (record for record in self.ledger.records(name) if side.name in record.sides):
            before, now = record.sides[side.name].serving, outcome.serving
            comparable = side.mirror is None or (record.card is not None and record.card == self.ledger.card)
            if before and now and comparable and before.program_id != now.program_id:
                raise InputError(
                    f"the server of the {side.name} side ({now.program}) changed since the first launch of "
                    f"'{name}'. Undo the change, or start a new run without --resume."
                )
