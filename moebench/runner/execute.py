"""A whole `run` or `ab`: from scenarios and sides to a stored run."""

import math
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import moebench
from moebench.errors import InputError, JobError
from moebench.privacy import scrub, scrub_paths
from moebench.results import store
from moebench.results.records import CaseRecord, Header, Rule, SideRecord
from moebench.runner.cache import cache_folder, digest, locked
from moebench.runner.grouping import lanes_of
from moebench.runner.machine import Machine, may_have_gpu, measure_roofline, probe, start_workers
from moebench.runner.pacing import Pacer
from moebench.runner.process import WorkerProcess
from moebench.runner.resume import check_resumable
from moebench.runner.schedule import Progress, Schedule
from moebench.runner.side import Side
from moebench.runner.telemetry import open_monitor
from moebench.runner.wave import StoppingRule
from moebench.runner.weights import with_local_checkpoints
from moebench.scenario.plan import Planned, plan_cases
from moebench.scenario.reader import parse_assignments
from moebench.scenario.source import Scenario
from moebench.scenario.sweep import Values


@dataclass(frozen=True)
class Order:
    """What the user asked for, apart from the sides' code."""

    scenarios: list[Scenario]
    overrides: tuple[str, ...]
    side_settings: dict[str, Values]
    command: list[str]
    defaults: Values = field(default_factory=dict)
    rule: Rule | None = None  # its number of rows is filled in from the cases
    budget_seconds: float | None = None
    launches: int = 1  # of each side's server, for a serving case
    _planned: dict[bool, list[Planned]] = field(default_factory=dict, init=False)

    def cases(self, gpu: bool) -> list[Planned]:
        if gpu not in self._planned:
            overrides = parse_assignments("--set", self.overrides)
            self._planned[gpu] = plan_cases(self.scenarios, self.defaults, overrides, self.side_settings, gpu)
        return self._planned[gpu]

    def check(self) -> None:
        """Raises on any mistake in the scenarios, before a process starts."""
        self.cases(may_have_gpu())


def dry_run(order: Order, sides: list[Side]) -> store.Run:
    if gpu := may_have_gpu():
        with ExitStack() as held:
            machine = _probe(order, sides[:1], held)[1]
            gpu = machine.first.gpu if machine else gpu
    return store.Run(_header(order, order.cases(gpu), [side.record for side in sides]))


def execute(
    order: Order,
    sides: list[Side],
    choose_folder: Callable[[], Path],
    stopping: Callable[[Rule | None], StoppingRule],
    progress: Progress,
) -> tuple[Path, store.Run]:
    """Continues the run in the chosen folder, if it holds one."""
    deadline = time.monotonic() + (order.budget_seconds or math.inf)
    with ExitStack() as held:
        workers, machine = _probe(order, sides, held)
        every = with_local_checkpoints(order.cases(machine.first.gpu if machine else may_have_gpu()), progress.say)
        cases, served = ([case for case in every if case.kind == kind] for kind in ("kernel", "serving"))
        monitor = open_monitor(machine) if machine else None
        for side in sides:
            if machine:
                side.record.environment = machine.environments[side.name]
                side.record.environment.driver = monitor.driver() if monitor else None
            kernels = _kernel_digest(side, cases)
            side.record.tree, side.record.setup = side.record.tree or kernels, digest(side.record.setup, kernels)
            side.record.interpreter = digest(str(Path(side.python).parent))
        pacer = Pacer(bool(machine and machine.first.gpu), monitor)
        header = _header(order, every, [side.record for side in sides])
        if (start := sides[0].own(Path.cwd().resolve())) and start != sides[0].root:
            header.folder = scrub(str(start.relative_to(sides[0].root)))
        if served:
            from moebench.runner import serving  # its HTTP client is slow to import

            launches = serving.plan_launches(served, sides, held)
        _take_turn(machine, held, progress)
        folder = choose_folder()
        if cases and not store.is_run(folder):
            header.roofline = measure_roofline(workers[sides[0].name])
        recorder = held.enter_context(store.recording(folder, header))
        check_resumable(folder, recorder.run.header, header)
        progress.say(f"Recording to {folder}")
        sketches = held.enter_context(tempfile.TemporaryDirectory(prefix="moebench-")) if len(sides) > 1 else None
        rule = stopping(recorder.run.header.rule)
        if machine:
            Schedule(sides, machine, rule, recorder, progress, pacer, sketches, deadline, workers).measure(cases)
        if served:
            for worker in workers.values():  # those that no kernel case took still hold memory on the GPU
                worker.stop()
            serving.ServingSchedule(sides, recorder, progress, monitor, deadline).measure(launches)
        return folder, recorder.run


