"""What a serving case stores, and the summary of one launch that stored runs and peers' files both become."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from moebench.results import Stored

BUILTIN_KEYS = ("backend", "routing", "timing")  # of a serving case, that no other server reads
# How a launch had the GPU: beside others, by turns with others that slept, alone, or as a server that was running.
Sharing = Literal["together", "sleeping", "alone", "running"]
Milliseconds = Annotated[float, Field(ge=0)]


class Reply(Stored):
    """One request. Times count from its sending. Its text is not kept: prompts may be private."""

    error: str | None = None
    ttft_ms: Milliseconds | None = None
    latency_ms: Milliseconds | None = None  # to the event that gives the finish reason
    gaps_ms: list[Milliseconds] = Field(default_factory=list)  # between events with text
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    truncated: bool = False  # shorter than asked for, though the model did not choose to stop
    held_back: bool = False  # the first token had no text, so the first text came late
    overlong: bool = False  # longer than asked for
    buffered: bool = False  # much of its text came at once, so it has no TPOT
    hidden_tokens: int = 0  # that the server counted and did not stream, such as reasoning
    text_hash: str | None = None
    correct: bool | None = None


class Drafts(Stored):
    """The server's own counts of speculation, over the timed requests only."""

    accepted: int = 0
    steps: int = 0  # that the server counted; some count only those with a draft, and some none


class MoeLayers(Stored):
    """Those of a served model, by which a kernel case of the same shape is recognised."""

    count: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    format: str


class Profile(Stored):
    """One profiled request. Where kernels overlap, the time counts for the one that started first."""

    prompt_us: Annotated[float, Field(ge=0)] = 0.0
    kernels_us: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)  # in one decoding step
    error: str | None = None


class Served(Stored):
    """One case on one launch of a server."""

    replies: list[Reply] = Field(default_factory=list)
    seconds: float = 0.0  # from the first sending to the last reply, less the turns of other servers
    drafts: Drafts | None = None
    client_busy: float = 0.0  # the share of that time in which the client computed
    client_lag_ms: float = 0.0  # how late its timers fired: the 90th percentile
    command: list[str] = Field(default_factory=list)
    program: str | None = None  # "origin:path" of the server's package or executable
    program_id: str | None = None  # equal for sides that use the same installation
    ready_seconds: float | None = None
    moe: MoeLayers | None = None
    first_token_ms: list[Milliseconds] = Field(default_factory=list)  # of further requests, for one token each
    cache_was_full: bool = False  # the server put requests back for lack of KV cache
    first_difference: tuple[int, int] | None = None  # from the other side's text: the request and the character
    sharing: Sharing | None = None
    alive: int | None = None  # launches at once, this one included
    host: str | None = None
    gpu_bytes: int | None = None


@dataclass(frozen=True)
class Percentiles:
    median: float | None = None
    mean: float | None = None
    p90: float | None = None
    p99: float | None = None

    @classmethod
    def of(cls, samples: Iterable[float | None]) -> "Percentiles":
        values = [sample for sample in samples if sample is not None]
        if len(values) < 2:
            return cls(*values * 4)
        cuts = statistics.quantiles(values, n=100, method="inclusive")
        return cls(statistics.median(values), statistics.fmean(values), cuts[89], cuts[98])


@dataclass(frozen=True)
class Summary:
    """Times are in milliseconds, over the successful requests. What is unknown is None."""

    ttft: Percentiles = Percentiles()
    tpot: Percentiles = Percentiles()
    itl: Percentiles = Percentiles()
    latency: Percentiles = Percentiles()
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
    overlong: int = 0
    buffered: int = 0
    hiding: int = 0  # replies with hidden tokens
    uncounted: int = 0  # replies without a count of their tokens
    first_token_ms: float | None = None  # the trimmed mean over one-token requests
    accuracy: float | None = None
    client_bound: bool = False
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # what a reader must know before believing the numbers


def time_per_token(ttft_ms: float | None, latency_ms: float | None, tokens: float | None) -> float | None:
    """TPOT. There is none for one token, nor for a reply that came in one piece."""
    if ttft_ms is None or latency_ms is None or tokens is None or tokens <= 1 or latency_ms <= ttft_ms:
        return None
    return (latency_ms - ttft_ms) / (tokens - 1)
