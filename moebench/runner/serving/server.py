"""One launch of a server, or a server that is already running, with the client that talks to it."""

import asyncio
import re
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from moebench.errors import JobError
from moebench.host.cache import digest
from moebench.host.disk import require_disk_space
from moebench.host.process import ManagedProcess, free_port
from moebench.host.scratch import scratch_folder
from moebench.results.records import Loaded, Outcome, Status
from moebench.results.serving import Served
from moebench.runner.serving.builtin import engine_facts
from moebench.runner.serving.installation import installation
from moebench.runner.serving.plan import server_variables
from moebench.runner.session import CaseFailed
from moebench.serving.client import Client, Endpoint
from moebench.serving.launchers import MODULES, plan_launch, traits_of
from moebench.serving.launchers.base import HOST, LaunchCommand, Limits, Place, ServerSpec
from moebench.serving.launchers.builtin import declared_failure
from moebench.serving.layers import moe_layers
from moebench.serving.log import find_cause, last_line
from moebench.serving.measure import Unanswered
from moebench.sides.origins import origin, scrub_log
from moebench.sides.side import Side

T = TypeVar("T")
START_UP = "start-up"
GRACE_SECONDS = 5.0  # for a server to free its shared memory and stop its containers
_READY_POLL_SECONDS, _WATCH_SECONDS = 0.05, 0.25
NEWS_SECONDS = 60.0  # an engine may compile for minutes, and its user should see at what
_LAST_WORDS_SECONDS = 1.0  # a server's connections break a little before it exits
_NO_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|not enough memory|no available memory|free memory on device|ALLOC_FAILED"
    r"|(can't|cannot|failed to|unable to) allocate|cudaMalloc failed|\bOOM\b",
    re.IGNORECASE,
)
_TAKEN = re.compile(
    r"in use|EADDRINUSE|already running|\block(ed|file)?\b|busy or unavailable|temporarily unavailable", re.I
)
_URL_KEYS = ("MOEBENCH_API_KEY", "OPENAI_API_KEY")
_LAUNCH_KEYS = ("MOEBENCH_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY")


@dataclass
class StartProgress:
    """Servers that start together share one, so that the user gets one line a minute for all of them."""

    say: Callable[[str], None]
    told: float = 0.0  # when, by the monotonic clock


