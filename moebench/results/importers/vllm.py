"""`vllm bench serve --save-result`: one object, or one a line. Its definitions are moebench's."""

import re
from collections.abc import Iterator
from itertools import dropwhile

from moebench.results.importers.base import (
    Imported,
    Object,
    count,
    first_error,
    flat_spread,
    number,
    per_request,
    sent_all_at_once,
    streams,
    without_text,
)
from moebench.results.importers.settings import Settings
from moebench.results.serving import Percentiles, Summary

# Any other key is a setting: --metadata and `vllm bench sweep` add their own.
_NO_SETTING = (
    r"_ms$|put:?$|^(total|spec_decode)_|^(date|run_number|duration|completed|failed|rtfx|max_output_tokens_per_s"
    r"|max_concurrent_requests|model_id|max_concurrency|request_rate)$"
)
_WORKLOAD = r"^-*(burstiness|ramp.up.|dataset|ignore.eos|temperature)|(input|output|prefix).len$|range.ratio$"


def recognises(content: Object) -> bool:
    return {"completed", "total_output_tokens"} <= content.keys() and "total_output_tokens_retokenized" not in content


def read(objects: list[Object]) -> Iterator[Imported]:
    for result in objects:
        concurrency, rate = count(result, "max_concurrency", 0) or None, number(result, "request_rate")
        all_at_once = sent_all_at_once(result, concurrency, rate)
        swept = dropwhile(lambda key: key != "run_number", result)  # a sweep appends the flags that it set
        settings = Settings.of(
            {key: value for key, value in result.items() if not isinstance(value, list)},
            ignored=_NO_SETTING,
            workload=f"{_WORKLOAD}|^num_prompts$" if all_at_once else _WORKLOAD,
            setup=rf"^({'|'.join(['backend', 'endpoint_type', 'tokenizer_id', *map(re.escape, swept)])})(\.|$)",
        )
        yield Imported(_summary(result), str(result.get("model_id") or ""), concurrency, rate, settings)


def _summary(result: Object) -> Summary:
    completed, errors = count(result, "completed"), result.get("errors") or []
    asked = 0 if result.get("num_prompts") == -1 else count(result, "num_prompts", 0)  # -1 is a whole data set
    failed = count(result, "failed", max(0, asked - completed))
    if completed and not count(result, "total_output_tokens"):
        return without_text(completed + failed)
    warnings: list[str] = []
    latency, replies = flat_spread(result, "e2el"), [stream for stream in streams(result, warnings) if stream.ttft_ms]
    if asked and asked != completed + failed:
        warnings.append(f"{asked:,} requests were asked for, but the file counts {completed + failed:,}")
    if (listed := sum(map(bool, errors))) > failed:
        warnings.append(f"the file counts {failed:,} failed requests, but lists errors for {listed:,}")
    if empty := sum(stream.text == "" for stream in replies):
        warnings.append(f"{empty:,} of {completed:,} replies held no text, so their times are those of empty chunks")
    return Summary(
        ttft=flat_spread(result, "ttft"),
        tpot=flat_spread(result, "tpot"),
        itl=flat_spread(result, "itl"),
        latency=latency if latency.median else Percentiles.of(s.latency_ms for s in replies if result.get("itls")),
        requests=completed + failed,
        failed=failed,
        first_error=first_error(errors),
        input_tokens=per_request(result, "total_input_tokens", completed),
        output_tokens=per_request(result, "total_output_tokens", completed),
        tokens_per_second=number(result, "output_throughput"),
        acceptance_length=number(result, "spec_decode_acceptance_length"),
        warnings=warnings,
    )