def _probe(order: Order, sides: list[Side], held: ExitStack) -> tuple[dict[str, WorkerProcess], Machine | None]:
    """Only kernels need torch. For servers that start here, the machine is described if that is possible."""
    cases = [own for case in order.cases(may_have_gpu()) for own in case.sides.values()]
    needed = any(case.kind == "kernel" for case in cases)
    if not needed and (not may_have_gpu() or all(re.match("https?://", case.settings["server"]) for case in cases)):
        return {}, None
    workers = start_workers(sides, held)
    try:
        return workers, probe(workers)
    except (InputError, JobError):
        if needed:
            raise
        return workers, None


def existing_run(out: Path | None, resume: bool, label: str) -> Path | None:
    """The folder to continue. Without `--out`, that is the newest run of the same command."""
    if out is not None:
        if store.is_run(out) and not resume:
            raise InputError(f"{out} already holds a run. Continue it with --resume, or name another folder.")
        return out if store.is_run(out) else None
    if not resume:
        return None
    runs = [folder for folder in store.stored_runs() if folder.match(f"{'[0-9]' * 8}-*-{label}*")]
    if not runs:
        raise InputError(f"--resume found no `moebench {label}` under results/. Name the run's folder with --out.")
    return runs[-1]


def _header(order: Order, cases: list[Planned], sides: list[SideRecord]) -> Header:
    def stored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stored(item) for key, item in value.items()}
        if isinstance(value, list):
            return [stored(item) for item in value]
        return (scrub if "=" in value else scrub_paths)(value) if isinstance(value, str) else value

    served = sum(case.kind == "serving" for case in cases)  # each has two rows: TTFT and TPOT
    rule = order.rule and order.rule.model_copy(update={"rows": len(cases) + served})
    return Header(
        moebench=moebench.__version__,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=[scrub(word) for word in order.command],
        scenarios={scrub(scenario.name): scrub(scenario.text) for scenario in order.scenarios},
        overrides=[scrub(override) for override in order.overrides],
        sides=[side.model_copy(update={"settings": stored(side.settings)}) for side in sides],
        environment=sides[0].environment,
        rule=rule,
        serving_rule=rule.model_copy(update={"looks": (order.launches,)}) if rule and served else None,
        cases=[
            CaseRecord(name=case.name, kind=case.kind, sides={n: stored(own.settings) for n, own in case.sides.items()})
            for case in cases
        ],
    )


def _kernel_digest(side: Side, cases: list[Planned]) -> str:
    """Covers the kernels that git does not."""
    backends = {lane.backends.get(side.name, "") for lane in lanes_of(_of_side(cases, side), [side])}
    files = [Path(backend.rpartition(":")[0]) for backend in sorted(backends)]
    files += sorted((side.harness / "kernels").rglob("*.py")) if "triton" in backends else []
    return digest([file.read_bytes() for file in files if file.is_file()])


def _of_side(cases: list[Planned], side: Side) -> list[Planned]:
    return [Planned(case.name, {side.name: case.sides[side.name]}) for case in cases if side.name in case.sides]


def _take_turn(machine: Machine | None, held: ExitStack, progress: Progress) -> None:
    if machine and machine.uuid:
        file = cache_folder("devices") / digest(machine.uuid)
        held.enter_context(locked(file, on_wait=lambda: progress.say("Waiting for another moebench on this GPU")))
