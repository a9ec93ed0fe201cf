"""One card, with the sides that are measured on it, in the process that is next to it."""

import re
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from moebench.errors import InputError, JobError
from moebench.results.records import Environment, Roofline
from moebench.runner import strays
from moebench.runner.cache import digest
from moebench.runner.ledger import Ledger, Progress
from moebench.runner.machine import Machine, may_have_gpu, measure_roofline, probe, start_workers, with_free_memory
from moebench.runner.pacing import Pacer
from moebench.runner.process import WorkerProcess
from moebench.runner.schedule import Schedule
from moebench.runner.side import Side
from moebench.runner.telemetry import Monitor, open_monitor
from moebench.runner.turns import turn_on
from moebench.runner.weights import with_local_checkpoints
from moebench.scenario.plan import Planned

if TYPE_CHECKING:  # the HTTP client is slow to import
    from moebench.runner.serving_plan import Job


class Bench:
    """The executor of a command that uses one card. With several, each has a bench in a process of its own."""

    def __init__(self, sides: list[Side], held: ExitStack) -> None:
        self.sides, self._held = sides, held
        self.machine: Machine | None = None
        self._monitor: Monitor | None = None
        self._workers: dict[str, WorkerProcess] = {}
        self._schedule: Schedule | None = None
        self._jobs: dict[str, dict[str, Job]] = {}  # by serving case, then by side

    def survey(self, cases: list[Planned]) -> None:
        """Only kernels need torch. For servers that start here, the machine is described if that is possible."""
        owns = [own for case in cases for own in case.sides.values()]
        needed = any(own.kind == "kernel" for own in owns)
        if not needed and (not may_have_gpu() or all(re.match("https?://", own.settings["server"]) for own in owns)):
            return
        self._workers = start_workers(self.sides, self._held)
        try:
            self.machine = probe(self._workers)
        except (InputError, JobError):
            if needed:
                raise
            return
        self._monitor = open_monitor(self.machine)
        for environment in self.machine.environments.values():
            environment.driver = self._monitor.driver() if self._monitor else None

    @property
    def environments(self) -> dict[str, Environment]:
        return self.machine.environments if self.machine else {}

    @property
    def card(self) -> str:
        """A name that tells cards apart, and says nothing about their host."""
        if self.machine and self.machine.uuid:
            return f"gpu-{digest(self.machine.uuid)[:6]}"
        return f"cpu-{digest(socket.gethostname(), self.sides[0].mirror)[:6]}"

    def prepare(self, cases: list[Planned], say: Callable[[str], None]) -> list[Planned]:
        """Fetches what the cases need, so that a mistake shows before anything is stored."""
        if served := [case for case in cases if case.kind == "serving"]:
            self.jobs(served)
        return with_local_checkpoints(cases, say)

    def jobs(self, cases: list[Planned]) -> "dict[str, dict[str, Job]]":
        """A case is planned once, since that may ask the hub for its model and prompts."""
        from moebench.runner.serving_plan import job_of

        for case in (case for case in cases if case.name not in self._jobs):
            sides = (side for side in self.sides if side.name in case.sides)
            self._jobs[case.name] = {s.name: job_of(case.name, case.sides[s.name], s, self._held) for s in sides}
        return {case.name: self._jobs[case.name] for case in cases}

    def take_turn(self, say: Callable[[str], None]) -> None:
        """Returns when no other moebench has the card. Only then does anything of ours allocate on it."""
        if self.machine and self.machine.uuid:
            self._held.enter_context(
                turn_on(self.machine.uuid, lambda: say(f"Waiting for another moebench on {self.card}"))
            )
            self.machine = with_free_memory(self.machine, self._workers[self.sides[0].name])
        self._pacer = Pacer(bool(self.machine and self.machine.first.gpu), self._monitor)

    def roofline(self) -> Roofline | None:
        return measure_roofline(self._workers[self.sides[0].name])

    def measure(self, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
        kernels, served = ([case for case in cases if case.kind == kind] for kind in ("kernel", "serving"))
        while open_cases := [case for case in kernels if ledger.missing(case.name)]:
            progress.plan(sum(len(ledger.missing(case.name)) for case in open_cases))
            self.measure_round(open_cases, ledger, progress)
        if served:
            self.serve(served, ledger, progress)

    def measure_round(self, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
        """Takes every case to its next look, so that a short budget is spread over all of them."""
        assert self.machine
        ledger.card = self.card
        if self._schedule is None:
            sketches = str(strays.scratch_folder()) if len(self.sides) > 1 else None
            self._schedule = Schedule(self.sides, self.machine, self._pacer, sketches, self._workers)
        self._schedule.measure_round(cases, ledger, progress)

    def serve(self, cases: list[Planned], ledger: Ledger, progress: Progress) -> None:
        from moebench.runner import serving

        self.clear()
        ledger.card = self.card if self.machine else None
        launches = serving.launches_of(self.jobs(cases))
        serving.ServingSchedule(self.sides, ledger, progress, self._monitor).measure(launches)

    def clear(self) -> None:
        """Ends the workers that no kernel case took, which still hold memory on the GPU."""
        for worker in self._workers.values():
            worker.stop()
