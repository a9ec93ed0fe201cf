"""A search's workers. A candidate goes into a table, is read as a finished one would be, and runs as a case."""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from moebench.backends import TUNABLE
from moebench.backends.tuned import Config
from moebench.common import grouped
from moebench.host.machine import Machine
from moebench.host.pacing import Pacer
from moebench.host.scratch import scratch_folder
from moebench.host.telemetry import open_monitor
from moebench.results.records import Outcome
from moebench.runner.kernel import sizing
from moebench.runner.kernel.client import WeightsRequest, WorkerClient
from moebench.runner.session import CaseFailed, ParallelPool
from moebench.sides.side import Side, process_environment
from moebench.specs import TrialSpec
from moebench.tuning.entries import Survey, Trial, key_of
from moebench.tuning.target import Target

Stage = Literal["compile", "search", "duel", "soak"]  # as the journal stores them; a duel is a paired trial
SEED_OFFSETS = {"compile": 1, "search": 1, "duel": 2, "soak": 3}  # the scenario's own draws are left to the comparison
LEAST_PATIENCE_SECONDS, PATIENCE_FACTOR = 6.0, 10  # a candidate's timeout, by the time that the old config's trial took
SURVEYED_TOKENS = 8192
SIZES_PER_TASK = 3  # sizes that are near each other mostly share their compiled kernels
_NEVER_LAUNCHED = ("OutOfResources", "CompilationError", "ValueError")


class Candidate(NamedTuple):
    tokens: int
    config: Config | None  # None is what ran before


class Unusable(Exception):
    """The backend cannot run this target at all."""


