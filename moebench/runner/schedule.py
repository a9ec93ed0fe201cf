"""Decides which workers to start for the kernel cases that are still open, and in which order to measure them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from moebench.errors import JobError
from moebench.results.records import Outcome, Record
from moebench.runner import sizing
from moebench.runner.grouping import Lane, lanes_of
from moebench.runner.ledger import Ledger, Progress
from moebench.runner.machine import Machine
from moebench.runner.pacing import Pacer
from moebench.runner.process import WorkerProcess
from moebench.runner.seat import Seat
from moebench.runner.side import Side
from moebench.runner.warm import Hangs, warm_caches
from moebench.runner.wave import TIMED_SIDES, Crew, Crowded, Wave
from moebench.scenario.plan import Planned


@dataclass
class Schedule:
    sides: list[Side]
    machine: Machine
    pacer: Pacer
    sketches: str | None = None  # a scratch folder through which workers share references
    spare: dict[str, WorkerProcess] = field(default_factory=dict)  # started, and not yet given a backend
    _hangs: Hangs = field(default_factory=dict)
    _most_pairs: float = math.inf
    _scouted: set[str] = field(default_factory=set)  # cases whose reference is shared, and that no autotuner serves

    def measure_round(self, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
        """A crowded device ends a lane early; the next round takes up what is left."""
        self._ledger, self._progress = ledger, progress
        cases = [self._fitted(case) for case in cases]
        for case in cases:
            self._record_if_impossible(case)
        for lane in lanes_of((case for case in cases if ledger.missing(case.name)), self.sides):
            self._measure_lane(lane)

    def _measure_lane(self, lane: Lane) -> None:
        if not any(self._ledger.records(case.name) for case in lane.cases):
            sides = self._sides_of(lane, 0)
            self._hangs |= warm_caches(lane, sides, self.machine, self._progress.say, self._ledger.under_way)
        for indices in self._waves(lane, sorted(self._missing(lane))):
            needed = self._missing(lane)
            try:
                if indices := [index for index in indices if index in needed]:
                    self._run_wave(lane, indices)
            except Crowded:
                self._most_pairs = max(1, len(indices) // 2)
                self._progress.say(f"The device is crowded; going on with {self._most_pairs} replicates at a time")
                return

    def _waves(self, lane: Lane, wanted: list[int]) -> Iterator[list[int]]:
        workers = sizing.most_workers(
            (own.settings for case in lane.cases for own in case.sides.values()), self.machine
        )
        pairs = min(self._most_pairs, max(1, workers // len(self._sides_of(lane, 1))))
        size = math.ceil(len(wanted) / math.ceil(len(wanted) / pairs)) if wanted else 1
        return (wanted[start : start + size] for start in range(0, len(wanted), size))

    def _run_wave(self, lane: Lane, indices: list[int]) -> None:
        replicates = {
            index: [
                Seat(side, lane.backends[side.name], self.machine, self._start, leads=index == 0)
                for side in self._sides_of(lane, index)
            ]
            for index in indices
        }
        for seat in replicates.get(0, []):  # a failure in the first replicate makes the others moot
            seat.known_failures = {case: facts for (case, side), facts in self._hangs.items() if side == seat.side.name}
        with Crew([seat for pair in replicates.values() for seat in pair]) as crew:
            wave = Wave(crew, self._ledger.rule, self.pacer, self.sketches)
            for group in lane.groups:
                for case in group:
                    missing = self._ledger.missing(case.name)
                    if needed := {index: pair for index, pair in replicates.items() if index in missing}:
                        self._progress.working_on(case.name)
                        self._ledger.under_way([case.name])
                        for record in wave.measure(case, group, needed, scout_first=case.name not in self._scouted):
                            self._keep(record)

    def _missing(self, lane: Lane) -> set[int]:
        return {index for case in lane.cases for index in self._ledger.missing(case.name)}

    def _sides_of(self, lane: Lane, replicate: int) -> list[Side]:
        """A side that gives only a status sits in the first replicate alone."""
        present = [side for side in self.sides if side.name in lane.backends]
        return [side for side in present if replicate == 0 or side.name in TIMED_SIDES]

    def _start(self, side: Side) -> WorkerProcess:
        worker = self.spare.pop(side.name, None)
        return worker if worker and worker.alive else WorkerProcess(side)

    def _fitted(self, case: Planned) -> Planned:
        """Memory is every side's lack, so that it never reads as one side's fault."""
        reasons = (sizing.too_big(own.settings, self.machine, len(case.sides)) for own in case.sides.values())
        reason = next(filter(None, reasons), None)
        return replace(case, sides={name: replace(own, skip=own.skip or reason) for name, own in case.sides.items()})

    def _record_if_impossible(self, case: Planned) -> None:
        if not all(own.skip for own in case.sides.values()):
            return
        outcomes = {name: Outcome(status="skipped", reason=own.skip) for name, own in case.sides.items()}
        if self._ledger.records(case.name):  # it did fit, and its earlier pairs must not turn into a skip
            reason = next(iter(outcomes.values())).reason
            raise JobError(f"cannot go on with '{case.name}': {reason}. Free the device, then use --resume.")
        self._keep(Record(case=case.name, replicate=0, sides=outcomes))

    def _keep(self, record: Record) -> None:
        self._ledger.keep(record)
        if not any(outcome.autotuned for outcome in record.sides.values()):
            self._scouted.add(record.case)
        self._progress.recorded(record)
