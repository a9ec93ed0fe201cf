"""Continuous batching over a fixed number of slots. A waiting prompt goes before the next step."""

import queue
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from moebench.engine.decoder import Decoder, Pending


@dataclass
class Request:
    prompt: list[int]
    most_tokens: int
    temperature: float = 0.0
    seed: int = 0
    stop_tokens: Collection[int] = ()
    deliver: Callable[[list[int], str | None], None] = lambda tokens, finish: None  # on the scheduler's thread
    abandoned: bool = False
    reply: list[int] = field(default_factory=list)
    accepted: int = 0  # drafts in the reply. The last token of each step counts as the model's own
    finish: str | None = None  # stop, length, abort, or error if the logits were not finite


class Scheduler:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._waiting: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._active: dict[int, Request] = {}
        self._ahead: tuple[list[int], Pending] | None = None

    def submit(self, request: Request) -> None:
        """From any thread."""
        self._waiting.put(request)

    def complete(self, *requests: Request) -> list[list[int]]:
        for request in requests:
            self.submit(request)
        while not all(request.finish for request in requests):
            self.turn()
        return [request.reply for request in requests]

    def turn(self) -> None:
        """Admits a request or makes a step. With nothing to do, it waits for a request."""
        if self._ahead is None and (self._can_admit() or not self._active):
            request, slot = self._waiting.get(), min(set(range(self.decoder.slots)) - self._active.keys())
            self._active[slot] = request
            self._take([slot], self.decoder.begin(slot, request.prompt, request.temperature, request.seed))
            return
        current = self._ahead or self._launch()
        self._ahead = self._launch() if self._can_run_ahead() else None
        self._take(*current)

    def _launch(self) -> tuple[list[int], Pending]:
        slots = sorted(self._active)
        return slots, self.decoder.step(slots)

    def _can_admit(self) -> bool:
        return len(self._active) < self.decoder.slots and not self._waiting.empty()

    def _can_run_ahead(self) -> bool:
        """Only if the step in flight cannot end a reply: a needless step would delay the next prompt."""
        most = self.decoder.drafts + 1
        going_on = [
            not request.stop_tokens and request.most_tokens - len(request.reply) > most
            for request in self._active.values()
        ]
        return self.decoder.is_asynchronous and bool(going_on) and all(going_on) and not self._can_admit()

    def _take(self, slots: list[int], pending: Pending) -> None:
        for slot, tokens in zip(slots, pending(), strict=True):
            if (request := self._active.get(slot)) is None:  # it was given up while this step was queued
                continue
            tokens = tokens[: request.most_tokens - len(request.reply)]
            stop = next((index for index, token in enumerate(tokens) if token in request.stop_tokens), None)
            tokens = tokens if stop is None else tokens[: stop + 1]
            request.reply += tokens
            request.accepted += max(0, len(tokens) - 1)
            endings = {
                "error": not tokens,
                "stop": stop is not None,
                "length": len(request.reply) == request.most_tokens,
                "abort": request.abandoned,
            }
            request.finish = next((name for name, reached in endings.items() if reached), None)
            if request.finish:
                del self._active[slot]
            request.deliver(tokens, request.finish)