class CandidateRunner:
    """One worker times. The others only compile, and never while it does.

    Importing an engine takes as long as hundreds of trials, so workers are kept from one target to the next. Triton
    never unloads a kernel, so memory stays bounded only because a worker that has grown is replaced.
    """

    def __init__(self, side: Side, machine: Machine, exit_stack: ExitStack) -> None:
        self.machine, self._scratch = machine, scratch_folder()
        exit_stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._side = replace(side, variables=side.variables | {"TRITON_CACHE_DIR": str(self._scratch / "triton")})
        self._pools = exit_stack.enter_context(ExitStack())
        self._pacer = Pacer(machine.first.gpu, open_monitor(machine))
        self._backend: str | None = None

    def turn_to(self, target: Target) -> None:
        if target.spec.backend != self._backend:
            self._pools.close()
            self._backend = target.spec.backend
            workers = (WorkerClient(self._side, self._backend, self.machine) for _ in range(self.machine.cores))
            self._pool = self._pools.enter_context(ParallelPool(workers))  # a process starts when it is first used
            self._folders = {worker: Path(tempfile.mkdtemp(dir=self._scratch)) for worker in self._pool.members}
        specs = (target.at(tokens) for tokens in (*target.sizes, 2 * target.sizes[-1]))
        count = sizing.most_workers(specs, self.machine) if self.machine.first.gpu else 1  # a CPU compiles nothing
        for worker in self._pool.members[count:]:
            worker.end_process()
        self._target, self.workers = target, self._pool.members[:count]
        self._pool.each(self.workers, _unload)  # so that all have room for the next weights
        # The last search's losers take gigabytes, and nothing will ask for them again.
        for name in ("triton", "references"):
            shutil.rmtree(self._scratch / name, ignore_errors=True)
            (self._scratch / name).mkdir(exist_ok=True)
        self._timer, self._file, self._tokens = self.workers[0], "", 0
        self._patience: dict[int, float] = {}

    def now(self) -> float:
        return time.monotonic()

    def holds(self, tokens: int) -> bool:
        return sizing.too_big(self._target.at(tokens), self.machine, 1) is None

    def survey(self) -> Survey:
        """The other workers start meanwhile."""
        sizes, timer = self._target.sizes, self._timer

        def start(worker: WorkerClient) -> None:
            with suppress(*([] if worker is timer else [Unusable])):
                self._load(worker)

        self._pool.each(self.workers, start)
        try:
            self._use(timer, None)
            found = timer.survey(sizes, max(SURVEYED_TOKENS, 2 * sizes[-1]))
        except CaseFailed as failure:
            raise Unusable(failure) from None
        return Survey.model_validate(found | {"target": self._target.name, "file": self._file})

    def compile(self, candidates: Sequence[Candidate], deadline: float) -> list[Trial]:
        """Makes each first call on all workers, which fills Triton's cache. Returns the candidates that failed."""
        tasks, failures = iter(list(_tasks(candidates)) if len(self.workers) > 1 else []), []

        def work(worker: WorkerClient) -> None:
            with suppress(Unusable):  # there is no room for this worker
                while time.monotonic() < deadline and (task := next(tasks, None)):
                    try:
                        for candidate in task:
                            worker.compile(self._begin(worker, candidate, "compile"))
                    except CaseFailed as failure:
                        _keep_weights_after(worker, failure)
                        if candidate.config and not failure.out_of_memory:  # that may be the other workers' fault
                            failures.append(self._trial("compile", candidate, failure.outcome))

        self._pool.each(self.workers, work)
        return failures

    def run(self, candidate: Candidate, stage: Stage, wants_sample: Callable[[Sequence[float]], bool]) -> Trial:
        """Every replay is checked. A `soak` gets a first replicate's checks, and hunts for rare faults."""
        if self._timer.pid is None:  # a worker that has imported the engine steps in
            self._timer = next((worker for worker in self.workers if worker.pid is not None), self._timer)
        worker, soak, samples, began = self._timer, stage == "soak", list[float](), time.monotonic()
        if candidate.tokens != self._tokens:
            self._pacer.next_case(candidate.tokens)
            self._tokens = candidate.tokens
        try:
            spec = self._begin(worker, candidate, stage)
            began = time.monotonic()
            worker.prepare(spec, None if soak else self._scratch / "references", thorough=soak)
            while wants_sample(samples):
                samples.append(self._pacer.take(worker.sample))
            outcome = worker.finish(soak)
        except CaseFailed as failure:
            _keep_weights_after(worker, failure)
            outcome = failure.outcome
        self._pacer.report(())  # drops its readings
        seconds = time.monotonic() - began
        if candidate.config is None and outcome.status == "ok":
            self._patience[self._tokens] = max(self._patience.get(self._tokens, 0), PATIENCE_FACTOR * seconds)
        return self._trial(stage, candidate, outcome, seconds)

    def _begin(self, worker: WorkerClient, candidate: Candidate, stage: Stage) -> TrialSpec:
        """Raises Unusable if the worker does not get as far as the candidate."""
        self._load(worker)
        self._use(worker, candidate.config)
        spec, known = self._spec(candidate.tokens), max(self._patience.values(), default=None)
        if known and candidate.config and stage != "soak":
            patience = max(LEAST_PATIENCE_SECONDS, self._patience.get(candidate.tokens, known))
            worker.limit_time(min(spec.timeout, patience))
        draws = spec.draws if self.machine.first.gpu else 1  # the interpreter is slow, and its times mean little
        return replace(spec, seed=spec.seed + SEED_OFFSETS[stage], draws=draws)  # the weights keep their seed

    def _load(self, worker: WorkerClient) -> None:
        """Only the worker that times needs enough copies of the weights to keep the cache cold."""
        for candidate in list(self._folders[worker].rglob("*.json")):  # or a new load of the weights would read it
            candidate.unlink()
        largest = self._spec(self._target.sizes[-1])
        try:
            worker.begin(largest.timeout)
            worker.load(
                WeightsRequest(largest, sizing.weight_copies(largest, self.machine) if worker is self._timer else 1)
            )
            self._file = self._file or worker.table_name()
        except CaseFailed as failure:
            raise Unusable(failure) from None

    def _use(self, worker: WorkerClient, config: Config | None) -> None:
        """An empty table hides the one in force."""
        tuning = TUNABLE[self._target.spec.backend]
        variable = tuning.folder_variable
        if config is None and not self._target.from_scratch:
            worker.use_tables(variable, process_environment(self._side.python, self._side.variables).get(variable))
        else:
            for name, table in tuning.files(self._file, {1: config} if config else {}).items():
                (self._folders[worker] / name).parent.mkdir(parents=True, exist_ok=True)
                (self._folders[worker] / name).write_text(json.dumps(table))
            worker.use_tables(variable, str(self._folders[worker]))

    def _spec(self, tokens: int) -> TrialSpec:
        spec = self._target.at(tokens)
        own = self._target.cases[0].sides[self._side.name]
        return sizing.trial_spec(replace(own, spec=spec), self.machine)

    def _trial(self, stage: Stage, candidate: Candidate, outcome: Outcome, seconds: float = 0.0) -> Trial:
        facts = outcome.model_dump(include={"status", "reason", "samples_us"}) | candidate._asdict()
        return Trial(target=self._target.name, stage=stage, seconds=round(seconds, 3), **facts)


def _unload(worker: WorkerClient) -> None:
    with suppress(CaseFailed):
        worker.unload()


def _keep_weights_after(worker: WorkerClient, failure: CaseFailed) -> None:
    if str(failure.outcome.reason).startswith(_NEVER_LAUNCHED):
        worker.trust_weights()


def _tasks(candidates: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    for same in grouped(candidates, lambda candidate: key_of(candidate.config or {})).values():
        yield from (same[first : first + SIZES_PER_TASK] for first in range(0, len(same), SIZES_PER_TASK))
