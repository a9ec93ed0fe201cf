"""guidellm's JSON report, with one benchmark for each load.

Its `time_per_output_token_ms` includes TTFT, and its statistics weigh requests by their tokens. TPOT is its
`inter_token_latency_ms`, taken request by request.
"""

from collections.abc import Iterator

from moebench.results.importers.base import Imported, Object, count, first_error, number
from moebench.results.serving import Spread, Summary


def recognises(content: Object) -> bool:
    return isinstance(content.get("metadata"), dict) and "guidellm_version" in content["metadata"]


def read(objects: list[Object]) -> Iterator[Imported]:
    for benchmark in (benchmark for report in objects for benchmark in report["benchmarks"]):
        config = benchmark["config"]
        load = number(config["strategy"].get("max_concurrency")), number(config["strategy"].get("rate"))
        yield Imported(_summary(benchmark), str(config["backend"].get("model") or ""), *load)


def _summary(benchmark: Object) -> Summary:
    good, errored = benchmark["requests"]["successful"], benchmark["requests"].get("errored") or []
    totals = benchmark["metrics"].get("request_totals") or {}
    completed, failed = count(totals.get("successful", len(good))), count(totals.get("errored", len(errored)))
    if completed and not good:
        raise ValueError("it lists no requests, as when they are not sampled")

    def spread(key: str, scale: float = 1.0) -> Spread:
        return Spread.of(scale * value for request in good if (value := number(request[key])))

    tokens, seconds = spread("output_tokens").mean, number(benchmark.get("duration"))
    return Summary(
        ttft=spread("time_to_first_token_ms"),
        tpot=spread("inter_token_latency_ms"),
        latency=spread("request_latency", 1000),
        requests=completed + failed,
        failed=failed,
        first_error=first_error([(request.get("info") or {}).get("error") for request in errored]),
        input_tokens=spread("prompt_tokens").mean,
        output_tokens=tokens,
        tokens_per_second=tokens * completed / seconds if tokens and seconds else None,
        cached_tokens=sum(count(request.get("cached_tokens")) for request in good) or None,
        notes=[f"from the {len(good)} of {completed} requests that the file lists"] if len(good) < completed else [],
    )
