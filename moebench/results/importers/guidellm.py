"""guidellm's JSON report, with one benchmark for each load.

Its `time_per_output_token_ms` includes TTFT, and its statistics weigh requests by their tokens. TPOT is its
`inter_token_latency_ms`, taken request by request.
"""

from collections.abc import Iterator

from moebench.results.importers.base import NO_TEXT, Imported, ImpossibleValue, Object, count, first_error, number
from moebench.results.importers.settings import Settings
from moebench.results.serving import Percentiles, Summary

_MEASURED = ("time_to_first_token_ms", "inter_token_latency_ms", "request_latency", "prompt_tokens", "output_tokens")
_NO_SETTING = (
    r"^(output|metrics|profile|rate$|model$|strategy_index|type_)|^backend\.(model|api_routes|openai_paths)"
    r"|^strategy\.(rate|streams|max_concurrency|worker_count)$"
)
_WORKLOAD = r"^data(\.|$)|^strategy\.|^backend\.(request_format|stream|extras|max_tokens)"


def recognises(content: Object) -> bool:
    """Reports have `metadata` since 0.5."""
    metadata, benchmarks = content.get("metadata"), content.get("benchmarks")
    first = benchmarks[0] if isinstance(benchmarks, list) and benchmarks else None
    is_older = isinstance(first, dict) and first.get("type_") == "generative_benchmark"
    return is_older or (isinstance(metadata, dict) and "guidellm_version" in metadata)


def read(objects: list[Object]) -> Iterator[Imported]:
    for report in objects:
        spec = (report.get("config") or {}).get("spec") or report.get("args") or {}
        version = {"guidellm_version": (report.get("metadata") or {}).get("guidellm_version")}
        for index, benchmark in enumerate(report["benchmarks"]):
            if "args" in benchmark:  # before 0.4
                config = benchmark["args"] | (benchmark.get("request_loader") or {})
                own = config | {"backend": {"model": (benchmark.get("worker") or {}).get("backend_model")}}
            else:
                config = benchmark["config"]
                own = {key: config[key] for key in ("strategy", "backend")}
            strategy, profile = own["strategy"], config.get("profile") or {}
            streams = 1 if strategy.get("type_") == "synchronous" else count(strategy, "streams", 0)
            rate, is_sweep = number(strategy, "rate"), "sweep" in (profile.get("kind"), profile.get("type_"))
            yield Imported(
                _summary(benchmark),
                str(own["backend"].get("model") or ""),
                streams or count(strategy, "max_concurrency", 0) or None,
                rate,
                Settings.of(spec | own | version, ignored=_NO_SETTING, workload=_WORKLOAD, setup="version$"),
                sweep_step=f"{index + 1} of {profile.get('sweep_size')}" if is_sweep and rate else None,
            )


def _summary(benchmark: Object) -> Summary:
    listed, errored = benchmark["requests"]["successful"], benchmark["requests"].get("errored") or []
    totals = benchmark.get("request_totals") or benchmark["metrics"].get("request_totals") or {}
    completed, failed = count(totals, "successful", len(listed)), count(totals, "errored", len(errored))
    if completed < len(listed) or failed < len(errored):
        raise ImpossibleValue("request_totals", (completed, failed), "at least the requests that are listed")
    if completed and not listed:
        raise ValueError("it lists no requests. Run guidellm again, and let it keep a sample of them")
    possible = [request for request in listed if not any(_is_negative(request[key]) for key in _MEASURED)]
    good = [request for request in possible if _has_text(request)]

    def spread(key: str, scale: float = 1.0) -> Percentiles:
        return Percentiles.of(scale * value for request in good if (value := number(request, key)))

    notes, warnings = [], []
    if len(listed) < completed:
        notes.append(f"from the {len(listed)} of {completed} requests that the file lists")
    if cut := count(totals, "incomplete", 0):
        notes.append(f"{cut:,} of the requests had not ended when the benchmark did, and are left out")
    if impossible := len(listed) - len(possible):
        warnings.append(f"{impossible:,} of {len(listed):,} requests have a negative time or count, and are left out")
    silent = len(possible) - len(good) if good or impossible else completed
    tokens, seconds = spread("output_tokens").mean, number(benchmark, "duration")
    errors = [request.get("error") or (request.get("info") or {}).get("error") for request in errored]
    return Summary(
        ttft=spread("time_to_first_token_ms"),
        tpot=spread("inter_token_latency_ms"),
        latency=spread("request_latency", 1000),
        requests=completed + failed,
        failed=failed + silent,
        first_error=first_error([*errors, silent and NO_TEXT]),
        input_tokens=spread("prompt_tokens").mean,
        output_tokens=tokens,
        tokens_per_second=tokens * (completed - silent) / seconds if tokens and seconds else None,
        cached_tokens=sum(count(request, "cached_tokens", 0) for request in good) or None,
        notes=notes,
        warnings=warnings,
    )


def _is_negative(value: object) -> bool:
    """The tool subtracts from a timestamp that it never took."""
    return isinstance(value, int | float) and value < 0


def _has_text(request: Object) -> bool:
    """A reply that was not streamed has no TTFT, and the text of one that was not sampled is dropped."""
    if number(request, "time_to_first_token_ms"):
        return bool(request["output_tokens"] != 0)
    return any(request.get(key) for key in ("output", "reasoning_output", "tool_calls"))
