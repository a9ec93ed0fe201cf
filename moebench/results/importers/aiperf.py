"""aiperf's summary, or its file of requests. It calls TPOT `inter_token_latency`.

Its own count of input tokens leaves out the chat template, so the server's count is preferred.
"""

from collections.abc import Iterator

from moebench.results.importers.base import Imported, Object, count, first_error, number
from moebench.results.serving import Spread, Summary

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_TIMES = ("time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency")
_INPUTS, _OUTPUTS = (
    ("usage_prompt_tokens", "input_sequence_length"),
    ("usage_completion_tokens", "output_sequence_length"),
)


def recognises(content: Object) -> bool:
    metadata = content.get("metadata")
    return "aiperf_version" in content or (isinstance(metadata, dict) and "request_start_ns" in metadata)


def read(objects: list[Object]) -> Iterator[Imported]:
    if "aiperf_version" in objects[0]:
        yield from map(_from_summary, objects)
    elif timed := [line for line in objects if str(line["metadata"].get("benchmark_phase")).lower() != "warmup"]:
        yield _from_requests(timed)


def _from_summary(result: Object) -> Imported:
    def average(*names: str) -> float | None:
        return next((number(result[name]["avg"]) for name in names if result.get(name)), None)

    def spread(name: str) -> Spread:
        metric = result.get(name) or {"unit": "ms"}
        values = (number(metric.get(key)) for key in ("p50", "avg", "p90", "p99"))
        return Spread(*(value and value * _MILLISECONDS[metric["unit"]] for value in values))

    failed, config = count(average("error_request_count")), result.get("input_config") or {}
    ttft, tpot, itl, latency = map(spread, _TIMES)
    summary = Summary(
        *(ttft, tpot, itl, latency),
        requests=count(average("request_count")) + failed,
        failed=failed,
        input_tokens=average(*_INPUTS),
        output_tokens=average(*_OUTPUTS),
        tokens_per_second=average("output_token_throughput"),
        cached_tokens=count(average("total_usage_prompt_cache_read_tokens")) or None,
    )
    model = ((config.get("models") or {}).get("items") or [{}])[0].get("name")
    phase: Object = next((phase for phase in config.get("phases") or [] if phase.get("kind") != "warmup"), {})
    return Imported(summary, str(model or ""), number(phase.get("concurrency")), number(phase.get("rate")))


def _from_requests(lines: list[Object]) -> Imported:
    good = [line for line in lines if not line.get("error")]

    def values(*names: str) -> list[float]:
        metrics = (next((line["metrics"][name] for name in names if name in line["metrics"]), None) for line in good)
        return [
            value * _MILLISECONDS.get(metric["unit"], 1.0)
            for metric in filter(None, metrics)
            for written in (metric["value"] if isinstance(metric["value"], list) else [metric["value"]])
            if (value := number(written))
        ]

    starts, ends = ([line["metadata"][key] for line in lines] for key in ("request_start_ns", "request_end_ns"))
    ttft, tpot, itl, latency = (Spread.of(values(name)) for name in _TIMES)
    summary = Summary(
        *(ttft, tpot, itl, latency),
        requests=len(lines),
        failed=len(lines) - len(good),
        first_error=first_error([line["error"].get("message") for line in lines if line.get("error")]),
        input_tokens=Spread.of(values(*_INPUTS)).mean,
        output_tokens=Spread.of(values(*_OUTPUTS)).mean,
        tokens_per_second=1e9 * sum(values(*_OUTPUTS)) / (max(ends) - min(starts)) or None,
        cached_tokens=round(sum(values("usage_prompt_cache_read_tokens"))) or None,
    )
    return Imported(summary)
