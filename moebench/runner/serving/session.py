"""A server as a session of the loop. After a failure the next case gets a fresh one, and so a status of its own."""

import inspect
import operator
import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from moebench.errors import InputError
from moebench.host.cache import digest
from moebench.host.machine import host_description
from moebench.host.telemetry import Monitor
from moebench.results.records import TIMED_SIDES, Outcome, Sample
from moebench.results.serving import Profile, Served, Sharing
from moebench.runner.serving.plan import ServingPlan
from moebench.runner.serving.profiling import profile_launch
from moebench.runner.serving.server import Server, StartProgress
from moebench.runner.session import CaseFailed
from moebench.runner.state import RunState
from moebench.scenario.case import Case
from moebench.serving.launchers import MODULES
from moebench.serving.launchers.base import Limits, Unavailable
from moebench.serving.measure import Measurement, Unanswered
from moebench.sides.origins import scrub_log
from moebench.sides.side import Side

T = TypeVar("T")
SLEEPER_REQUESTS = 16  # one-token requests in a turn, when each turn costs a wake-up
_CACHE_WAS_FULL = re.compile(r"KV cache pool is full|is larger than the profiled value")  # SGLang's words


@dataclass
class BatchContext:
    """What the sessions of one batch share."""

    state: RunState
    monitor: Monitor | None
    limits: Mapping[str, Limits | None]  # by side
    compares: bool  # there are two sides
    sharing: Sharing = "alone"
    alive: int = 1
    gpu: threading.RLock = field(default_factory=threading.RLock)  # held by whoever needs the GPU to itself
    awake: Server | None = None  # where the others sleep
    salts: dict[int, str] = field(default_factory=lambda: defaultdict(lambda: secrets.token_hex(8)))  # by replicate
    texts: dict[tuple[str, int], list[str | None]] = field(default_factory=dict)  # of the side that finished first
    first_tokens: dict[tuple[str, int], int] = field(default_factory=dict)  # that side's requests for one token

    def __post_init__(self) -> None:
        self.start_progress = StartProgress(self.state.progress.say)


