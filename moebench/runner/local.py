"""The executor of one GPU, in the process that is next to it."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from moebench.errors import InputError, JobError
from moebench.host.cache import digest
from moebench.host.gpu_lock import gpu_lock
from moebench.host.machine import Machine, may_have_gpu
from moebench.host.telemetry import Monitor, open_monitor
from moebench.results.records import Environment, Roofline
from moebench.runner.executor import Emit, Task
from moebench.runner.kernel.checkpoints import with_local_checkpoints
from moebench.runner.kernel.group import KernelGroups
from moebench.runner.kernel.probe import measure_roofline, probe, with_free_memory
from moebench.runner.kernel.process import WorkerProcess
from moebench.runner.loop import measure_round
from moebench.runner.state import Progress, RunState
from moebench.scenario.case import Case, of_kind
from moebench.serving.launchers.base import is_url
from moebench.sides.side import Side

if TYPE_CHECKING:
    from moebench.runner.serving.group import ServerGroups


class LocalExecutor:
    """With several GPUs, each has one of these in a process of its own."""

    def __init__(
        self, sides: list[Side], exit_stack: ExitStack, start_worker: Callable[[Side], WorkerProcess] = WorkerProcess
    ) -> None:
        self.sides, self.exit_stack, self._start_worker = sides, exit_stack, start_worker
        self.machine: Machine | None = None
        self._monitor: Monitor | None = None
        self._workers: dict[str, WorkerProcess] = {}  # by side: started, and not yet given a backend

    def survey(self, cases: list[Case]) -> None:
        """Only kernels need torch. For servers that start here, the machine is described if that is possible."""
        needed, served = of_kind("kernel", cases), of_kind("serving", cases)
        urls = (is_url(own.serving.server) for case in served for own in case.sides.values())
        if needed or (may_have_gpu() and not all(urls)):
            with suppress(*(() if needed else (InputError, JobError))):
                self.describe_machine()

    def describe_machine(self) -> Machine:
        self._workers = {side.name: self._start_worker(side) for side in self.sides}
        self.exit_stack.callback(self.stop_idle_workers)
        self.machine = probe(self._workers)
        self._monitor = open_monitor(self.machine)
        for environment in self.machine.environments.values():
            environment.driver = self._monitor.driver() if self._monitor else None
        return self.machine

    @property
    def environments(self) -> dict[str, Environment]:
        return self.machine.environments if self.machine else {}

    @property
    def gpu_id(self) -> str:
        """A name that tells GPUs apart, and says nothing about their host."""
        if self.machine and self.machine.uuid:
            return f"gpu-{digest(self.machine.uuid)[:6]}"
        return f"cpu-{digest(socket.gethostname(), self.sides[0].mirror)[:6]}"

    @cached_property
    def servers(self) -> "ServerGroups":
        from moebench.runner.serving.group import ServerGroups  # the HTTP client is slow to import

        return ServerGroups(self.sides, self.exit_stack)

    @cached_property
    def _kernels(self) -> KernelGroups:
        assert self.machine
        return KernelGroups(self.sides, self.machine, self._monitor, self._workers, self._start_worker)

    def prepare(self, cases: list[Case], say: Callable[[str], None]) -> list[Case]:
        if served := of_kind("serving", cases):
            self.servers.plans(served)
            self.servers.evaluator.prepare(served, say)
        return with_local_checkpoints(cases, say)

    def lock_gpus(self, say: Callable[[str], None]) -> None:
        if self.machine and self.machine.uuid:
            waiting = f"Waiting for another moebench on {self.gpu_id}"
            self.exit_stack.enter_context(gpu_lock(self.machine.uuid, lambda: say(waiting)))
            self.machine = with_free_memory(self.machine, self._workers[self.sides[0].name])

    def roofline(self) -> Roofline | None:
        return measure_roofline(self._workers[self.sides[0].name])

    def measure(self, cases: list[Case], state: RunState) -> None:
        for own in (of_kind("kernel", cases), of_kind("serving", cases)):
            while self.measure_round([case for case in own if state.missing(case.name)], state):
                pass

    def measure_round(self, cases: list[Case], state: RunState) -> bool:
        """The cases are of one kind."""
        if not cases:
            return False
        state.plan(cases)
        state.gpu_id = self.gpu_id if self.machine else None
        if cases[0].kind == "kernel":
            return measure_round(self._kernels.of(cases, state), self.sides, state)
        self.stop_idle_workers()
        self.servers.evaluator.measure(cases, state, self._monitor)
        return measure_round(self.servers.of(cases, state, self._monitor), self.sides, state)

    def run(self, tasks: Sequence[Task], seconds: float, emit: Emit, progress: Progress) -> dict[str, Any]:
        deadline, results = time.monotonic() + seconds, {}
        self.stop_idle_workers()
        for place, task in enumerate(tasks):
            share = max(0.0, deadline - time.monotonic()) / (len(tasks) - place)
            results[task.name] = task.work()(self, self.prepare(task.cases, lambda _: None), share, emit, progress)
        return results

    def stop_idle_workers(self) -> None:
        """Those that no kernel case took still hold memory on the GPU."""
        for worker in self._workers.values():
            worker.stop()
