"""Sends requests and notes when bytes arrive. Nothing is parsed or encoded while the clock runs."""

import asyncio
import gc
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import aiohttp

from moebench.results.serving import Spread
from moebench.serving.stream import Capture

_HEARTBEAT_SECONDS = 0.05
_QUESTION_SECONDS = 30
_LARGEST_REPLY_BYTES = 2**28


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str | None = None


@dataclass(frozen=True)
class Batch:
    captures: list[Capture]
    seconds: float
    busy: float  # the share of that time in which the client computed
    lag_ms: float


class Client:
    """Keeps its connections from the warm-up to the timed requests."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._url = endpoint.url
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(partial(_note, "reused"))
        # Called just before the body is written: connecting and building headers are not the server's time.
        trace.on_request_chunk_sent.append(partial(_note, "sent"))
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression would buffer
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_QUESTION_SECONDS),
            headers=headers | ({"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}),
            trace_configs=[trace],
        )

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> tuple[int | None, str]:
        """The status and the body; or no status, and why."""
        try:
            timeout = aiohttp.ClientTimeout(total=_QUESTION_SECONDS)
            async with self._session.get(self._url + path, timeout=timeout, max_redirects=2) as response:
                return response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            return None, _describe(error)

    async def first_model(self) -> str | None:
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads((await self.get("/v1/models"))[1])["data"][0]["id"])
        return None

    async def send_all(
        self, path: str, bodies: Sequence[dict[str, Any]], concurrency: int, due: Sequence[float] = ()
    ) -> Batch:
        """`due` gives each request's earliest start, in seconds. Waiting for a free slot is not part of its time."""
        encoded = [json.dumps(body).encode() for body in bodies]
        captures = [Capture() for _ in bodies]
        waiting = iter(range(len(bodies)))
        lags: list[float] = []

        async def take_turns() -> None:
            for index in waiting:
                if due:
                    await asyncio.sleep(began + due[index] - time.perf_counter())
                await self._send(path, encoded[index], captures[index])

        collecting = gc.isenabled()
        gc.disable()  # a full collection takes longer than many a token
        heartbeat = asyncio.create_task(_beat(lags))
        began, computed = time.perf_counter(), time.thread_time()
        try:
            await asyncio.gather(*(take_turns() for _ in range(min(concurrency, len(bodies)))))
            seconds = time.perf_counter() - began
            return Batch(captures, seconds, (time.thread_time() - computed) / seconds, Spread.of(lags).p90 or 0.0)
        finally:
            heartbeat.cancel()
            if collecting:
                gc.enable()

    async def _send(self, path: str, body: bytes, capture: Capture) -> None:
        began, size = time.perf_counter(), 0
        trace: dict[str, float] = {}
        try:
            async with self._session.post(
                self._url + path, data=body, allow_redirects=False, trace_request_ctx=trace
            ) as response:
                capture.status = response.status
                while data := await response.content.readany():
                    capture.chunks.append((1000 * (time.perf_counter() - trace.get("sent", began)), data))
                    if (size := size + len(data)) > _LARGEST_REPLY_BYTES:
                        capture.chunks, capture.broken = [], "the reply did not end within 256 MiB"
                        return
        except (aiohttp.ClientError, OSError) as error:
            if capture.status is None and "reused" in trace:  # the server had closed it while it was idle
                await self._send(path, body, capture)
            else:
                capture.broken = _describe(error)


async def _note(event: str, session: object, context: SimpleNamespace, parameters: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx.setdefault(event, time.perf_counter())


async def _beat(lags: list[float]) -> None:
    """A timer that fires late shows that replies were waiting to be read too."""
    while True:
        due = time.perf_counter() + _HEARTBEAT_SECONDS
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        lags.append(max(0.0, 1000 * (time.perf_counter() - due)))


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return f"cannot connect: {'connection refused' if refused else error.os_error.strerror or error.os_error}"
    if isinstance(error, TimeoutError):
        return f"no answer within {_QUESTION_SECONDS} s"
    return f"the connection broke ({type(error).__name__})"
