"""`vllm bench serve --save-result`: one object, or one a line. Its definitions are moebench's."""

from collections.abc import Iterator

from moebench.results.importers.base import Imported, Object, count, first_error, flat_spread, number, per_request
from moebench.results.serving import Spread, Summary


def recognises(content: Object) -> bool:
    return {"completed", "total_output_tokens"} <= content.keys() and "total_output_tokens_retokenized" not in content


def read(objects: list[Object]) -> Iterator[Imported]:
    for result in objects:
        completed = count(result["completed"])
        failed = count(result.get("failed", max(0, count(result.get("num_prompts")) - completed)))
        latency = flat_spread(result, "e2el")
        summary = Summary(
            ttft=flat_spread(result, "ttft"),
            tpot=flat_spread(result, "tpot"),
            itl=flat_spread(result, "itl"),
            latency=latency if latency.median else Spread.of(_latencies(result)),
            requests=completed + failed,
            failed=failed,
            first_error=first_error(result.get("errors") or []),
            input_tokens=per_request(result.get("total_input_tokens"), completed),
            output_tokens=per_request(result["total_output_tokens"], completed),
            tokens_per_second=number(result.get("output_throughput")),
            acceptance_length=number(result.get("spec_decode_acceptance_length")),
        )
        load = number(result.get("max_concurrency")), number(result.get("request_rate"))
        yield Imported(summary, str(result.get("model_id") or ""), *load)


def _latencies(result: Object) -> list[float]:
    """From the lists of --save-detailed, which are in seconds and hold failed requests too."""
    requests = zip(*(result.get(key) or [] for key in ("ttfts", "itls", "errors")), strict=False)
    return [1000 * (ttft + sum(gaps)) for ttft, gaps, error in requests if not error]
