"""One side's turn on the GPU: start its server, measure the cases that share it, and stop it."""

import asyncio
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from moebench.errors import JobError
from moebench.results.records import Loaded, Outcome, Status
from moebench.runner import strays
from moebench.runner.builtin_server import engine_facts
from moebench.runner.cache import digest
from moebench.runner.disk import require_disk_space
from moebench.runner.installation import installation
from moebench.runner.ledger import Progress, UnderWay
from moebench.runner.origins import origin, scrub_log
from moebench.runner.serving_plan import Job, server_variables
from moebench.runner.side import Side
from moebench.serving.client import Client, Endpoint
from moebench.serving.launchers import MODULES, plan_launch
from moebench.serving.launchers.base import HOST, Launch, Place, ServerSpec, Unavailable
from moebench.serving.launchers.builtin import declared_failure
from moebench.serving.layers import moe_layers
from moebench.serving.measure import Exchange, Unanswered, measure
from moebench.serving.process import ServerProcess, free_port

T = TypeVar("T")
START_UP = "start-up"
_READY_POLL_SECONDS, _WATCH_SECONDS = 0.05, 0.25
_NEWS_SECONDS = 60.0  # an engine may compile for minutes, and its user should see at what
_LAST_WORDS_SECONDS = 1.0  # a server's connections break a little before it exits
_URL_KEYS = ("MOEBENCH_API_KEY", "OPENAI_API_KEY")
_LAUNCH_KEYS = ("MOEBENCH_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY")


class _Ended(Exception):
    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def take_turn(
    side: Side, jobs: dict[str, Job], salt: str, progress: Progress, under_way: UnderWay
) -> dict[str, Outcome]:
    """The jobs have one spec. After a failure the rest get a fresh server, so that each has a status of its own."""
    outcomes: dict[str, Outcome] = {}
    while waiting := {name: job for name, job in jobs.items() if name not in outcomes}:
        progress.working_on(f"starting the server of {next(iter(waiting))} ({side.name})")
        under_way(list(waiting))
        try:
            server = _Server(side, next(iter(waiting.values())).spec, progress)
        except Unavailable as error:
            return outcomes | dict.fromkeys(waiting, Outcome(status="skipped", reason=scrub_log(side, str(error))))
        try:
            outcomes |= asyncio.run(server.serve(waiting, salt, under_way))
        finally:
            server.stop()
    return outcomes