class Server:
    def __init__(self, side: Side, spec: ServerSpec, limits: Limits | None, profiled: bool, sleeps: bool) -> None:
        """Starts it without waiting. Raises Unavailable."""
        self._side, self.spec, self.phase = side, spec, START_UP
        self.process: ManagedProcess | None = None
        self.profile_folder: Path | None = None
        self.facts = Served()
        self.notes: list[str] = []
        self.loaded: Loaded | None = None
        # Without flags for it, caching is set request by request.
        self.fields: dict[str, Any] = {} if spec.server in MODULES else {"cache_prompt": spec.prefix_cache}
        variables, url = server_variables(side), spec.server
        if not spec.is_url:
            place = Place(
                side.python, side.root, variables, free_port(), limits, scratch_folder() if profiled else None, sleeps
            )
            launch, url = plan_launch(spec, place), f"http://{HOST}:{place.port}"
            self.profile_folder = place.profile_folder if launch.profile_options is not None else None
            self.profile_options = launch.profile_options or {}
            self.facts, self.fields = _describe(side, spec, launch, place), self.fields | launch.fields
            self.loaded = None if spec.engine else installation(side, launch, place)
            self.process = ManagedProcess(launch.command, side.root, launch.variables | variables, GRACE_SECONDS)
        keys = (variables.get(name, "").strip() for name in (_URL_KEYS if spec.is_url else _LAUNCH_KEYS))
        self.endpoint = Endpoint(url, next(filter(None, keys), None))
        self.client = Client(self.endpoint)
        self._loop, self._running = asyncio.Runner(loop_factory=asyncio.new_event_loop), threading.Lock()
        self._stopped = False
        self._loop.run(self.client.__aenter__())

    def wait_until_ready(self, timeout: float, progress: StartProgress) -> None:
        self.limit_time(timeout)
        self.run(self._get_ready(progress))

    def limit_time(self, timeout: float) -> None:
        """For all that `run` does from now on. Waiting while other servers take their turns does not count."""
        self._seconds_left = self._timeout = timeout

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Raises CaseFailed if the server ends or the time runs out."""
        with self._running:
            if self._stopped:
                work.close()
                raise self.failure("crashed", "the server was stopped", lacked_room=True)
            return self._loop.run(self._watched(work))

    def command(self, path: str, body: dict[str, Any] | None = None) -> None:
        """Raises Unanswered if the server refuses it."""
        status, text = self.run(self.client.post(path, body or {}))
        if status != 200:
            raise Unanswered(f"{path} gave {f'HTTP {status}' if status else text}")

    def sleep(self) -> None:
        """A server that cannot is stopped. Its next step then fails, and the group goes on without sleeping."""
        with suppress(CaseFailed):
            self._set_awake(False)

    def wake(self) -> None:
        self._set_awake(True)

    def _set_awake(self, awake: bool) -> None:
        paths, seconds_left = traits_of(self.spec).sleep, self._seconds_left
        assert paths
        try:
            self.command(paths[awake])
        except (CaseFailed, Unanswered) as error:
            self.stop()
            raise self.failure("crashed", f"the server could not sleep and wake: {error}", lacked_room=True) from None
        self._seconds_left = seconds_left

    def exit_reason(self, wait_seconds: float = _LAST_WORDS_SECONDS) -> str | None:
        reason = self.process.exit_reason(wait_seconds) if self.process else None
        return reason and f"the server {reason}"

    def failure(self, status: Status, reason: str, lacked_room: bool = False) -> CaseFailed:
        cause, log = find_cause(self.process.log_tail()) if self.process else (None, "")
        if self.spec.engine and (declared := declared_failure(cause)):
            outcome = Outcome(status=declared[0], phase=self.phase, reason=scrub_log(self._side, declared[1]))
            return CaseFailed(outcome, bool(_NO_MEMORY.search(declared[1])))
        if cause and status == "crashed" and not reason.startswith("HTTP 4"):
            reason = f"{reason.rstrip('.')}: {cause}"
        require_disk_space(reason, log)
        reason, log = scrub_log(self._side, reason), scrub_log(self._side, log)
        starting = self.phase == START_UP and (status == "timeout" or _TAKEN.search(reason))
        lacked_room = bool(lacked_room or starting or _NO_MEMORY.search(reason)) and self.process is not None
        return CaseFailed(Outcome(status=status, phase=self.phase, reason=reason, log=log or None), lacked_room)

    def stop(self) -> None:
        """Any thread may call it."""
        was_stopped, self._stopped = self._stopped, True
        if self.process:
            self.process.stop()
        if not was_stopped:
            with self._running, self._loop:
                for task in asyncio.all_tasks(self._loop.get_loop()):  # SIGTERM ends `run` without cancelling them
                    task.cancel()
                self._loop.run(self.client.__aexit__())

    async def _get_ready(self, progress: StartProgress) -> None:
        began = time.monotonic()
        while True:
            status, text = await self.client.get("/health")
            if status is not None and (status < 500 or status == 501):  # not every server has this path
                break
            if self.process is None and status != 503:
                raise self.failure("crashed", f"the server is not up: {f'HTTP {status}' if status else text}")
            if self.process and time.monotonic() - max(began, progress.told) > NEWS_SECONDS:
                progress.told = time.monotonic()
                line = scrub_log(self._side, last_line(self.process.log_tail()))
                progress.say(f"A server is not ready after {progress.told - began:.0f} s. Its last line: {line}")
            await asyncio.sleep(_READY_POLL_SECONDS)
        self.facts.ready_seconds, self.facts.moe = round(time.monotonic() - began, 2), moe_layers(self.spec)
        if self.spec.engine:
            self.notes, self.loaded = await engine_facts(self.client, self._side, self.spec.engine)
            code = sorted(self.loaded.files.items()), sorted(self.loaded.packages.items())
            self.facts.program_id = digest(self._side.python, *code)
        self.model = (self.spec.model if self.spec.server not in MODULES else None) or await self.client.first_model()

    async def _watched(self, work: Coroutine[Any, Any, T]) -> T:
        task, deadline = asyncio.create_task(work), time.monotonic() + self._seconds_left
        try:
            while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
                if reason := "moebench was stopped" if self._stopped else self.exit_reason(0):
                    raise self.failure("crashed", reason)
                if time.monotonic() > deadline:
                    late = "was not ready" if self.phase == START_UP else "did not finish"
                    raise self.failure("timeout", f"the server {late} within {self._timeout:g} s (the key `timeout`)")
            return task.result()
        finally:
            task.cancel()
            self._seconds_left = deadline - time.monotonic()


def _describe(side: Side, spec: ServerSpec, launch: LaunchCommand, place: Place) -> Served:
    program, file = origin(side, launch.program), Path(launch.program)
    from_elsewhere = program.startswith("working-tree:") and spec.server in ("vllm", "sglang")
    if side.foreign and (from_elsewhere or any(file.is_relative_to(root) for root in side.foreign)):
        raise JobError(
            f"the {side.name} side would start {launch.program}, which is not its own copy, so the comparison would "
            "be false. Remove the repository from PYTHONPATH."
        )
    in_checkout = side.repository and file.is_relative_to(side.root)  # the side's own hash covers those
    stamp = (file, file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() and not in_checkout else None
    words = [
        word.replace(str(place.profile_folder), "<traces>") if place.profile_folder else word for word in launch.command
    ]
    return Served(
        command=["python" if word == side.python else scrub_log(side, word) for word in words],
        program=program,
        program_id=digest(side.python, program, stamp),
    )
