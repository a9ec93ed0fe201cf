"""One case on a server that is ready: agree on the requests' form, warm up, time, and count."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from moebench.results.records import Outcome
from moebench.results.serving import Drafts, Reply, Served
from moebench.serving.answers import is_correct
from moebench.serving.client import Batch, Client
from moebench.serving.counters import drafts_between, generated_between, read_counters
from moebench.serving.stream import Parsed, parse
from moebench.serving.workload import PATHS, Form, Request, Workload

_REFUSALS = (400, 404, 405, 422)
_OTHERS_TOKENS = 1.25  # the server's count over ours, beyond what a last step's surplus drafts explain
_KEY_HINT = ". Set MOEBENCH_API_KEY to the server's key"


class Unanswered(Exception):
    """No request got a whole reply."""

    def __init__(self, error: str | None) -> None:
        super().__init__(f"{error}{_KEY_HINT if str(error).startswith(('HTTP 401', 'HTTP 403')) else ''}")
        self.refused = str(error).startswith("HTTP 4")  # by a server that is in good health


@dataclass
class Exchange:
    """What a server is sent beyond the workload, and how far a case has got with it."""

    model: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    salt: str | None = None  # keeps the prefix cache of earlier requests out
    shares_cache: bool = False  # whether this case's requests may use each other's
    dropped: set[str] = field(default_factory=set)  # the fields that it refused
    phase: str = "warm-up"

    def body(self, request: Request, label: str) -> dict[str, Any]:
        own = ({"model": self.model} if self.model else {}) | self.fields
        own |= {"cache_salt": self.salt if self.shares_cache else f"{self.salt}-{label}"} if self.salt else {}
        return {key: value for key, value in (request.body | own).items() if key not in self.dropped}

    def drop_named_in(self, error: str) -> bool:
        optional = {"ignore_eos", "seed", "stream_options", "cache_salt", *self.fields} - self.dropped
        named = {key for key in optional if key in error}
        self.dropped |= named
        return bool(named)


async def measure(client: Client, workload: Workload, exchange: Exchange) -> Outcome:
    """Raises Unanswered."""
    form = await _warm_up(client, workload, exchange)
    requests, exchange.phase = workload.timed(form), "requests"
    bodies = [exchange.body(request, str(index)) for index, request in enumerate(requests)]
    before = read_counters((await client.get("/metrics"))[1])
    batch = await client.send_all(PATHS[form], bodies, workload.concurrency or len(bodies), workload.arrivals())
    after = read_counters((await client.get("/metrics"))[1]) if before else before
    parsed = [parse(capture) for capture in batch.captures]
    if all(each.reply.error for each in parsed):
        raise Unanswered(parsed[0].reply.error)
    replies = [_checked(each, request, workload) for each, request in zip(parsed, requests, strict=True)]
    notes = _form_notes(workload, form, exchange)
    counted = drafts_between(before, after)
    if generated_between(before, after) > _OTHERS_TOKENS * workload.requests * workload.output_tokens + 64:
        counted = None
        notes.append("the server answered other clients meanwhile, so its counters of speculation were not used")
    inputs = hashlib.sha256(json.dumps([request.body for request in requests]).encode()).hexdigest()[:16]
    return Outcome(status="ok", inputs=inputs, notes=notes, serving=_served(batch, replies, _sum(parsed) or counted))


async def _warm_up(client: Client, workload: Workload, exchange: Exchange) -> Form:
    errors = []
    for form in workload.forms:
        first, *others = workload.warming(form)
        while True:
            capture = (await client.send_all(PATHS[form], [exchange.body(first, "warm")], 1)).captures[0]
            error = parse(capture).reply.error
            if not (error and capture.status in _REFUSALS and exchange.drop_named_in(error)):
                break
        if error is None:
            bodies = [exchange.body(request, f"warm{index}") for index, request in enumerate(others)]
            await client.send_all(PATHS[form], bodies, workload.concurrency or len(bodies))
            return form
        if capture.status not in _REFUSALS:
            raise Unanswered(error)
        errors.append(error)
    raise Unanswered(next((error for error in errors if "HTTP 404" not in error), errors[0]))


def _checked(parsed: Parsed, request: Request, workload: Workload) -> Reply:
    reply = parsed.reply
    if reply.error is None:
        short = reply.output_tokens is not None and reply.output_tokens < workload.output_tokens
        reply.truncated = short and (workload.ignore_eos or parsed.finish == "length")
    if request.answer is not None:
        reply.correct = reply.error is None and is_correct(parsed.text, request.answer)
    return reply


def _sum(parsed: list[Parsed]) -> Drafts | None:
    each = [one.drafts for one in parsed if one.drafts]
    return Drafts(accepted=sum(one.accepted for one in each), steps=sum(one.steps for one in each)) if each else None


def _served(batch: Batch, replies: list[Reply], drafts: Drafts | None) -> Served:
    return Served(
        replies=replies,
        seconds=round(batch.seconds, 6),
        drafts=drafts,
        client_busy=round(batch.busy, 3),
        client_lag_ms=round(batch.lag_ms, 3),
    )


def _form_notes(workload: Workload, form: Form, exchange: Exchange) -> list[str]:
    notes = []
    if form != workload.forms[0]:
        notes.append("the server refused token ids and was sent as many words, so input lengths are approximate")
    if refused := sorted(exchange.dropped - {"cache_salt", *exchange.fields}):
        notes.append(f"the server refused {', '.join(refused)}, so the requests went without")
    return notes
