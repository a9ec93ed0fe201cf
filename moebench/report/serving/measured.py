"""One serving case on one side, from a stored run or from another tool's file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from moebench.compare.interval import geometric_mean
from moebench.compare.replicates import deciding, outcomes
from moebench.compare.serving import mean_of, summarize
from moebench.privacy import scrub, scrub_paths
from moebench.report.text import counted
from moebench.results.importers.base import Imported
from moebench.results.records import Outcome, Record
from moebench.results.serving import BUILTIN_KEYS, Served, Spread, Summary

METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
RUNNING_SERVERS = (
    "A running server (URL) is one launch, however often it is asked, so these intervals cannot show launch noise: "
    "two launches of one build can differ by more than they say. Let moebench start the servers to cover that."
)
_OWN_FLAGS = ("builtin", "vllm", "sglang", "llama.cpp")


@dataclass
class Measured:
    settings: dict[str, Any] | None = None  # None if the side lacks the case
    outcomes: list[Outcome] = field(default_factory=list)
    launches: list[Summary] = field(default_factory=list)
    shared_gpu: bool = False

    @classmethod
    def stored(cls, settings: dict[str, Any] | None, records: Sequence[Record], side: str) -> "Measured":
        own = outcomes(records, side)
        launches = [summarize(outcome.serving, outcome.notes) for outcome in own if outcome.serving]
        return cls(settings, own, launches, any(r.telemetry and r.telemetry.other_processes for r in records))

    @classmethod
    def imported(cls, result: Imported) -> "Measured":
        summary = result.summary
        settings: dict[str, Any] = {"model": scrub_paths(result.model or "") or None}
        settings |= {"concurrency": result.concurrency, "request_rate": result.request_rate}
        if summary.requests is not None and summary.requests == (summary.failed or 0):
            reason = scrub(f"no request succeeded: {summary.first_error or 'the file gives no cause'}")
            return cls(settings, [Outcome(status="crashed", reason=reason)])
        return cls(settings, [Outcome(status="ok")], [summary])

    def extend(self, other: "Measured") -> None:
        self.settings = self.settings or other.settings
        self.outcomes += other.outcomes
        self.launches += other.launches
        self.shared_gpu |= other.shared_gpu

    @property
    def outcome(self) -> Outcome | None:
        return deciding(self.outcomes)

    @property
    def status(self) -> str | None:
        return self.outcome.status if self.outcome else None

    @property
    def sound(self) -> list[Summary]:
        """A side that failed once gives no numbers."""
        return self.launches if self.status == "ok" else []

    @property
    def served(self) -> list[Served]:
        return [outcome.serving for outcome in self.outcomes if outcome.serving] if self.status == "ok" else []

    @property
    def is_url(self) -> bool:
        return str(self.key("server")).startswith(("http://", "https://"))

    @property
    def failed(self) -> int | None:
        known = [launch.failed for launch in self.launches if launch.failed is not None]
        return sum(known) if known else None

    @property
    def acceptances(self) -> list[float]:
        return [launch.acceptance_length for launch in self.sound if launch.acceptance_length]

    def key(self, name: str) -> Any:
        return (self.settings or {}).get(name)

    def spreads(self, metric: str) -> list[Spread]:
        return [getattr(launch, metric.removesuffix("_ms")) for launch in self.sound]

    def medians(self, metric: str) -> list[float | None]:
        """One number a launch: the median over its requests."""
        return [spread.median for spread in self.spreads(metric)]

    def typical(self, metric: str, statistic: str = "median") -> float | None:
        values = [value for spread in self.spreads(metric) if (value := getattr(spread, statistic)) is not None]
        return values[0] if len(values) == 1 else geometric_mean(values) if values and all(values) else None

    def mean(self, name: str) -> float | None:
        return mean_of(getattr(launch, name) for launch in self.sound)

    @property
    def step_ms(self) -> float | None:
        """TPOT is step time over acceptance length, so a change in it can be put down to one or the other."""
        steps = [s.tpot.median * s.acceptance_length for s in self.sound if s.tpot.median and s.acceptance_length]
        return geometric_mean(steps) if steps else None

    def labels(self) -> Iterator[str]:
        """What makes the numbers other than a real model's."""
        if self.key("weights") == "dummy":
            yield "dummy weights"
            if self.key("server") == "builtin" and self.key("routing"):
                yield f"{PurePath(self.key('routing')).name.removesuffix('.safetensors')} routing"
        if self.key("layers"):
            yield f"{self.key('layers')} layers"
        if (self.key("speculative") or {}).get("acceptance"):
            yield "synthetic acceptance"

    def notes(self) -> Iterator[str]:
        yield from dict.fromkeys(note for launch in self.sound for note in launch.notes)
        if self.sound and self.key("speculative") and not self.acceptances:
            own_flags = self.key("server") in _OWN_FLAGS
            yield "the server reported no drafts" + ("" if own_flags else ", and moebench cannot turn them on in it")
        if self.key("server") != "builtin" and (unread := [key for key in BUILTIN_KEYS if self.key(key)]):
            yield f"{' and '.join(unread)} had no effect: only the built-in server reads that"
        if self.key("prefix_cache") and (cached := self.mean("cached_tokens")) is not None:
            yield f"prefix cache on: {cached:,.0f} prompt tokens a launch came from it"
        if self.key("ignore_eos") and self.mean("accuracy") is not None:
            yield "replies were made to run on past their end, which can hide answers: grade with ignore_eos: false"
        if held_back := sum(launch.held_back for launch in self.sound):
            yield f"in {counted(held_back, 'request')} the first token came without text: TTFT is late, and TPOT low"

    def doubts(self) -> Iterator[str]:
        """What a reader must know before believing the numbers."""
        launches = self.sound
        if launches and self.failed:
            cause = next((scrub(launch.first_error) for launch in launches if launch.first_error), None)
            sent = sum(launch.requests or 0 for launch in launches)
            yield f"{self.failed:,} of {sent:,} requests failed" + (f" ({cause})" if cause else "")
        if truncated := sum(launch.truncated for launch in launches):
            yield f"{counted(truncated, 'request')} got fewer tokens than asked for (truncated)"
        if not self.key("prefix_cache") and (cached := sum(launch.cached_tokens or 0 for launch in launches)):
            yield f"{counted(cached, 'prompt token')} came from the prefix cache, which lowers TTFT"
        if self.served and self.mean("output_tokens") is None:
            yield "the server gave no token counts (usage), so there is no TPOT"
        if any(launch.client_bound for launch in launches):
            yield "the client was the bottleneck at times, so its delay is in the numbers: give it a free core"
        if self.shared_gpu:
            yield "another process was using the GPU"
