"""aiperf's summary, or its file of requests. It calls TPOT `inter_token_latency`.

Its own count of input tokens leaves out the chat template, so the server's count is preferred.
"""

from collections.abc import Iterator
from itertools import accumulate

from moebench.results.importers.base import (
    NO_TEXT,
    Imported,
    ImpossibleValue,
    Object,
    count,
    first_error,
    number,
    positive,
    whole,
    without_text,
)
from moebench.results.importers.settings import Settings
from moebench.results.serving import Percentiles, Summary

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}
_TIMES = ("time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency")
_INPUTS, _OUTPUTS = (
    ("usage_prompt_tokens", "input_sequence_length"),
    ("usage_completion_tokens", "output_sequence_length"),
)
_NO_SETTING = (
    r"^(models|artifacts|output|cli_command|benchmark_id|otel|mlflow|wandb)|model_names"
    r"|^(phases|loadgen)\.(concurrency|rate|request_rate)$|^(phases|warmup|datasets).*\.(name|kind|exclude_from_results)$"
)
_LENGTH_OF_RUN = (
    r"\.(requests|request_count|sessions|duration|benchmark_duration|entries|num_dataset_entries|warmup\w*)$"
)
_WORKLOAD = rf"^(phases|loadgen|datasets|input)(?!.*{_LENGTH_OF_RUN})|^endpoint\.(type|streaming|extra)"
_NO_LOAD = "aiperf's file of requests does not say what load was asked for: its summary does"


def recognises(content: Object) -> bool:
    metadata = content.get("metadata")
    return "aiperf_version" in content or (isinstance(metadata, dict) and "request_start_ns" in metadata)


def read(objects: list[Object]) -> Iterator[Imported]:
    if "aiperf_version" in objects[0]:
        yield from map(_from_summary, objects)
    elif timed := [line for line in objects if not _is_warmup(line["metadata"])]:
        yield _from_requests(timed)


def _is_warmup(phase: Object) -> bool:
    """Of a phase, or of a request's metadata. Versions mark it in different ways."""
    kind = next(filter(None, map(phase.get, ("kind", "phase_kind", "benchmark_phase", "name"))), "")
    return bool(phase.get("exclude_from_results")) or str(kind).lower() == "warmup"


def _scale(name: str, metric: Object) -> float:
    if name in _TIMES and metric["unit"] not in _MILLISECONDS:
        raise ImpossibleValue(name, metric["unit"], "a unit of time")
    return _MILLISECONDS[metric["unit"]] if name in _TIMES else 1.0


def _from_summary(result: Object) -> Imported:
    config = result.get("input_config") or {}
    phases = config.get("phases") or []
    timed = [phase for phase in phases if not _is_warmup(phase)]
    load = timed[0] if len(timed) == 1 else config.get("loadgen") or {}  # older versions have no phases
    names = [model.get("name") for model in (config.get("models") or {}).get("items") or []]
    model = next(iter(names or (config.get("endpoint") or {}).get("model_names") or []), None)
    summary = _totals(result)
    if len(timed) > 1:
        summary.warnings.append(f"the numbers mix {len(timed)} phases, which may have had different loads")
    if result.get("was_cancelled") or result.get("is_complete") is False:
        summary.warnings.append("aiperf was stopped before the end of its run")
    own = {"phases": timed, "warmup": list(filter(_is_warmup, phases)), "aiperf_version": result["aiperf_version"]}
    return Imported(
        summary,
        str(model or ""),
        count(load, "concurrency", 0) or None,
        number(load, "rate") or number(load, "request_rate"),
        Settings.of(config | own, ignored=_NO_SETTING, workload=_WORKLOAD, setup="version$"),
    )


def _totals(result: Object) -> Summary:
    def average(*names: str) -> float | None:
        return next((positive(result[name]["avg"], name) for name in names if result.get(name)), None)

    def total(name: str) -> int:
        return whole(result[name]["avg"], name) if result.get(name) else 0

    def spread(name: str) -> Percentiles:
        metric = result.get(name) or {"unit": "ms"}
        values = (positive(metric.get(key), name) for key in ("p50", "avg", "p90", "p99"))
        return Percentiles(*(value and value * _scale(name, metric) for value in values))

    completed, failed = total("request_count"), total("error_request_count")
    ttft, tpot, itl, latency = map(spread, _TIMES)
    text = result.get("output_sequence_length") or {}
    if completed and (text.get("avg") == 0 or not (ttft.mean or ttft.median or average(*_OUTPUTS))):
        return without_text(completed + failed)
    timed = count(result.get("time_to_first_token") or {}, "count", completed)
    errors = [(entry.get("error_details") or {}).get("message") for entry in result.get("error_summary") or []]
    return Summary(
        *(ttft, tpot, itl, latency),
        requests=completed + failed,
        failed=failed,
        first_error=first_error(errors),
        input_tokens=average(*_INPUTS),
        output_tokens=average(*_OUTPUTS),
        tokens_per_second=average("output_token_throughput"),
        cached_tokens=total("total_usage_prompt_cache_read_tokens") or None,
        warnings=["some replies held no text"] if timed < completed or text.get("min") == 0 else [],
    )


def _from_requests(lines: list[Object]) -> Imported:
    def values(among: list[Object], *names: str) -> list[float]:
        found = (
            (name, line["metrics"][name]) for line in among for name in [n for n in names if n in line["metrics"]][:1]
        )
        return [
            value * _scale(name, metric)
            for name, metric in found
            for written in (metric["value"] if isinstance(metric["value"], list) else [metric["value"]])
            if (value := positive(written, name) if name in _TIMES else whole(written, name))
        ]

    def has_text(line: Object) -> bool:
        counted = "output_sequence_length" in line["metrics"]
        return bool(values([line], "output_sequence_length" if counted else "time_to_first_token"))

    answered = [line for line in lines if not line.get("error")]
    good = list(filter(has_text, answered))
    errors = [line["error"].get("message") for line in lines if line.get("error")]
    starts, ends = ([count(line["metadata"], key) for line in lines] for key in ("request_start_ns", "request_end_ns"))
    seconds = positive((max(ends) - min(starts)) / 1e9, "request_end_ns less request_start_ns")
    ttft, tpot, itl, latency = (Percentiles.of(values(good, name)) for name in _TIMES)
    summary = Summary(
        *(ttft, tpot, itl, latency),
        requests=len(lines),
        failed=len(lines) - len(good),
        first_error=first_error([*errors, len(good) < len(answered) and NO_TEXT]),
        input_tokens=Percentiles.of(values(good, *_INPUTS)).mean,
        output_tokens=Percentiles.of(values(good, *_OUTPUTS)).mean,
        tokens_per_second=seconds and (sum(values(good, *_OUTPUTS)) / seconds or None),
        cached_tokens=round(sum(values(good, "usage_prompt_cache_read_tokens"))) or None,
        notes=[_NO_LOAD],
    )
    # Under a rate this is an outcome, so it can only be named. It is the one trace of the load that the file has.
    events = sorted([*((start, 1) for start in starts), *((end, -1) for end in ends)])
    return Imported(summary, settings=Settings(remarks={"peak concurrency": max(accumulate(n for _, n in events))}))
