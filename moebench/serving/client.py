"""Sends requests and notes when bytes arrive. Nothing is parsed or encoded while the clock runs."""

import asyncio
import gc
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import aiohttp

from moebench.serving.stream import RawReply

_HEARTBEAT_SECONDS = 0.05
_QUESTION_SECONDS = 30
_LARGEST_REPLY_BYTES = 2**28
_LAST_EVENT = re.compile(rb"\ndata: ?\[DONE\]\r?\n")


@dataclass(frozen=True)
class Endpoint:
    url: str  # without /v1
    key: str | None = None


@dataclass(frozen=True)
class Batch:
    captures: list[RawReply]
    seconds: float
    computed_seconds: float  # of those, by the client
    lags_ms: list[float]  # how late its timers fired


class Client:
    """Each request gets a connection of its own. A server may close an idle one, and no request is ever sent twice."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._url, self._key = endpoint.url, endpoint.key

    async def __aenter__(self) -> "Client":
        trace = aiohttp.TraceConfig()
        # Called just before the body is written: connecting and building headers are not the server's time.
        trace.on_request_chunk_sent.append(_note_sending)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression would buffer
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_QUESTION_SECONDS),
            headers=headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            trace_configs=[trace],
        )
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

    async def post(self, path: str, body: dict[str, Any]) -> tuple[int | None, str]:
        """For an order to the server, which may take long."""
        try:
            async with self._session.post(self._url + path, json=body, allow_redirects=False) as response:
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
        captures = [RawReply() for _ in bodies]
        waiting = iter(range(len(bodies)))
        lags: list[float] = []

        async def take_turns() -> None:
            for index in waiting:
                if due:
                    await asyncio.sleep(began + due[index] - time.perf_counter())
                await self._send(path, encoded[index], captures[index], began)

        collecting = gc.isenabled()
        gc.disable()  # a full collection takes longer than many a token
        heartbeat = asyncio.create_task(_beat(lags))
        began, computed = time.perf_counter(), time.thread_time()
        try:
            await asyncio.gather(*(take_turns() for _ in range(min(concurrency, len(bodies)))))
            seconds = time.perf_counter() - began
            return Batch(captures, seconds, time.thread_time() - computed, lags)
        finally:
            heartbeat.cancel()
            if collecting:
                gc.enable()

    async def _send(self, path: str, body: bytes, capture: RawReply, batch_began: float) -> None:
        sent, size, end = SimpleNamespace(at=time.perf_counter(), noted=False), 0, b"\n"
        try:
            async with self._session.post(
                self._url + path, data=body, allow_redirects=False, trace_request_ctx=sent
            ) as response:
                capture.status = response.status
                # A server may keep the stream open after its last event, and must not keep a slot waiting.
                while not _LAST_EVENT.search(end) and (data := await response.content.readany()):
                    capture.chunks.append((1000 * (time.perf_counter() - sent.at), data))
                    end = (end + data[-32:])[-32:]
                    if (size := size + len(data)) > _LARGEST_REPLY_BYTES:
                        capture.chunks, capture.broken = [], "the reply did not end within 256 MiB"
                        break
        except (aiohttp.ClientError, OSError) as error:
            capture.broken = _describe(error)
        capture.sent_ms = 1000 * (sent.at - batch_began)


async def _note_sending(session: object, context: SimpleNamespace, parameters: object) -> None:
    if (sent := context.trace_request_ctx) and not sent.noted:
        sent.at, sent.noted = time.perf_counter(), True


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
