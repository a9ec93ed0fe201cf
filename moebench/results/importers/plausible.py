"""Warnings about numbers that are each well formed, but cannot be what they claim. They hold for every tool."""

from collections.abc import Iterator
from dataclasses import replace

from moebench.results.serving import Percentiles, Summary

_SHORTEST_STEP_MS = 0.02  # no model decodes this fast: it is the time to parse a chunk that was already there
_ROUNDING = 1.01


def checked(summary: Summary) -> Summary:
    ttft, latency, tokens = summary.ttft.mean, summary.latency.mean, summary.output_tokens or 0
    step = summary.tpot.median or (abs(latency - ttft) / (tokens - 1) if ttft and latency and tokens > 1 else None)
    warnings = [*summary.warnings, *_contradictions(summary)]
    if step is not None and step < _SHORTEST_STEP_MS:
        warnings.append("replies came in one piece, so there is neither TTFT nor TPOT: turn streaming on")
        summary = replace(summary, ttft=Percentiles(), tpot=Percentiles())
    elif summary.requests and summary.ttft == Percentiles() and not warnings:
        warnings.append("the file holds no TTFT: check that replies were streamed, and that they held text")
    return replace(summary, warnings=warnings)


def _contradictions(summary: Summary) -> Iterator[str]:
    def exceeds(part: float | None, total: float | None) -> bool:
        return bool(part and total and part > _ROUNDING * total)

    if exceeds(summary.ttft.mean, summary.latency.mean):
        yield "the file's TTFT is longer than its whole replies, which is impossible"
    for name, time in (("TTFT", summary.ttft), ("TPOT", summary.tpot)):
        if exceeds(time.median, time.p99):
            yield f"the file's median {name} is above its 99th percentile, which is impossible"
    if exceeds(summary.cached_tokens, (summary.input_tokens or 0) * (summary.requests or 0)):
        yield "the file counts more cached tokens than prompt tokens, which is impossible"
    if exceeds(1, summary.acceptance_length):
        yield "the file's acceptance length is below 1, which is impossible"
    if exceeds(1, summary.output_tokens):
        yield "the file counts fewer tokens than replies, so some held no text"
