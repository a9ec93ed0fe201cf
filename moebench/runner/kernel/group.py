"""Decides which workers to start for the kernel cases that are still open."""

import math
from collections.abc import Callable
from dataclasses import replace
from threading import Semaphore
from weakref import WeakSet

from moebench.errors import JobError
from moebench.host.machine import Machine
from moebench.host.pacing import Pacer
from moebench.host.scratch import scratch_folder
from moebench.host.telemetry import Monitor
from moebench.results.records import Outcome, Record, Sample, Telemetry
from moebench.runner.kernel import sizing
from moebench.runner.kernel.client import WorkerClient
from moebench.runner.kernel.grouping import BackendCases, by_backend
from moebench.runner.kernel.process import WorkerProcess
from moebench.runner.kernel.session import KernelSession
from moebench.runner.kernel.warm import Hangs, warm_caches
from moebench.runner.session import Session, even_batches, sides_in
from moebench.runner.state import RunState
from moebench.scenario.case import Case
from moebench.sides.side import Side


class KernelGroups:
    """What one GPU's groups share, and what they learn from one round to the next."""

    def __init__(
        self,
        sides: list[Side],
        machine: Machine,
        monitor: Monitor | None,
        spare: dict[str, WorkerProcess],
        start: Callable[[Side], WorkerProcess],
    ) -> None:
        self.sides, self.machine, self._spare, self.start_fresh = sides, machine, spare, start
        self.pacer = Pacer(machine.first.gpu, monitor)
        self.reference_cache = scratch_folder() if len(sides) > 1 else None
        self.hangs: Hangs = {}
        self.most_pairs = math.inf
        self.seen: set[str] = set()  # cases whose reference is in the cache

    def of(self, cases: list[Case], state: RunState) -> list["KernelGroup"]:
        """Cases that no side can run get their record here."""
        cases = [self._fitted(case) for case in cases]
        for case in (case for case in cases if all(own.skip for own in case.sides.values())):
            outcomes = {name: Outcome(status="skipped", reason=own.skip) for name, own in case.sides.items()}
            if state.records(case.name):  # it did fit, and its earlier pairs must not turn into a skip
                reason = next(iter(outcomes.values())).reason
                raise JobError(f"cannot go on with '{case.name}': {reason}. Free the device, then use --resume.")
            state.keep(Record(case=case.name, replicate=0, sides=outcomes))
        possible = (case for case in cases if state.missing(case.name))
        return [KernelGroup(self, own, state) for own in by_backend(possible, self.sides)]

    def start(self, side: Side) -> WorkerProcess:
        worker = self._spare.pop(side.name, None)
        return worker if worker and not worker.stopped else self.start_fresh(side)

    def _fitted(self, case: Case) -> Case:
        """Memory is every side's lack, so that it never reads as one side's fault."""
        reasons = (sizing.too_big(own.kernel, self.machine, len(case.sides)) for own in case.sides.values())
        reason = next(filter(None, reasons), None)
        return replace(case, sides={name: replace(own, skip=own.skip or reason) for name, own in case.sides.items()})


class KernelGroup:
    one_at_a_time = False

    def __init__(self, shared: KernelGroups, own: BackendCases, state: RunState) -> None:
        self._shared, self._own, self._state, self.cases = shared, own, state, own.cases
        self._workers = WeakSet[WorkerClient]()  # a finished batch's must be freed, with their pipes

    def batches(self, missing: list[int]) -> list[list[int]]:
        """All that the next look needs."""
        shared, first = self._shared, self.cases[0]
        if not any(self._state.records(case.name) for case in self.cases):
            sides = sides_in(0, first, shared.sides)
            shared.hangs |= warm_caches(self._own, sides, shared.machine, self._state.progress, shared.start_fresh)
        sides = sides_in(1, first, shared.sides)
        pairs = self._own.most_workers(shared.machine) // len(sides)
        batches = even_batches(missing, min(shared.most_pairs, max(1, pairs)))
        workers = len(sides) * max(map(len, batches), default=1)
        self._loading = {
            case.name: Semaphore(
                min(sizing.loads_at_once(s.kernel, shared.machine, workers) for s in case.sides.values())
            )
            for case in self.cases
        }
        return batches

    def new_session(self, side: Side, replicate: int) -> Session:
        shared, first = self._shared, replicate == 0
        worker = WorkerClient(
            side.for_replicate(replicate), self._own.backends[side.name], shared.machine, first, shared.start
        )
        self._workers.add(worker)
        # A failure in the first replicate makes the others moot.
        hangs = {case: outcome for (case, name), outcome in shared.hangs.items() if first and name == side.name}
        return KernelSession(worker, self._own, shared.machine, first, shared.reference_cache, hangs, self._loading)

    def begin(self, case: Case) -> bool:
        self._shared.pacer.next_case(max(own.kernel.tokens for own in case.sides.values()))
        outcomes = [outcome for record in self._state.records(case.name) for outcome in record.sides.values()]
        proven = case.name in self._shared.seen and bool(outcomes) and not any(own.autotuned for own in outcomes)
        self._shared.seen.add(case.name)
        return proven

    def time(self, session: Session) -> Sample:
        return self._shared.pacer.take(session.sample)

    def telemetry(self) -> Telemetry | None:
        return self._shared.pacer.report([pid for worker in self._workers if (pid := worker.pid) is not None])

    def shrink(self, replicates: int, cause: Outcome) -> bool:
        if replicates > 1:
            self._shared.most_pairs = replicates // 2
            fewer = f"going on with {replicates // 2} replicates at a time"
            self._state.progress.say(f"The device is crowded; {fewer}. The failure was: {cause.reason}")
        return replicates > 1
