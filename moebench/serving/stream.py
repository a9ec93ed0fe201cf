"""Reads a reply of the OpenAI streaming API from the bytes that arrived, after all timing is over."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from moebench.results.serving import Drafts, Reply

Chunk = tuple[float, bytes]  # milliseconds after sending, and what arrived then
_THOUGHTS = ("reasoning", "reasoning_content", "tool_calls")
_LONGEST_ERROR = 400
_PING = re.compile(r"[: ]*(ping|pong|keep[- _]?alive|heart[- _]?beat)\b.*", re.IGNORECASE)
_HELD_BACK = 1.1  # the server's own decoding time over ours, beyond which the first text was not the first token
_SEVERAL_TOKENS = 3  # words or events, which no single token makes
NO_TOKEN = "the reply holds no streamed token"


@dataclass
class RawReply:
    status: int | None = None
    chunks: list[Chunk] = field(default_factory=list)
    broken: str | None = None  # why the connection failed
    sent_ms: float = 0.0  # after its batch began


@dataclass(frozen=True)
class Parsed:
    reply: Reply
    text: str = ""  # without thoughts
    finish: str | None = None
    drafts: Drafts | None = None
    whole_text: str = ""
    events: int = 0  # that stand for tokens


def parse(capture: RawReply) -> Parsed:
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
    unread, data, arrived, is_ping = b"", [], 0.0, False
    for arrival, chunk in [*chunks, (chunks[-1][0], b"\n\n")] if chunks else []:
        *lines, unread = (unread + chunk).split(b"\n")
        for line in lines:
            name, _, value = line.rstrip(b"\r").decode("utf-8-sig", errors="replace").partition(":")
            if name == "data":
                data.append(value.strip())
                arrived = arrival
            elif name == "error":
                raise _Refused(f"error in the stream: {_message(value)}")
            elif name == "event":
                is_ping = bool(_PING.fullmatch(value))
            elif not line.strip():
                if data and not is_ping and not _PING.fullmatch(data[0]):
                    yield arrived, "\n".join(data)
                data, is_ping = [], False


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
    has_thought: bool = False
    has_begun: bool = False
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
                self.has_thought |= bool(thought) or "think>" in text
                self.answer.append(text)
                self.everything.append(thought + text)
            elif (self.has_begun or not delta.get("role")) and not choice.get("finish_reason"):
                self.silent_times.append(arrival)
            self.has_begun = True
            if choice.get("finish_reason") and self.finish is None:
                self.finish, self.finish_time = str(choice["finish_reason"]), arrival

    def result(self, broken: str | None) -> Parsed:
        if self.finish in ("error", "abort"):
            raise _Refused(f"the server ended the reply with '{self.finish}'")
        usage, timings = self.last["usage"], self.last["timings"]
        inputs, outputs = usage.get("prompt_tokens"), usage.get("completion_tokens", timings.get("predicted_n"))
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", timings.get("cache_n"))
        if inputs and outputs and usage.get("total_tokens") == inputs + outputs + self._thoughts:
            outputs += self._thoughts  # some servers count them apart
        silent = self._silent_tokens(outputs)
        times = self.text_times or silent or ([self.finish_time] if self.finish else [])
        if not times or not (self.finish or self.done):
            what = "the stream ended before its reply did" if times else NO_TOKEN
            raise _Refused(broken or what)
        first, end, whole = times[0], max(times[-1], self.finish_time), "".join(self.everything)
        reply = Reply(
            ttft_ms=round(first, 4),
            latency_ms=round(end, 4),
            gaps_ms=[round(later - earlier, 3) for earlier, later in pairwise(times)],
            input_tokens=inputs,
            output_tokens=outputs,
            cached_tokens=cached,
            held_back=min(silent, default=first) < first
            or timings.get("predicted_ms", 0) > _HELD_BACK * (end - first) + 1,
            text_hash=hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:12],
        )
        self._check_counts(reply, silent)
        events = len(self.text_times) + len(silent)
        return Parsed(reply, "".join(self.answer), self.finish, self._drafts(), whole, events)

    @property
    def _thoughts(self) -> int:
        """The server's count of reasoning tokens. SGLang gives it beside the other counts."""
        usage = self.last["usage"]
        details = usage.get("completion_tokens_details") or {}
        return details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0

    def _silent_tokens(self, tokens: object) -> list[float]:
        """Some servers greet with an empty chunk. It is no token if there are more events than tokens."""
        events = len(self.silent_times) + (len(self.text_times) or bool(self.finish))
        return self.silent_times[max(0, events - tokens) :] if isinstance(tokens, int) else self.silent_times

    def _check_counts(self, reply: Reply, silent: list[float]) -> None:
        """Holds the server's counts against what it streamed."""
        counts = (reply.input_tokens, reply.output_tokens, reply.cached_tokens)
        tokens, events = reply.output_tokens, len(self.text_times)
        if min(count or 0 for count in counts) < 0 or (tokens is not None and 2 * tokens < events):
            raise _Refused(f"its usage is impossible: {counts[0]} tokens in and {tokens} out, in {events} events")
        if not (tokens and events):
            return
        thoughts, first = self._thoughts, self.text_times[0]
        before_text = sum(time < first for time in silent)
        sizes = [len(text.encode(errors="replace")) for text in self.everything]
        shown = sum(sizes) + len(self.silent_times)  # a token is at least a byte, or an event without text
        if thoughts > 0 and not self.has_thought and events <= tokens - thoughts:
            reply.hidden_tokens = thoughts
        elif 2 * shown < tokens and not self.silent_times:
            reply.hidden_tokens, reply.buffered = tokens - shown, True  # how many, and when, is not known
        elif before_text > 1 and events + len(silent) + 1 >= tokens:  # each token had an event, but for a closing one
            reply.hidden_tokens = before_text
        reply.held_back &= not reply.hidden_tokens
        # No speculation makes the first step long: it gives one token.
        soon = first + min(1.0, 0.02 * first)
        at_once = sum(size for size, time in zip(sizes, self.text_times, strict=True) if time <= soon)
        reply.buffered |= not reply.held_back and at_once > (0.1 + 2 / (tokens - reply.hidden_tokens)) * sum(sizes)
        pieces = sum(len(text.split()) or 1 for text in self.everything[: self.text_times.count(first)])
        in_bundles = 2 * len(set(self.text_times)) <= tokens - reply.hidden_tokens
        reply.buffered |= in_bundles and pieces >= _SEVERAL_TOKENS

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