class _Server:
    def __init__(self, side: Side, spec: ServerSpec, progress: Progress) -> None:
        self._side, self._spec, self._progress = side, spec, progress
        self._process: ServerProcess | None = None
        self._facts: dict[str, Any] = {}  # fields of Served
        self._notes: list[str] = []
        self._loaded: Loaded | None = None  # until an outcome has it
        # Without flags for it, caching is set request by request.
        self._salted = spec.server not in MODULES
        self._fields: dict[str, Any] = {"cache_prompt": spec.prefix_cache} if self._salted else {}
        variables, url = server_variables(side), spec.server
        if not spec.is_url:
            place = Place(side.python, side.root, variables, free_port())
            launch, url = plan_launch(spec, place), f"http://{HOST}:{place.port}"
            self._facts, self._fields = _describe(side, spec, launch), self._fields | launch.fields
            self._loaded = None if spec.engine else installation(side, launch, place)
            mark = {strays.VARIABLE: strays.new_mark()}  # Ray kills a server's keeper along with its actor
            self._process = ServerProcess(launch.command, side.root, launch.variables | variables | mark)
        keys = (variables.get(name, "").strip() for name in (_URL_KEYS if spec.is_url else _LAUNCH_KEYS))
        self._endpoint = Endpoint(url, next(filter(None, keys), None))

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    async def serve(self, jobs: dict[str, Job], salt: str, under_way: UnderWay) -> dict[str, Outcome]:
        """Measures jobs for as long as the server is sound."""
        outcomes, began = {}, time.monotonic()
        async with Client(self._endpoint) as client:
            try:
                await self._watched(self._ready(client), max(job.timeout for job in jobs.values()), "was not ready")
            except _Ended as ended:
                return dict.fromkeys(jobs, self._failure(ended.status, START_UP, str(ended)))
            self._facts["ready_seconds"] = round(time.monotonic() - began, 2)
            self._facts["moe"] = moe_layers(self._spec)
            if self._spec.engine:
                self._notes, self._loaded = await engine_facts(client, self._side, self._spec.engine)
                code = sorted(self._loaded.files.items()), sorted(self._loaded.packages.items())
                self._facts["program_id"] = digest(self._side.python, *code)
            named = self._spec.model if self._spec.server not in MODULES else None
            model = named or await client.first_model()
            for name, job in jobs.items():
                self._progress.working_on(f"{name} ({self._side.name})")
                under_way([name])
                exchange = Exchange(model, self._fields, digest(salt, name) if self._salted else None)
                exchange.shares_cache = self._spec.prefix_cache
                outcomes[name], sound = await self._measure(client, job, exchange)
                if not sound:
                    break
        return outcomes

    async def _ready(self, client: Client) -> None:
        began = told = time.monotonic()
        while True:
            status, text = await client.get("/health")
            if status is not None and (status < 500 or status == 501):  # not every server has this path
                return
            if self._process is None and status != 503:
                raise _Ended("crashed", f"the server is not up: {f'HTTP {status}' if status else text}")
            if self._process and time.monotonic() - told > _NEWS_SECONDS:
                told, line = time.monotonic(), scrub_log(self._side, self._process.last_line())
                self._progress.say(f"The server is not ready after {told - began:.0f} s. Its last line: {line}")
            await asyncio.sleep(_READY_POLL_SECONDS)

    async def _measure(self, client: Client, job: Job, exchange: Exchange) -> tuple[Outcome, bool]:
        if self._process:
            self._process.forget_output()
        try:
            outcome = await self._watched(measure(client, job.workload, exchange), job.timeout, "did not finish")
        except _Ended as ended:
            return self._failure(ended.status, exchange.phase, str(ended)), False
        except Unanswered as error:
            ending = None if error.refused else self._ending(_LAST_WORDS_SECONDS)
            return self._failure("crashed", exchange.phase, ending or str(error)), error.refused
        assert outcome.serving
        failed = [reply for reply in outcome.serving.replies if reply.error]
        if failed and (ending := self._ending(_LAST_WORDS_SECONDS)):
            return self._failure("crashed", exchange.phase, ending), False
        for reply in failed:
            reply.error = scrub_log(self._side, str(reply.error))
        outcome.serving = outcome.serving.model_copy(update=self._facts)
        outcome.notes += self._notes
        outcome.loaded, self._loaded = self._loaded, None
        return outcome, not failed

    async def _watched(self, work: Coroutine[Any, Any, T], seconds: float, late: str) -> T:
        task, deadline = asyncio.create_task(work), time.monotonic() + seconds
        try:
            while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
                if ending := self._ending():
                    raise _Ended("crashed", ending)
                if time.monotonic() > deadline:
                    raise _Ended("timeout", f"the server {late} within {seconds:g} s (the key `timeout`)")
            return task.result()
        finally:
            task.cancel()

    def _ending(self, wait_seconds: float = 0.0) -> str | None:
        ending = self._process.ending(wait_seconds) if self._process else None
        return ending and f"the server {ending}"

    def _failure(self, status: Status, phase: str, reason: str) -> Outcome:
        cause, log = self._process.last_words() if self._process else (None, "")
        if self._spec.engine and (declared := declared_failure(cause)):
            return Outcome(status=declared[0], phase=phase, reason=scrub_log(self._side, declared[1]))
        if cause and status == "crashed" and not reason.startswith("HTTP 4"):
            reason = f"{reason.rstrip('.')}: {cause}"
        require_disk_space(reason, log)
        return Outcome(
            status=status, phase=phase, reason=scrub_log(self._side, reason), log=scrub_log(self._side, log) or None
        )


def _describe(side: Side, spec: ServerSpec, launch: Launch) -> dict[str, Any]:
    program, file = origin(side, launch.program), Path(launch.program)
    from_elsewhere = program.startswith("working-tree:") and spec.server in ("vllm", "sglang")
    if side.foreign and (from_elsewhere or any(file.is_relative_to(root) for root in side.foreign)):
        raise JobError(
            f"the {side.name} side would start {launch.program}, which is not its own copy, so the comparison would "
            "be false. Remove the repository from PYTHONPATH."
        )
    in_checkout = side.repository and file.is_relative_to(side.root)  # the side's own hash covers those
    stamp = (file, file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() and not in_checkout else None
    return {
        "command": ["python" if word == side.python else scrub_log(side, word) for word in launch.command],
        "program": program,
        "program_id": digest(side.python, program, stamp),
    }
