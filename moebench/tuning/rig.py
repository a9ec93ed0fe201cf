"""A search's workers. A candidate goes into a table, is read as a finished one would be, and runs as a case."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from moebench.backends.tuned import FOLDER_VARIABLES, Config
from moebench.results.records import Outcome
from moebench.runner import sizing
from moebench.runner.machine import Machine
from moebench.runner.pacing import Pacer
from moebench.runner.process import Message, WorkerProcess
from moebench.runner.seat import LEAST_START_SECONDS, Seat
from moebench.runner.side import Side, process_environment
from moebench.runner.telemetry import open_monitor
from moebench.runner.wave import Crew
from moebench.scenario.case import Case
from moebench.scenario.plan import Planned
from moebench.tuning.entries import Survey, Trial, key_of
from moebench.tuning.target import Target

Stage = Literal["search", "duel", "soak"]
Job = tuple[int, Config | None]  # tokens, and a config or None for what ran before
SEED_OFFSETS = {"search": 1, "duel": 2, "soak": 3}  # the scenario's own draws are left to the comparison
LEAST_PATIENCE_SECONDS, PATIENCE_FACTOR = 6.0, 10  # a candidate's timeout, by the time that the old config's trial took
SURVEYED_TOKENS = 8192
SIZES_PER_TASK = 3  # sizes that are near each other mostly share their compiled kernels
_NEVER_LAUNCHED = ("OutOfResources", "CompilationError", "ValueError")


class Unusable(Exception):
    """The backend cannot run this target at all."""


class TuningSeat(Seat):
    """Triton never unloads a kernel, so memory stays bounded only because a seat replaces a worker that has grown."""

    def __init__(self, side: Side, backend: str, machine: Machine, scratch: Path) -> None:
        super().__init__(side, backend, machine, WorkerProcess, leads=False)
        self._folder, self._file = Path(tempfile.mkdtemp(dir=scratch)), ""
        self._variable = FOLDER_VARIABLES[backend]

    def turn_to(self, target: Target) -> None:
        """Frees the last target's weights, so that all seats have room for the next."""
        if self.alive:
            self.facts, self._seconds_left = {"status": "ok"}, LEAST_START_SECONDS
            self._step(do="unload")
        self._forget_candidate()
        self._target, self._times, self._file = target, False, ""
        self._import_failure = None  # it may have been the crowd's fault
        self._group = [self._case(size) for size in target.sizes]

    @property
    def alive(self) -> bool:
        return bool(self.worker and self.worker.alive)

    def set_timing(self, times: bool) -> None:
        """Only the seat that times needs enough copies of the weights to keep the cache cold."""
        self._times, self._held = times, None

    def begin(self, job: Job, stage: Stage, patience: float | None = None) -> None:
        """Raises Unusable if the worker does not get as far as the candidate."""
        self._forget_candidate()
        self.leads = False
        self.open(self._case(job[0]))
        self.load(self._group, None if self._times else 1)
        self._settings["seed"] += SEED_OFFSETS[stage]  # from here on it only seeds the draws
        if not self._machine.first.gpu:  # the interpreter is slow, and its times mean little
            self._settings["draws"] = 1
        self._file = self._file or self._slow_step("naming the tuned file", 0, do="name_table").get("name", "")
        self._require_ok()
        self._use(job[1])
        self.leads = stage == "soak"
        self._seconds_left = self._timeout = min(self._timeout, patience or self._timeout)

    def survey(self) -> Message:
        sizes = self._target.sizes
        self.begin((sizes[0], None), "search")
        found = self._slow_step("the survey", 0, do="survey", sizes=sizes, limit=max(SURVEYED_TOKENS, 2 * sizes[-1]))
        self._require_ok()
        return found | {"file": self._file}

    def end(self) -> Outcome:
        if str(self.facts.get("reason")).startswith(_NEVER_LAUNCHED):
            self._held = self._group  # so the weights need not be loaded again
        return self.outcome()

    def _forget_candidate(self) -> None:
        """Or the next load of weights would read it."""
        if self._file:
            (self._folder / self._file).unlink(missing_ok=True)

    def _use(self, config: Config | None) -> None:
        """An empty table hides the one in force."""
        folder: str | None = str(self._folder)
        if config is not None or self._target.from_scratch:
            (self._folder / self._file).write_text(json.dumps({"1": config} if config else {}))
        else:
            folder = process_environment(self.side.python, self.side.variables).get(self._variable)
        self._step(do="use_tables", variable=self._variable, folder=folder)

    def _case(self, tokens: int) -> Planned:
        settings = self._target.settings | {"tokens": tokens}
        return Planned(
            self._target.name, {self.side.name: Case("kernel", settings, {}, {}, None, self._target.checkpoint)}
        )

    def _require_ok(self) -> None:
        if not self.ok:
            outcome = self.outcome()
            raise Unusable(f"{outcome.status}: {outcome.reason}")


