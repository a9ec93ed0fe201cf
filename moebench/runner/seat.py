"""One side's place in one replicate: a worker that is started again whenever a case takes it down."""

import re
import time
from collections.abc import Callable
from typing import Any

from moebench.results.records import Outcome
from moebench.runner import sizing
from moebench.runner.disk import require_disk_space
from moebench.runner.machine import Machine
from moebench.runner.origins import name_loaded, origin, scrub_log
from moebench.runner.process import Failed, Message, WorkerProcess
from moebench.runner.side import Side
from moebench.scenario.plan import Planned
from moebench.scenario.routing import located_routing

SLOW_STEP_FACTOR = 5  # importing, loading and compiling get this many case timeouts, and do not use up the case's
LEAST_START_SECONDS = 60.0
LONGEST_REASON = 600
_NO_MEMORY = re.compile(r"out of memory|MemoryError|can't allocate memory|Cannot allocate memory", re.IGNORECASE)
Start = Callable[[Side], WorkerProcess]


class Seat:
    """A failed step ends the seat's case: later steps do nothing, and `outcome` tells."""

    def __init__(self, side: Side, backend: str, machine: Machine, start: Start, leads: bool) -> None:
        """A seat that `leads` serves a case's first replicate, which also says what ran."""
        self.side, self.leads = side, leads
        self._backend, self._machine, self._start = backend, machine, start
        self.worker: WorkerProcess | None = None
        self._held: list[Planned] | None = None
        self._import_failure: Message | None = None
        self._load_failure: tuple[list[Planned], Message] | None = None
        self._closed = False
        self._first_bytes: int | None = None  # of the worker's memory, after its first case
        self.is_used = False  # the worker served other cases before this one
        self.facts: Message = {}
        self.known_failures: dict[str, Message] = {}  # by case; their first call is not waited for again

    @property
    def ok(self) -> bool:
        return bool(self.facts["status"] == "ok")

    @property
    def ran_out_of_memory(self) -> bool:
        return self.facts["status"] == "crashed" and bool(_NO_MEMORY.search(self.facts["reason"]))

    @property
    def samples(self) -> list[float]:
        return list(self.facts["samples_us"])

    def open(self, case: Planned) -> None:
        """Begins a case: makes sure that a worker is running and has imported the backend."""
        own = case.sides[self.side.name]
        self._settings: Message = own.settings | located_routing(own) | {"checkpoint": own.checkpoint}
        self._settings["draws"] = sizing.draws(own.settings, self._machine.first.gpu)
        self._seconds_left = self._timeout = own.settings["timeout"]
        self.facts = {"status": "ok", "samples_us": []}
        if self._has_grown():
            self.retire()
        self.is_used = bool(self.worker and self.worker.alive)
        if own.skip:
            self.facts |= {"status": "skipped", "reason": own.skip}
        elif case.name in self.known_failures:
            self.facts |= self.known_failures[case.name]
        elif self._import_failure:
            self.facts |= self._import_failure
        elif self.worker and self.worker.alive:
            self.worker.forget_output()
        else:
            self.worker, self._held, self._first_bytes = self._start(self.side), None, None
            if self._closed:  # by Ctrl-C, on another thread
                self.worker.stop()
            repository = self.side.repository and str(self.side.repository)
            request = {"backend": self._backend, "watch": self.leads, "repository": repository}
            self._slow_step("importing", LEAST_START_SECONDS, do="open", **request)
            if not self.ok:
                self._import_failure = dict(self.facts)
                self.worker.stop()

    def load(self, group: list[Planned], copies: int | None = None) -> None:
        if self.ok and self._load_failure and self._load_failure[0] is group:
            self.facts |= self._load_failure[1]
        if self.ok and self._held is not group:
            members = [case.sides[self.side.name].settings for case in group]
            largest = self._settings | {"tokens": max(member["tokens"] for member in members)}
            copies = copies or max(sizing.weight_copies(member, self._machine) for member in members)
            self._held = group
            self._slow_step("loading", LEAST_START_SECONDS, do="load", settings=largest, copies=copies)
            self._load_failure = None if self.ok else (group, dict(self.facts))

    def compile(self) -> None:
        self._slow_step("the first call", 0, do="compile", settings=self._settings)

    def prepare(self, sketches: str | None) -> None:
        request = {"settings": self._settings, "sketches": sketches, "thorough": self.leads}
        self.facts |= self._slow_step("the first calls", 0, do="check", **request)
        if self._settings["tokens"]:
            self._step(do="capture")

    def sample(self) -> None:
        if self._settings["tokens"] and (reply := self._step(do="sample")):
            self.facts["samples_us"].append(round(reply["time_us"], 4))

    def profile(self) -> None:
        if self.leads and self._settings["tokens"]:
            self._step(do="profile")

    def finish(self) -> None:
        self.facts |= self._step(do="finish", soak=self.leads and self._settings["tokens"] > 0)

    def outcome(self) -> Outcome:
        facts = dict(self.facts)
        if not self.leads:
            kept = ("status", "phase", "reason", "log", "samples_us", "checked_calls", "autotuned")
            facts = {key: facts[key] for key in kept if key in facts}
        if not self.ok:
            facts["samples_us"] = []  # a wrong kernel gets no time
        for key in ("reason", "log", "kernel", "declared"):
            facts[key] = scrub_log(self.side, facts[key]) if facts.get(key) else None
        facts["reason"] = facts["reason"] and facts["reason"][:LONGEST_REASON]
        if facts.get("tuned_file"):
            facts["tuned_file"] = origin(self.side, facts["tuned_file"]).partition(":")[2]
        if facts.get("loaded"):
            facts["loaded"] = name_loaded(self.side, facts["loaded"], self._backend)
        return Outcome.model_validate(facts)

    def close(self, grace_seconds: float = 0.0) -> None:
        self._closed = True
        if self.worker:
            self.worker.stop(grace_seconds)

    def retire(self) -> None:
        """The next case gets a fresh worker."""
        self._load_failure = None
        if self.worker:
            self.worker.stop()

    def _has_grown(self) -> bool:
        """By more than its share of the host's memory, as a worker does whose kernel leaks."""
        if not (self.worker and self.worker.alive):
            return False
        self._first_bytes = self._first_bytes or self.worker.resident_bytes
        return self.worker.resident_bytes - self._first_bytes > self._machine.host_bytes / (2 * self._machine.cores)

    def _step(self, **request: Any) -> Message:
        began = time.monotonic()
        reply = self._ask(request, self._seconds_left, f"not done within the timeout of {self._timeout:g} s")
        self._seconds_left -= time.monotonic() - began
        return reply

    def _slow_step(self, what: str, least_seconds: float, **request: Any) -> Message:
        seconds = max(least_seconds, SLOW_STEP_FACTOR * self._timeout)
        late = f"{what} took over {seconds:g} s, the allowance for a timeout of {self._timeout:g} s"
        return self._ask(request, seconds, late)

    def _ask(self, request: Message, seconds: float, late: str) -> Message:
        if not self.ok or self.worker is None:
            return {}
        try:
            return self.worker.ask(request, seconds, late)
        except Failed as failure:
            require_disk_space(failure.facts["reason"], failure.facts.get("log", ""))
            self.facts |= {"error": None} | failure.facts
            if self.facts["status"] != "skipped":
                self._held = None  # it may have written over the weights, which would spoil the next case
            return {}
