"""What a serving case stores, and the summary of one launch that stored runs and peers' files both become."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

BUILTIN_KEYS = ("backend", "routing", "timing")  # of a serving case, that no other server reads
Milliseconds = Annotated[float, Field(ge=0)]
_STORED = ConfigDict(extra="ignore", allow_inf_nan=False, defer_build=True)


class Reply(BaseModel):
    """One request. Times count from its sending. Its text is not kept: prompts may be private."""

    model_config = _STORED

    error: str | None = None
    ttft_ms: Milliseconds | None = None
    latency_ms: Milliseconds | None = None  # to the event that gives the finish reason
    gaps_ms: list[Milliseconds] = []  # between events with text
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    truncated: bool = False  # shorter than asked for, though the model did not choose to stop
    held_back: bool = False  # the first token had no text, so the first text came late
    text_hash: str | None = None
    correct: bool | None = None


class Drafts(BaseModel):
    """The server's own counts of speculation, over the timed requests only."""

    model_config = _STORED

    accepted: int = 0
    steps: int = 0  # that the server counted; some count only those with a draft, and some none


class MoeLayers(BaseModel):
    """Those of a served model, by which a kernel case of the same shape is recognised."""

    model_config = _STORED

    count: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    format: str


class Served(BaseModel):
    """One case on one launch of a server."""

    model_config = _STORED

    replies: list[Reply] = []
    seconds: float = 0.0  # from the first sending to the last reply
    drafts: Drafts | None = None
    client_busy: float = 0.0  # the share of that time in which the client computed
    client_lag_ms: float = 0.0  # how late its timers fired: the 90th percentile
    command: list[str] = []
    program: str | None = None  # "origin:path" of the server's package or executable
    program_id: str | None = None  # equal for sides that use the same installation
    ready_seconds: float | None = None
    moe: MoeLayers | None = None


@dataclass(frozen=True)
class Spread:
    median: float | None = None
    mean: float | None = None
    p90: float | None = None
    p99: float | None = None

    @classmethod
    def of(cls, samples: Iterable[float | None]) -> "Spread":
        values = [sample for sample in samples if sample is not None]
        if len(values) < 2:
            return cls(*values * 4)
        cuts = statistics.quantiles(values, n=100, method="inclusive")
        return cls(statistics.median(values), statistics.fmean(values), cuts[89], cuts[98])


@dataclass(frozen=True)
class Summary:
    """Times are in milliseconds, over the successful requests. What is unknown is None."""

    ttft: Spread = Spread()
    tpot: Spread = Spread()
    itl: Spread = Spread()
    latency: Spread = Spread()
    requests: int | None = None
    failed: int | None = None
    first_error: str | None = None
    input_tokens: float | None = None  # mean per request
    output_tokens: float | None = None
    tokens_per_second: float | None = None
    acceptance_length: float | None = None
    cached_tokens: int | None = None  # in all
    truncated: int = 0
    held_back: int = 0
    accuracy: float | None = None
    client_bound: bool = False
    notes: list[str] = field(default_factory=list)


def time_per_token(ttft_ms: float | None, latency_ms: float | None, tokens: float | None) -> float | None:
    """TPOT. There is none for one token, nor for a reply that came in one piece."""
    if ttft_ms is None or latency_ms is None or tokens is None or tokens <= 1 or latency_ms <= ttft_ms:
        return None
    return (latency_ms - ttft_ms) / (tokens - 1)