class Rig:
    """One worker times. The others only compile, and never while it does."""

    def __init__(self, crew: Crew, seats: list[TuningSeat], machine: Machine, target: Target, sketches: str) -> None:
        self._crew, self._seats, self._timer = crew, seats, seats[0]
        self._machine, self._target, self._sketches = machine, target, sketches
        self._pacer = Pacer(machine.first.gpu, open_monitor(machine))
        self._patience: dict[int, float] = {}
        self._tokens = 0
        self._timer.set_timing(True)

    def now(self) -> float:
        return time.monotonic()

    def holds(self, tokens: int) -> bool:
        return sizing.too_big(self._target.settings | {"tokens": tokens}, self._machine, 1) is None

    def survey(self) -> Survey:
        """The other workers start meanwhile."""
        found: Message = {}

        def start(seat: TuningSeat) -> None:
            if seat is self._timer:
                found.update(seat.survey())
            else:
                with suppress(Unusable):
                    seat.begin((self._target.sizes[0], None), "search")

        self._crew.each(self._seats, start)  # type: ignore[arg-type]
        return Survey.model_validate(found | {"target": self._target.name})

    def compile(self, jobs: Sequence[Job], deadline: float) -> list[Trial]:
        """Makes each first call on all workers, which fills Triton's cache. Returns the candidates that failed."""
        tasks, failures = iter(list(_tasks(jobs)) if len(self._seats) > 1 else []), []

        def work(seat: TuningSeat) -> None:
            with suppress(Unusable):  # there is no room for this worker
                while time.monotonic() < deadline and (task := next(tasks, None)):
                    for tokens, config in task:
                        seat.begin((tokens, config), "search", self._patience_at(tokens, config))
                        seat.compile()
                        if (outcome := seat.end()).status != "ok":
                            if config and not seat.ran_out_of_memory:  # that may be the crowd's fault
                                failures.append(self._trial("compile", (tokens, config), outcome))
                            break

        self._crew.each(self._seats, work)  # type: ignore[arg-type]
        return failures

    def run(self, job: Job, stage: Stage, wants_sample: Callable[[Sequence[float]], bool]) -> Trial:
        """Every replay is checked. A `soak` gets a first replicate's checks, and hunts for rare faults."""
        seat, (tokens, config) = self._living_timer(), job
        seat.begin(job, stage, None if stage == "soak" else self._patience_at(tokens, config))
        began = time.monotonic()
        seat.prepare(None if stage == "soak" else self._sketches)
        if tokens != self._tokens:
            self._pacer.next_case()
            self._tokens = tokens
        while seat.ok and wants_sample(seat.samples):
            self._pacer.take(seat.sample)
        self._pacer.report(())  # drops its readings
        seat.finish()
        seconds = time.monotonic() - began
        if config is None and seat.ok:
            self._patience[tokens] = max(self._patience.get(tokens, 0), PATIENCE_FACTOR * seconds)
        return self._trial(stage, job, seat.end(), seconds)

    def _living_timer(self) -> TuningSeat:
        """Importing an engine takes as long as hundreds of trials, so a worker that has done so steps in."""
        if not self._timer.alive and (spare := next((seat for seat in self._seats if seat.alive), None)):
            self._timer.set_timing(False)
            spare.set_timing(True)
            self._timer = spare
        return self._timer

    def _patience_at(self, tokens: int, config: Config | None) -> float | None:
        known = self._patience.get(tokens) or max(self._patience.values(), default=None)
        return max(LEAST_PATIENCE_SECONDS, known) if config and known else None

    def _trial(self, stage: Stage | Literal["compile"], job: Job, outcome: Outcome, seconds: float = 0.0) -> Trial:
        facts = {"status": outcome.status, "reason": outcome.reason, "samples_us": outcome.samples_us}
        where = {"target": self._target.name, "stage": stage, "tokens": job[0], "config": job[1]}
        return Trial.model_validate(where | facts | {"seconds": round(seconds, 3)})


def _tasks(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    by_config: dict[object, list[Job]] = {}
    for job in jobs:
        by_config.setdefault(key_of(job[1] or {}), []).append(job)
    for same in by_config.values():
        yield from (same[first : first + SIZES_PER_TASK] for first in range(0, len(same), SIZES_PER_TASK))
