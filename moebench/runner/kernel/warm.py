"""Fills the compile caches on all cores, in processes that are thrown away, before anything is timed."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from moebench.host.cache import digest, reserved_folder
from moebench.host.machine import Machine
from moebench.results.records import Outcome
from moebench.runner.kernel.client import WorkerClient
from moebench.runner.kernel.grouping import BackendCases
from moebench.runner.kernel.process import WorkerProcess
from moebench.runner.kernel.sizing import trial_spec
from moebench.runner.session import CaseFailed, ParallelPool
from moebench.runner.state import Progress
from moebench.scenario.case import Case
from moebench.sides.side import Side

FEWEST_CASES = 6  # fewer compile sooner in their own worker than another can start
Hangs = dict[tuple[str, str], Outcome]  # by case and side, of a first call that timed out


def warm_caches(
    own: BackendCases, sides: list[Side], machine: Machine, progress: Progress, start: Callable[[Side], WorkerProcess]
) -> Hangs:
    """Other failures cost no waiting, and are left for the measurement to find and report."""
    if not machine.first.gpu:
        return {}
    with ExitStack() as exit_stack:
        warmer = _Warmer(own, machine, {side.name: _markers(side, machine, exit_stack) for side in sides}, progress)
        cold = [side for side in sides if len(warmer.queues[side.name]) >= FEWEST_CASES]
        if not (cold and (most := own.most_workers(machine) // len(cold)) >= 2):
            return {}
        workers = [
            WorkerClient(side, own.backends[side.name], machine, start=start)
            for side in cold
            for _ in range(min(most, len(warmer.queues[side.name]) // 2))
        ]
        progress.say(f"Compiling in {len(workers)} processes")
        with ParallelPool(workers) as pool:
            pool.each(workers, warmer.work)
            pool.each(workers, WorkerClient.end_process)  # an engine takes seconds to exit by itself
        return warmer.hangs()


class _Warmer:
    def __init__(self, own: BackendCases, machine: Machine, markers: dict[str, Path], progress: Progress) -> None:
        self._own, self._machine, self._markers, self._progress = own, machine, markers, progress
        self.queues = {side: deque(c for c in own.cases if not self._marker(side, c).exists()) for side in markers}
        self._telling = threading.Lock()
        self._latest: dict[WorkerClient, Case] = {}
        self._ended: dict[WorkerClient, float] = {}
        self._hung: dict[WorkerClient, tuple[float, Outcome]] = {}  # with when the call began

    def work(self, worker: WorkerClient) -> None:
        queue = self.queues[worker.side.name]
        with suppress(IndexError):  # the queue is empty
            while self._compiles_in_time(worker, queue.popleft()):
                pass
            queue.clear()  # the other cases would probably hang as long
        with self._telling:
            self._ended[worker] = time.monotonic()
            self._tell()

    def hangs(self) -> Hangs:
        """Those that had the device to themselves after one case's timeout. Beside others, a sound call may be late."""
        found = {}
        for worker, (began, outcome) in self._hung.items():
            case, side = self._latest[worker], worker.side.name
            alone_from = max((ended for other, ended in self._ended.items() if other is not worker), default=began)
            if alone_from - began <= case.sides[side].spec.timeout:
                found[case.name, side] = outcome
        return found

    def _compiles_in_time(self, worker: WorkerClient, case: Case) -> bool:
        with self._telling:
            self._latest[worker] = case
            self._tell()
        own, began, late = case.sides[worker.side.name], None, False
        try:
            if not own.skip:
                worker.begin(own.spec.timeout)
                worker.load(replace(self._own.weights(case, worker.side.name, self._machine), copies=1))
                began = time.monotonic()
                worker.compile(trial_spec(own, self._machine))
        except CaseFailed as failure:
            if (late := failure.outcome.status == "timeout") and began:
                self._hung[worker] = began, failure.outcome
        self._marker(worker.side.name, case).touch()
        return not late

    def _tell(self) -> None:
        self._progress.under_way(sorted({case.name for own, case in self._latest.items() if own not in self._ended}))

    def _marker(self, side: str, case: Case) -> Path:
        """Only a hint: with a stale marker, the case compiles in its own worker."""
        return self._markers[side] / digest(replace(case.sides[side].kernel, routing="", padding=0, seed=0, timeout=0))


def _markers(side: Side, machine: Machine, exit_stack: ExitStack) -> Path:
    cache = side.variables.get("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR"))
    return reserved_folder("warm", digest(side.record.tree, side.python, cache, machine.first), exit_stack)