class ServerSession:
    def __init__(
        self, side: Side, replicate: int, plans: Mapping[str, ServingPlan], context: BatchContext, is_shared: bool
    ) -> None:
        """`plans` are by case, and all have one server. If it `is_shared`, it answers the other side too."""
        self.side, self._replicate, self._plans, self._context = side, replicate, plans, context
        self._salt = context.salts[replicate] + side.name * is_shared  # or one side would answer from the other's cache
        self._is_shared = is_shared
        self._server: Server | None = None
        self._start_failure: CaseFailed | None = None
        self._finished: dict[str, Measurement] = {}  # by case, on the launch that is running
        self.is_running = self._closed = False

    @property
    def resident_bytes(self) -> int:
        return self._server.process.tree_bytes if self._server and self._server.process and self.is_running else 0

    def start(self, case: Case) -> bool:
        self._name, self._plan = case.name, self._plans[case.name]
        try:
            if self._start_failure:
                raise self._start_failure
            if not self.is_running:
                self._launch()
        except CaseFailed as failure:
            self._start_failure = failure
            self.end_process()
            raise
        self._check_program()
        return bool(self._finished)

    def load(self) -> None:
        """A server has its weights when it is ready."""

    def first_call(self) -> bool:
        return True

    def prepare(self) -> bool:
        server = self._running()
        if server.process:
            server.process.forget_output()
        salt = None if server.spec.server in MODULES else digest(self._salt, self._name)
        self._measurement = Measurement(server.client, self._plan.workload, server.model, server.fields, salt)
        self._measurement.shares_counters = self._is_shared
        self._measurement.first_tokens_a_turn = SLEEPER_REQUESTS if self._context.sharing == "sleeping" else 1
        if self._context.sharing == "alone" and self.side.name in TIMED_SIDES:  # so both get the same prompts
            self._measurement.first_tokens_wanted = self._context.first_tokens.get((self._name, self._replicate))
        server.limit_time(self._plan.workload.spec.timeout)
        self._run("warm-up", self._measurement.warm_up())
        return False

    def sample(self) -> Sample:
        return self._run("requests", self._measurement.take_turn(first_tokens=self._context.compares))

    def prepare_to_inspect(self) -> None:
        pass

    def inspect(self) -> None:
        """Profiling slows a server for good, so it waits until all cases are timed."""

    def finish(self) -> Outcome:
        server, measurement = self._running(), self._measurement
        while measurement.has_timed_requests_left:  # a side that gives only a status took no turn
            self._run("requests", measurement.take_turn(first_tokens=False))
        while measurement.first_tokens_wanted and self.sample():
            pass
        if measurement.first_token_ms:
            self._context.first_tokens[self._name, self._replicate] = len(measurement.first_token_ms)
        try:
            outcome = measurement.outcome(self._launch_facts(server))
        except Unanswered as error:
            raise self._unanswered(error) from None
        assert outcome.serving
        failed = [reply for reply in outcome.serving.replies if reply.error]
        self.is_running = not (failed or measurement.first_token_error)
        if not self.is_running and (reason := server.exit_reason()):
            raise server.failure("crashed", reason)
        for reply in failed:
            reply.error = scrub_log(self.side, str(reply.error))
        if server.process and _CACHE_WAS_FULL.search(server.process.log_tail()):
            outcome.serving.cache_was_full = True
        outcome.serving.first_difference = self._first_difference(measurement.texts)
        outcome.notes = [*(scrub_log(self.side, note) for note in outcome.notes), *server.notes]
        outcome.loaded, server.loaded = server.loaded, None
        self._finished[self._name] = measurement
        return outcome

    def profiles(self) -> dict[str, Profile]:
        server, found = self._server, {}
        if server and server.profile_folder and self.is_running and self.side.name in TIMED_SIDES:
            for name in (name for name, own in self._finished.items() if own.workload.is_serial):
                server.limit_time(self._plans[name].workload.spec.timeout)
                try:
                    with self._awake():
                        found[name] = profile_launch(server, self._finished[name], self._context.gpu)
                except (CaseFailed, Unanswered) as error:
                    return found | {name: Profile(error=scrub_log(self.side, str(error)))}
        return found

    def end_process(self) -> None:
        self.is_running, self._finished = False, {}
        if self._server:
            self._server.stop()

    def close(self, gently: bool) -> None:
        self._closed = True
        self.end_process()

    def _running(self) -> Server:
        assert self._server
        return self._server

    def _launch(self) -> None:
        self.end_process()
        context = self._context
        context.state.progress.working_on(f"starting the server of {self._name} ({self.side.name})")
        self._server = None
        with self._awake():
            try:
                limits, sleeps = context.limits.get(self.side.name), context.sharing == "sleeping"
                self._server = Server(self.side, self._plan.server, limits, context.compares, sleeps)
            except Unavailable as error:
                raise CaseFailed(Outcome(status="skipped", reason=scrub_log(self.side, str(error)))) from None
            context.awake = self._server
            if self._closed:  # by Ctrl-C, on another thread
                self._server.stop()
            timeout = max(plan.workload.spec.timeout for plan in self._plans.values())
            self._server.wait_until_ready(timeout, context.start_progress)
        self.is_running = True

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Where servers share the GPU by sleeping, this one has it meanwhile."""
        context = self._context
        if context.sharing != "sleeping":
            yield
            return
        with context.gpu:
            if (other := context.awake) is not self._server or other is None:
                context.awake = None
                if other:
                    other.sleep()
                if self._server:
                    self._server.wake()
                context.awake = self._server
            yield

    def _run(self, phase: str, work: Coroutine[Any, Any, T]) -> T:
        server = self._running()
        server.phase, self.is_running = phase, False
        try:
            with self._awake():
                result = server.run(work)
        except Unanswered as error:
            raise self._unanswered(error) from None
        finally:
            if inspect.getcoroutinestate(work) == inspect.CORO_CREATED:  # the server could not be woken
                work.close()
        self.is_running = True
        return result

    def _unanswered(self, error: Unanswered) -> CaseFailed:
        self.is_running, server = error.refused, self._running()
        return server.failure("crashed", (None if error.refused else server.exit_reason()) or str(error))

    def _launch_facts(self, server: Server) -> Served:
        context, facts = self._context, server.facts.model_copy()
        facts.sharing, facts.alive = context.sharing, context.alive
        if server.process:
            facts.host = host_description()
            asleep = context.sharing == "sleeping"
            facts.gpu_bytes = context.monitor.bytes_of(server.process.tree) if context.monitor and not asleep else None
        return facts

    def _first_difference(self, texts: list[str | None]) -> tuple[int, int] | None:
        """The request and the character. Replies are never stored, so the side that finishes second finds them."""
        if self.side.name not in TIMED_SIDES:
            return None
        others = self._context.texts.setdefault((self._name, self._replicate), texts)
        for index, (one, other) in enumerate(zip(texts, others, strict=False)):
            if one is not None and other is not None and one != other:
                return index, sum(1 for _ in takewhile(bool, map(operator.eq, one, other)))
        return None

    def _check_program(self) -> None:
        """Its id covers a file's time stamp, which means nothing on another node. RunState compares contents."""
        now, name, state = self._running().facts, self.side.name, self._context.state
        for record in state.records(self._name):
            before = record.sides[name].serving if name in record.sides else None
            comparable = self.side.mirror is None or (record.card is not None and record.card == state.gpu_id)
            if before and comparable and before.program_id != now.program_id:
                raise InputError(
                    f"the server of the {name} side ({now.program}) changed since the first launch of "
                    f"'{self._name}'. Undo the change, or start a new run without --resume."
                )
