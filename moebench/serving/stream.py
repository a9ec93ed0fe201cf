"""Reads a reply of the OpenAI streaming API from the bytes that arrived, after all timing is over."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from moebench.results.serving import Drafts, Reply

Chunk = tuple[float, bytes]  # milliseconds after sending, and what arrived then
_THOUGHTS = ("reasoning", "reasoning_content", "tool_calls")
_LONGEST_ERROR = 400
_HELD_BACK = 1.1  # the server's own decoding time over ours, beyond which the first text was not the first token


@dataclass
class Capture:
    status: int | None = None
    chunks: list[Chunk] = field(default_factory=list)
    broken: str | None = None  # why the connection failed


@dataclass(frozen=True)
class Parsed:
    reply: Reply
    text: str = ""  # without thoughts
    finish: str | None = None
    drafts: Drafts | None = None


def parse(capture: Capture) -> Parsed:
    if capture.status not in (200, None):
        body = b"".join(data for _, data in capture.chunks).decode(errors="replace")
        return Parsed(Reply(error=f"HTTP {capture.status}: {_message(body)}"))
    reading = _Reading()
    try:
        for arrival, data in _events(capture.chunks):
            reading.take(arrival, data)
        return reading.result(capture.broken)
    except _Refused as error:
        return Parsed(Reply(error=str(error)))
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return Parsed(Reply(error=capture.broken or "the stream holds an event that is not of the OpenAI API"))


def _events(chunks: Sequence[Chunk]) -> Iterator[tuple[float, str]]:
    """Server-sent events, each at the time when its last line of data was whole."""
    unread, data, arrived = b"", [], 0.0
    for arrival, chunk in [*chunks, (chunks[-1][0], b"\n\n")] if chunks else []:
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            name, _, value = line.rstrip(b"\r").decode(errors="replace").partition(":")
            if name == "data":
                data.append(value.strip())
                arrived = arrival
            elif name == "error":
                raise _Refused(f"error in the stream: {_message(value)}")
            elif not line.strip() and data:
                yield arrived, "\n".join(data)
                data = []


class _Refused(Exception):
    """The stream is no whole reply."""


@dataclass
class _Reading:
    text_times: list[float] = field(default_factory=list)
    silent_times: list[float] = field(default_factory=list)  # of tokens without text, such as half a character
    answer: list[str] = field(default_factory=list)
    everything: list[str] = field(default_factory=list)
    finish: str | None = None
    finish_time: float = 0.0
    done: bool = False
    last: dict[str, dict[str, Any]] = field(default_factory=lambda: {"usage": {}, "timings": {}, "sglext": {}})

    def take(self, arrival: float, data: str) -> None:
        if data in ("[DONE]", ""):
            self.done = self.done or bool(data)
            return
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            raise _Refused(f"error in the stream: {_message(data)}")
        self.last |= {key: event[key] for key in self.last if event.get(key)}
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or ""
            thought = next((str(delta[key]) for key in _THOUGHTS if delta.get(key)), "")
            if text or thought:
                self.text_times.append(arrival)
                self.answer.append(text)
                self.everything.append(thought + text)
            elif not (delta.get("role") or choice.get("finish_reason")):
                self.silent_times.append(arrival)
            if choice.get("finish_reason") and self.finish is None:
                self.finish, self.finish_time = str(choice["finish_reason"]), arrival

    def result(self, broken: str | None) -> Parsed:
        if self.finish in ("error", "abort"):
            raise _Refused(f"the server ended the reply with '{self.finish}'")
        times = self.text_times or self.silent_times or ([self.finish_time] if self.finish else [])
        if not times or not (self.finish or self.done):
            what = "the stream ended before its reply did" if times else "the reply holds no streamed token"
            raise _Refused(broken or what)
        usage, timings = self.last["usage"], self.last["timings"]
        first, end = times[0], max(times[-1], self.finish_time)
        reply = Reply(
            ttft_ms=round(first, 4),
            latency_ms=round(end, 4),
            gaps_ms=[round(later - earlier, 3) for earlier, later in pairwise(times)],
            input_tokens=usage.get("prompt_tokens"),
            output_tokens=usage.get("completion_tokens", timings.get("predicted_n")),
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n")),
            held_back=min(self.silent_times, default=first) < first
            or timings.get("predicted_ms", 0) > _HELD_BACK * (end - first) + 1,
            text_hash=hashlib.sha256("".join(self.everything).encode(errors="replace")).hexdigest()[:12],
        )
        return Parsed(reply, "".join(self.answer), self.finish, self._drafts())

    def _drafts(self) -> Drafts | None:
        if details := self.last["sglext"].get("spec_tokens_details"):
            return Drafts(accepted=details["spec_num_correct_drafts"], steps=details["spec_verify_ct"])
        accepted = self.last["timings"].get("draft_n_accepted")
        return None if accepted is None else Drafts(accepted=accepted)


def _message(body: str) -> str:
    """The sentence inside an error's JSON, or the start of whatever came instead."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        content = body
    for key in ("error", "detail", "message"):
        if isinstance(content, dict) and content.get(key):
            content = content[key]
    text = " ".join(str(content).split())
    # Cut between words: half of a secret could not be scrubbed.
    return (text if len(text) <= _LONGEST_ERROR else f"{text[:_LONGEST_ERROR].rpartition(' ')[0]} …") or "no message"
