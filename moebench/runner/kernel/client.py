"""The interface of a worker, for measuring and for tuning. The process is started again if a case takes it down."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from moebench.host.disk import require_disk_space
from moebench.host.machine import Machine
from moebench.results.records import BASE, Outcome
from moebench.runner.kernel.process import Message, RequestFailed, WorkerProcess
from moebench.runner.session import CaseFailed
from moebench.sides.origins import name_loaded, origin, scrub_log
from moebench.sides.side import Side
from moebench.specs import TrialSpec

SLOW_STEP_FACTOR = 5  # importing, loading and compiling get this many case timeouts, and do not use up the case's
LEAST_START_SECONDS = 60.0
EXIT_GRACE_SECONDS = 3.0
LONGEST_REASON = 600
_NO_MEMORY = re.compile(r"out of memory|MemoryError|can(?:'t|not) allocate memory|STATUS_ALLOC_FAILED", re.IGNORECASE)
_ALWAYS_KEPT = ("status", "phase", "reason", "log", "samples_us", "checked_calls", "autotuned", "stages_us")


@dataclass(frozen=True)
class WeightsRequest:
    largest: TrialSpec  # of the cases that share them
    copies: int
    second_layer: bool = False  # with other weights, for the untimed draws


class WorkerClient:
    """A case is `begin`, `load`, then `compile` or else `prepare`, `sample` and `finish`. Each raises CaseFailed."""

    def __init__(
        self,
        side: Side,
        backend: str,
        machine: Machine,
        describes: bool = False,
        start: Callable[[Side], WorkerProcess] = WorkerProcess,
    ) -> None:
        """The outcomes of a worker that `describes` also say what ran, and which files were loaded."""
        self.side, self._backend, self._machine = side, backend, machine
        self._describes, self._start = describes, start
        self._process: WorkerProcess | None = None
        self._weights: WeightsRequest | None = None
        self._weights_are_suspect = False
        self._failures: dict[WeightsRequest | None, CaseFailed] = {}  # not worth repeating: of a load, or of the import
        self._first_bytes: int | None = None  # of the worker's memory, after its first case
        # Token counts that passed the untimed draws. The worker would forget them when another case fails.
        self._passed: dict[WeightsRequest | None, list[int]] = {}
        self._closed = False

    @property
    def pid(self) -> int | None:
        """None unless the process is running."""
        return self._process.pid if self._process and not self._process.stopped else None

    def begin(self, timeout: float) -> bool:
        """Makes sure that a worker runs and has imported the backend. Returns whether it has served other cases."""
        self.limit_time(timeout)
        self._facts: Message = {"status": "ok", "samples_us": []}
        self._called: TrialSpec | None = None
        if self._has_grown():
            self.end_process()
        if self._process and self.pid is not None:
            self._process.forget_output()
            return True
        if None not in self._failures:
            self._process, self._weights, self._first_bytes = self._start(self.side), None, None
            if self._closed:  # by Ctrl-C, on another thread
                self._process.stop()
        repository = self.side.repository and str(self.side.repository)
        watch: Message = {"watch": self._describes, "repository": repository, "changed": self.side.changed_packages}
        self._set_up(None, "importing", do="open", backend=self._backend, **watch)
        return False

    def limit_time(self, timeout: float) -> None:
        self._seconds_left = self._timeout = timeout

    def load(self, weights: WeightsRequest) -> None:
        if weights != self._weights or self._weights_are_suspect:
            self._weights, self._weights_are_suspect = weights, False
            layers = {"copies": weights.copies, "second_layer": weights.second_layer}
            self._set_up(weights, "loading", do="load", spec=asdict(weights.largest), **layers)

    def trust_weights(self) -> None:
        """For when nothing can have written over them unseen, so that they need not be loaded again."""
        self._weights_are_suspect = False

    def distrust_weights(self) -> None:
        """The next `load` makes them again."""
        self._weights_are_suspect = True

    def unload(self) -> None:
        """Frees the weights, and forgets what failed."""
        self._weights, self._failures = None, {}
        if self.pid is not None:
            self.limit_time(LEAST_START_SECONDS)
            self._step(do="unload")

    def compile(self, spec: TrialSpec) -> None:
        self._slow_step("the first call", do="compile", spec=asdict(spec))

    def first_call(self, spec: TrialSpec) -> bool:
        """Returns whether an autotuner ran."""
        self._called = spec
        self._facts |= self._slow_step("the first calls", do="first_call", spec=asdict(spec))
        return bool(self._facts.get("autotuned"))

    def prepare(self, spec: TrialSpec, reference_cache: Path | None, thorough: bool) -> bool:
        """Makes the first call if it is still due, then checks and captures. Returns whether an autotuner ran."""
        if self._called is not spec:
            self.first_call(spec)
        self._called, self._tokens = None, spec.tokens
        request: Message = {"reference_cache": reference_cache and str(reference_cache), "thorough": thorough}
        self._facts |= self._slow_step("the first calls", do="check", is_base=self.side.name == BASE, **request)
        if spec.tokens:
            self._step(do="capture")
        return bool(self._facts.get("autotuned"))

    def sample(self) -> float:
        """Microseconds per call."""
        time_us: float = round(self._step(do="sample")["time_us"], 4)
        self._facts["samples_us"].append(time_us)
        return time_us

    def profile(self, step: Literal["start", "run", "stop"]) -> None:
        """Only `run` needs the GPU to itself."""
        self._step(do="profile", step=step)

    def check_untimed(self) -> None:
        passed = self._passed.setdefault(self._weights, [])
        self._slow_step("the untimed draws", do="check_untimed", passed=passed)
        passed.append(self._tokens)

    def finish(self, soak: bool, reference_cache: Path | None = None) -> Outcome:
        """A `soak` repeats the checked calls, to hunt for rare faults. Give the cache here or in `prepare`."""
        cache = reference_cache and str(reference_cache)
        return self._outcome(self._facts | self._step(do="finish", soak=soak, reference_cache=cache))

    def table_name(self) -> str:
        return str(self._slow_step("naming the tuned file", do="name_table")["name"])

    def use_tables(self, variable: str, folder: str | None) -> None:
        self._step(do="use_tables", variable=variable, folder=folder)

    def survey(self, sizes: tuple[int, ...], limit: int) -> Message:
        return self._slow_step("the survey", do="survey", sizes=sizes, limit=limit)

    def end_process(self) -> None:
        """The next case gets a fresh worker. It calls no earlier batch size, whose memory may be what ran out."""
        self._passed = {}
        self._failures = {key: failure for key, failure in self._failures.items() if key is None}
        if self._process:
            self._process.stop()

    def close(self, gently: bool) -> None:
        self._closed = True
        if self._process and gently:
            self._process.ask_to_exit(EXIT_GRACE_SECONDS)
        self.end_process()

    def _has_grown(self) -> bool:
        """By more than its share of the host's memory, as a worker does whose kernel leaks."""
        if not self._process or self.pid is None:
            return False
        self._first_bytes = self._first_bytes or self._process.resident_bytes
        return self._process.resident_bytes - self._first_bytes > self._machine.host_bytes / (2 * self._machine.cores)

    def _set_up(self, weights: WeightsRequest | None, what: str, **request: Any) -> None:
        try:
            if weights in self._failures:
                raise self._failures[weights]
            self._slow_step(what, LEAST_START_SECONDS, **request)
        except CaseFailed as failure:
            self._weights, self._failures[weights] = None, failure
            if weights is None:
                self.end_process()
            raise

    def _step(self, **request: Any) -> Message:
        began = time.monotonic()
        reply = self._ask(request, self._seconds_left, f"not done within the timeout of {self._timeout:g} s")
        self._seconds_left -= time.monotonic() - began
        return reply

    def _slow_step(self, what: str, least_seconds: float = 0.0, **request: Any) -> Message:
        seconds = max(least_seconds, SLOW_STEP_FACTOR * self._timeout)
        late = f"{what} took over {seconds:g} s, the allowance for a timeout of {self._timeout:g} s"
        return self._ask(request, seconds, late)

    def _ask(self, request: Message, seconds: float, late: str) -> Message:
        assert self._process
        try:
            return self._process.ask(request, seconds, late)
        except RequestFailed as failure:
            facts: Message = self._facts | {"error": None} | failure.facts
        facts["samples_us"] = []  # a wrong kernel gets no time
        require_disk_space(facts["reason"], facts.get("log", ""))
        self._weights_are_suspect |= facts["status"] != "skipped"  # it may have written over them
        out_of_memory = facts["status"] == "crashed" and bool(_NO_MEMORY.search(facts["reason"]))
        raise CaseFailed(self._outcome(facts), out_of_memory)

    def _outcome(self, facts: Message) -> Outcome:
        facts = {key: value for key, value in facts.items() if self._describes or key in _ALWAYS_KEPT}
        for key in ("reason", "log", "kernel", "declared"):
            facts[key] = scrub_log(self.side, facts[key]) if facts.get(key) else None
        facts["reason"] = facts["reason"] and facts["reason"][:LONGEST_REASON]
        if facts.get("tuned_file"):
            facts["tuned_file"] = origin(self.side, facts["tuned_file"]).partition(":")[2]
        if facts.get("loaded"):
            facts["loaded"] = name_loaded(self.side, facts["loaded"], self._backend)
        return Outcome.model_validate(facts)
