"""The OpenAI API. It runs on a thread of its own, so that the scheduler waits for nothing but the device."""

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from aiohttp import web
from torch.autograd.profiler import profile

from moebench.engine.requests import read_request
from moebench.engine.scheduler import Request, Scheduler
from moebench.engine.text import Text

_NOT_FINITE = {"error": {"message": "the model's logits are not finite, so a kernel is wrong or overflows"}}
Pieces = AsyncIterator[tuple[str, str | None]]  # text, and the finish reason with the last


class Api:
    def __init__(
        self, scheduler: Scheduler, text: Text, model: str, facts: dict[str, Any], traces: Path | None = None
    ) -> None:
        """`facts` is what /health answers: how the engine was set up. Given a folder for `traces`, it can profile."""
        self._traces = traces
        self._scheduler, self._text, self._model, self._facts = scheduler, text, model, facts

    def start(self, listener: socket.socket) -> None:
        application = web.Application(client_max_size=2**26)
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/v1/completions", self._complete)
        application.router.add_post("/v1/chat/completions", self._complete)
        if self._traces:
            application.router.add_post("/start_profile", self._start_profile)
            application.router.add_post("/stop_profile", self._stop_profile)
        options: dict[str, Any] = {"print": None, "access_log": None, "handle_signals": False}
        options |= {"sock": listener, "handler_cancellation": True}
        listener.listen()
        threading.Thread(target=web.run_app, args=(application,), kwargs=options, daemon=True).start()

    async def _health(self, http: web.Request) -> web.Response:
        return web.json_response(self._facts)

    async def _start_profile(self, http: web.Request) -> web.Response:
        """A GPU's kernels are seen whichever thread launches them."""
        gpu = torch.cuda.is_available()
        self._profiler = profile(use_device="cuda" if gpu else None, use_cpu=not gpu, use_kineto=True)
        self._profiler.__enter__()
        return web.Response()

    async def _stop_profile(self, http: web.Request) -> web.Response:
        assert self._traces
        self._profiler.__exit__(None, None, None)
        self._profiler.export_chrome_trace(str(self._traces / "trace.json"))
        return web.Response()

    async def _models(self, http: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": self._model, "object": "model"}]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        is_chat, decoder = "chat" in http.path, self._scheduler.decoder
        try:
            body = json.loads(await http.read())
            request = read_request(body, is_chat, self._text, decoder.model.architecture.vocabulary, decoder.context)
        except (ValueError, RecursionError) as error:
            return web.json_response({"error": {"message": str(error), "type": "invalid_request_error"}}, status=400)
        kind = ("chat.completion.chunk" if body.get("stream") else "chat.completion") if is_chat else "text_completion"
        head = {"id": f"cmpl-{secrets.token_hex(8)}", "object": kind, "created": int(time.time()), "model": self._model}
        try:
            if body.get("stream"):
                return await self._stream(http, request, head, is_chat)
            text = "".join([piece async for piece, _ in self._generate(request)])
            if request.finish == "error":
                return web.json_response(_NOT_FINITE, status=500)
            content = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
            choice = {"index": 0, "finish_reason": request.finish} | content
            return web.json_response(head | {"choices": [choice]} | self._counts(request))
        finally:
            request.abandoned = True  # frees the slot of a client that has left

    async def _stream(
        self, http: web.Request, request: Request, head: dict[str, Any], is_chat: bool
    ) -> web.StreamResponse:
        """An event holds the tokens of one step."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        role = {"role": "assistant"}
        with suppress(ConnectionError):
            pieces = self._generate(request)
            await response.prepare(http)
            async for text, finish in pieces:
                content = {"delta": role | {"content": text}} if is_chat else {"text": text}
                event = head | {"choices": [{"index": 0, "finish_reason": finish} | content]}
                await response.write(_event(_NOT_FINITE if finish == "error" else event))
                role = {}
            await response.write_eof(_event(head | {"choices": []} | self._counts(request)) + b"data: [DONE]\n\n")
        return response

    def _generate(self, request: Request) -> Pieces:
        loop, decode = asyncio.get_running_loop(), self._text.decoder()
        arrived: asyncio.Queue[tuple[list[int], str | None]] = asyncio.Queue()

        def deliver(tokens: list[int], finish: str | None) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, (tokens, finish))

        async def pieces() -> Pieces:
            finish = None
            while finish is None:
                tokens, finish = await arrived.get()
                yield decode(tokens[:-1] if finish == "stop" else tokens), finish

        request.deliver = deliver
        self._scheduler.submit(request)
        return pieces()

    def _counts(self, request: Request) -> dict[str, Any]:
        """Accepted drafts go under llama.cpp's name for them."""
        given, made = len(request.prompt), len(request.reply)
        usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
        drafts = {"timings": {"draft_n_accepted": request.accepted}} if self._scheduler.decoder.drafts else {}
        return {"usage": usage | {"prompt_tokens_details": {"cached_tokens": 0}}} | drafts


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()
