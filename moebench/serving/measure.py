"""One case on a server that is ready: agree on the requests' form, warm up, take turns, and count."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from moebench.results.records import Outcome, Sample
from moebench.results.serving import Drafts, Percentiles, Reply, Served
from moebench.serving.answers import is_correct
from moebench.serving.client import Batch, Client
from moebench.serving.counters import GENERATED, PREEMPTED, counted_between, drafts_in, read_counters
from moebench.serving.stream import NO_TOKEN, Parsed, parse
from moebench.serving.workload import PATHS, Request, Workload

_REFUSALS = (400, 404, 405, 422)
_OTHERS_TOKENS = 1.25  # the server's count over ours, beyond what a last step's surplus drafts explain
_FEWEST_EVENTS = 0.8  # for each token: some end a reply or a character, and get none of their own
_KEY_HINT = ". Set MOEBENCH_API_KEY to the server's key"


class Unanswered(Exception):
    """No request got a whole reply."""

    def __init__(self, error: str | None) -> None:
        super().__init__(f"{error}{_KEY_HINT if str(error).startswith(('HTTP 401', 'HTTP 403')) else ''}")
        self.refused = str(error).startswith("HTTP 4")  # by a server that is in good health


@dataclass
class Measurement:
    """Its steps raise Unanswered."""

    client: Client
    workload: Workload
    model: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # that this server is sent beyond the workload's
    salt: str | None = None  # keeps the prefix cache of earlier requests out
    shares_counters: bool = False  # the other side's requests go to the same server
    first_tokens_a_turn: int = 1
    first_tokens_wanted: int | None = None  # in all, where the other side has had its requests already
    first_token_error: str | None = None
    first_token_ms: list[float] = field(default_factory=list)
    texts: list[str | None] = field(default_factory=list)  # of the timed replies, once there is an outcome
    _dropped: set[str] = field(default_factory=set)  # the fields that the server refused
    _batches: list[Batch] = field(default_factory=list)
    _counted: Counter[str] = field(default_factory=Counter)  # by the server, over the timed requests
    _counters: Counter[str] | None = None  # as last read
    _further_failures: list[Reply] = field(default_factory=list)
    _further: int = 0  # requests after the timed ones

    @property
    def has_timed_requests_left(self) -> bool:
        return sum(len(batch.captures) for batch in self._batches) < len(self._requests)

    async def warm_up(self) -> None:
        errors = []
        for form in self.workload.forms:
            self._form, (first, *others) = form, self.workload.warming(form)
            while True:
                capture = (await self._send([first], "first")).captures[0]
                error = parse(capture).reply.error
                if not (error and capture.status in _REFUSALS and self._drop_named_in(error)):
                    break
            if error is None:
                await self._send(others, "warm")
                self._requests = self.workload.timed(form)
                return
            if capture.status not in _REFUSALS:
                raise Unanswered(error)
            errors.append(error)
        raise Unanswered(next((error for error in errors if "HTTP 404" not in error), errors[0]))

    async def take_turn(self, first_tokens: bool) -> Sample:
        """One timed request, or under load all of them. After those come requests for one token, if they are wanted."""
        if self.has_timed_requests_left:
            done = len(self._batches)
            turn = self._requests[done : done + 1] if self.workload.is_serial else self._requests
            before = self._counters
            if before is None or (before and self.shares_counters):
                before = await self._read_counters()
            self._batches.append(await self._send(turn, f"{done}-", self.workload.arrivals()))
            if before and (self.shares_counters or not self.has_timed_requests_left):
                self._counted.update(counted_between(before, await self._read_counters()))
            self._counters = before
            return {"seconds": self._batches[-1].seconds}
        has_enough = len(self.first_token_ms) == self.first_tokens_wanted
        if not (first_tokens and self.workload.is_serial) or self.first_token_error or has_enough:
            return {}
        replies = [(await self._send_further(1)).reply for _ in range(self.first_tokens_a_turn)]
        for reply in replies:
            cached = reply.cached_tokens and not self.workload.spec.prefix_cache
            self.first_token_error = self.first_token_error or reply.error or ("it was cached" if cached else None)
        excuses = (NO_TOKEN, *(f"HTTP {status}" for status in _REFUSALS))  # a sound server may not serve one token
        self._further_failures += [reply for reply in replies if reply.error and not reply.error.startswith(excuses)]
        times = [reply.ttft_ms for reply in replies if reply.ttft_ms]
        self.first_token_ms += times
        return {} if self.first_token_error else {"first_token_ms": fmean(times), "seconds": sum(times) / 1000}

    async def steps_for(self, tokens: int) -> int:
        """Sends a request for a profile, and returns its decoding steps. All such requests have one prompt length."""
        self._further = -(-self._further // len(self._requests)) * len(self._requests)
        before = await self._read_counters() if self.workload.spec.speculative else Counter[str]()
        parsed = await self._send_further(tokens)
        if parsed.reply.error or parsed.reply.output_tokens is None:
            raise Unanswered(parsed.reply.error or "it gave no token counts")
        counted = drafts_in(counted_between(before, await self._read_counters())) if before else None
        drafts = parsed.drafts or counted or Drafts()
        return max(drafts.steps, parsed.reply.output_tokens - 1 - drafts.accepted)

    def outcome(self, served: Served) -> Outcome:
        """Adds the replies to what is known of the launch."""
        batches = [[(capture, parse(capture)) for capture in batch.captures] for batch in self._batches]
        parsed = [each for batch in batches for _, each in batch]
        if all(each.reply.error for each in parsed):
            raise Unanswered(parsed[0].reply.error)
        notes, counted = self._notes(), drafts_in(self._counted)
        if self._counted[GENERATED] > _OTHERS_TOKENS * sum(sent.body["max_tokens"] for sent in self._requests) + 64:
            counted = None
            notes.append("the server answered other clients meanwhile, so its counters of speculation were not used")
        served.replies = [
            _checked(each, sent, self.workload) for each, sent in zip(parsed, self._requests, strict=True)
        ] + self._further_failures
        ends = ([raw.sent_ms + (each.reply.latency_ms or math.inf) for raw, each in batch] for batch in batches)
        served.seconds = round(
            sum(min(max(own) / 1000, b.seconds) for own, b in zip(ends, self._batches, strict=True)), 6
        )
        served.drafts, served.cache_was_full = _sum(parsed) or counted, self._counted[PREEMPTED] > 0
        if not (served.drafts or self.workload.spec.speculative) and 2 * sum(map(_lacks_events, parsed)) > len(parsed):
            notes.append("the server counted more tokens than it sent chunks: if it hid some, TPOT is too low")
        served.first_token_ms = [] if self.first_token_error else [round(ms, 3) for ms in self.first_token_ms]
        busy = sum(batch.computed_seconds for batch in self._batches) / sum(batch.seconds for batch in self._batches)
        lag = Percentiles.of(ms for batch in self._batches for ms in batch.lags_ms).p90 or 0.0
        served.client_busy, served.client_lag_ms = round(busy, 3), round(lag, 3)
        self.texts = [None if each.reply.error else each.whole_text for each in parsed]
        inputs = hashlib.sha256(json.dumps([request.body for request in self._requests]).encode()).hexdigest()[:16]
        return Outcome(status="ok", inputs=inputs, notes=notes, serving=served)

    async def _read_counters(self) -> Counter[str]:
        return read_counters((await self.client.get("/metrics"))[1])

    async def _send_further(self, tokens: int) -> Parsed:
        request = self.workload.further(self._form, self._further, tokens)
        self._further += 1
        return parse((await self._send([request], f"further{self._further}-")).captures[0])

    async def _send(self, requests: Sequence[Request], label: str, due: Sequence[float] = ()) -> Batch:
        bodies = [self._body(request, f"{label}{index}") for index, request in enumerate(requests)]
        return await self.client.send_all(PATHS[self._form], bodies, self.workload.spec.concurrency or len(bodies), due)

    def _body(self, request: Request, label: str) -> dict[str, Any]:
        own = ({"model": self.model} if self.model else {}) | self.fields
        own |= (
            {"cache_salt": self.salt if self.workload.spec.prefix_cache else f"{self.salt}-{label}"}
            if self.salt
            else {}
        )
        return {key: value for key, value in (request.body | own).items() if key not in self._dropped}

    def _drop_named_in(self, error: str) -> bool:
        optional = {"ignore_eos", "seed", "stream_options", "cache_salt", *self.fields} - self._dropped
        named = {key for key in optional if key in error}
        self._dropped |= named
        return bool(named)

    def _notes(self) -> list[str]:
        notes, spec = [], self.workload.spec
        if spec.request_rate is None and spec.requests < (spec.concurrency or 0):
            notes.append("there were fewer requests than the concurrency, so it was never reached")
        if self._form != self.workload.forms[0]:
            notes.append("the server refused token ids and was sent as many words, so input lengths are approximate")
        if refused := sorted(self._dropped - {"cache_salt", *self.fields}):
            notes.append(f"the server refused {', '.join(refused)}, so the requests went without")
        if self.first_token_error:
            notes.append(
                f"a request for one token was of no use ({self.first_token_error}), so TTFT rests on the others"
            )
        return notes


def _checked(parsed: Parsed, request: Request, workload: Workload) -> Reply:
    reply = parsed.reply
    if reply.error is None:
        asked = request.body["max_tokens"]
        short = reply.output_tokens is not None and reply.output_tokens < asked
        reply.overlong = (reply.output_tokens or 0) > asked
        reply.truncated = short and (workload.spec.ignore_eos or parsed.finish == "length")
    if request.answer is not None:
        reply.correct = reply.error is None and is_correct(parsed.text, request.answer)
    return reply


def _lacks_events(parsed: Parsed) -> bool:
    """Hidden tokens that the usage does not name look just like several tokens in a chunk."""
    reply = parsed.reply
    streamed = (reply.output_tokens or 0) - reply.hidden_tokens
    return not (reply.buffered or reply.held_back) and parsed.events + 1 < _FEWEST_EVENTS * streamed


def _sum(parsed: list[Parsed]) -> Drafts | None:
    each = [one.drafts for one in parsed if one.drafts]
    return Drafts(accepted=sum(one.accepted for one in each), steps=sum(one.steps for one in each)) if each else None
