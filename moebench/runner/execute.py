"""A whole `run` or `ab`: from scenarios and sides to a stored run."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import moebench
from moebench.errors import InputError
from moebench.privacy import scrub, scrub_paths
from moebench.results import store
from moebench.results.records import CaseRecord, Header, Rule, SideRecord
from moebench.runner.bench import Bench
from moebench.runner.cache import digest
from moebench.runner.cards.placement import Placement, open_executor
from moebench.runner.grouping import lanes_of
from moebench.runner.ledger import Ledger, Progress, StoppingRule
from moebench.runner.machine import may_have_gpu
from moebench.runner.resume import check_resumable
from moebench.runner.side import Side, sources_in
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
    placement: Placement = field(default_factory=Placement)
    _planned: dict[bool, list[Planned]] = field(default_factory=dict, init=False)

    def cases(self, gpu: bool) -> list[Planned]:
        if gpu not in self._planned:
            overrides = parse_assignments("--set", self.overrides)
            self._planned[gpu] = plan_cases(self.scenarios, self.defaults, overrides, self.side_settings, gpu)
        return self._planned[gpu]

    def check(self) -> None:
        """Raises on any mistake in the scenarios, before a process starts."""
        self.possible_cases()

    def possible_cases(self) -> list[Planned]:
        """Before a cluster is seen, it may or may not have GPUs."""
        return [
            case for gpu in ((True, False) if self.placement.ray else (may_have_gpu(),)) for case in self.cases(gpu)
        ]


def dry_run(order: Order, sides: list[Side]) -> store.Run:
    gpu = may_have_gpu() or bool(order.placement.ray)
    if gpu and not order.placement.ray:
        with ExitStack() as held:
            bench = Bench(sides[:1], held)
            bench.survey(order.cases(gpu))
            gpu = bench.machine.first.gpu if bench.machine else gpu
    return store.Run(_header(order, order.cases(gpu), [side.record for side in sides]))


def execute(
    order: Order,
    sides: list[Side],
    choose_folder: Callable[[], Path],
    stopping: Callable[[Rule | None], StoppingRule],
    progress: Progress,
    continued: Header | None = None,
) -> tuple[Path, store.Run]:
    """`continued` is the header of the run that the chosen folder holds, if it is to be resumed."""
    began = time.monotonic()
    with ExitStack() as held:
        like = {side.name: side.environment for side in continued.sides if side.environment} if continued else None
        executor = open_executor(replace(order.placement, like=like), sides, order.possible_cases(), held, progress.say)
        found = executor.environments
        cases = order.cases(any(own.gpu for own in found.values()) if found else may_have_gpu())
        cases = executor.prepare(cases, progress.say)
        kernel_cases = [case for case in cases if case.kind == "kernel"]
        for side in sides:
            side.record.environment = found.get(side.name)
            kernels = _kernel_digest(side, kernel_cases)
            side.record.tree, side.record.setup = side.record.tree or kernels, digest(side.record.setup, kernels)
            side.record.interpreter = digest(str(Path(side.python).parent))
        header = _header(order, cases, [side.record for side in sides])
        if (start := sides[0].own(Path.cwd().resolve())) and start != sides[0].root:
            header.folder = scrub(str(start.relative_to(sides[0].root)))
        began -= time.monotonic()  # the wait for a turn is no part of the budget
        executor.take_turn(progress.say)
        began += time.monotonic()
        folder = choose_folder()
        if kernel_cases and not store.is_run(folder):
            header.roofline = executor.roofline()
        recorder = held.enter_context(store.recording(folder, header))
        if not continued and recorder.run.header.model_dump_json() != header.model_dump_json():
            raise InputError(f"another moebench made a run in {folder} meanwhile. Name another folder with --out.")
        check_resumable(folder, recorder.run.header, header)
        progress.say(f"Recording to {folder}")
        seconds = (order.budget_seconds or math.inf) - (time.monotonic() - began)
        executor.measure(
            cases, Ledger(recorder.run, recorder.append, stopping(recorder.run.header.rule), seconds), progress
        )
        return folder, recorder.run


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
    files += sources_in(side.harness / "kernels") if "triton" in backends else []
    return digest([file.read_bytes() for file in files if file.is_file()])


def _of_side(cases: list[Planned], side: Side) -> list[Planned]:
    return [Planned(case.name, {side.name: case.sides[side.name]}) for case in cases if side.name in case.sides]
