"""SGLang's serving benchmark: one object a line."""

from collections.abc import Iterator
from dataclasses import replace

from moebench.results.importers.base import (
    NO_TEXT,
    Imported,
    ImpossibleValue,
    Object,
    Stream,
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
from moebench.results.serving import Percentiles, Summary, time_per_token

_FEWER_TOKENS, _SAME_GAP = 0.9, 0.15
_TEXT_TOKENS = "total_output_tokens_retokenized"
_SETTINGS = ("tag", "backend", "dataset_name", "random_", "sharegpt_", "server_info")
_OF_ONE_LAUNCH = r"internal_states|random_seed|startup_time|served_model_name|max_total_num_tokens|max_req_input_len"
_SETUP = r"(backend|_size|dtype|quantization|version|model_path)$|\.(speculative|enable|disable)_"


def recognises(content: Object) -> bool:
    return _TEXT_TOKENS in content


def read(objects: list[Object]) -> Iterator[Imported]:
    for result in objects:
        server, is_trace = result.get("server_info") or {}, result.get("request_rate") == "trace"
        concurrency = count(result, "max_concurrency", 0) or None
        rate = None if is_trace else number(result, "request_rate")
        config = {key: value for key, value in result.items() if key.startswith(_SETTINGS)}
        config |= {
            "request_rate": "trace" if is_trace else None,
            "num_prompts": len(result.get("errors") or []) or None,
        }
        all_at_once = sent_all_at_once(result, concurrency, rate)
        workload = r"^(dataset_name|random_|sharegpt_|request_rate)" + "|^num_prompts" * all_at_once
        tokens = min(count(result, "total_output_tokens"), count(result, _TEXT_TOKENS))
        yield Imported(
            _summary(result),
            str(server.get("served_model_name") or server.get("model_path") or ""),
            concurrency,
            rate,
            Settings.of(config, ignored=_OF_ONE_LAUNCH, workload=workload, setup=_SETUP),
            variant="rate=trace" if is_trace else "",
            text_tokens=tokens / (count(result, "completed") or 1) or None,
        )


def _summary(result: Object) -> Summary:
    """The tool gives a reply without text a TTFT of 0, and spreads its whole time over tokens that never came."""
    completed, errors = count(result, "completed"), result.get("errors") or []
    if errors and completed > errors.count("") + errors.count(None):
        raise ImpossibleValue("completed", completed, "no more than the requests without an error")
    summary = Summary(
        ttft=flat_spread(result, "ttft"),
        tpot=flat_spread(result, "tpot"),
        itl=flat_spread(result, "itl"),
        latency=flat_spread(result, "e2e_latency"),
        requests=len(errors) or completed,
        failed=len(errors) - completed if errors else None,
        first_error=first_error(errors),
        input_tokens=per_request(result, "total_input_tokens", completed),
        output_tokens=per_request(result, "total_output_tokens", completed),
        tokens_per_second=number(result, "output_throughput"),
        acceptance_length=number(result, "accept_length"),
    )
    if completed and not (count(result, _TEXT_TOKENS) and summary.output_tokens):
        return without_text(len(errors) or completed)
    if summary.acceptance_length:
        summary.notes.append("SGLang's acceptance length covers the server's whole life, not this run alone")
    asked = count(result, "random_output_len", 0) if str(result.get("dataset_name")).startswith("random") else 0
    if 0 < asked < (summary.output_tokens or 0):
        summary.warnings.append(f"the file counts more tokens a reply than the {asked:,} that were asked for")
    listed = streams(result, summary.warnings)
    spoken = [stream for stream in listed if stream.ttft_ms]
    if listed and len(spoken) < completed:
        summary = _of_replies(summary, spoken, len(errors) or completed)
    elif completed and result.get("median_ttft_ms") == 0:
        warning = "most replies held no text, so the file's times mean nothing: --output-details tells them apart"
        return replace(summary, ttft=Percentiles(), tpot=Percentiles(), tokens_per_second=None, warnings=[warning])
    return _with_real_lengths(summary, count(result, _TEXT_TOKENS), spoken, len(spoken) if listed else completed)


def _of_replies(summary: Summary, spoken: list[Stream], requests: int) -> Summary:
    return replace(
        summary,
        ttft=Percentiles.of(stream.ttft_ms for stream in spoken),
        tpot=Percentiles.of(time_per_token(stream.ttft_ms, stream.latency_ms, stream.tokens) for stream in spoken),
        latency=Percentiles.of(stream.latency_ms for stream in spoken),
        requests=requests,
        failed=requests - len(spoken),
        first_error=summary.first_error or NO_TEXT,
        tokens_per_second=None,
    )


def _with_real_lengths(summary: Summary, text_tokens: int, spoken: list[Stream], replies: int) -> Summary:
    """The tool assumes that replies were as long as it asked for. Its count of their text may say otherwise.

    That count can be wrong too, so it is believed only where the gaps between chunks bear it out.
    """
    found, assumed = replies and text_tokens / replies, summary.output_tokens
    if not (found and assumed) or found > _FEWER_TOKENS * assumed:
        return summary
    doubt = f"the file assumes {assumed:.0f} tokens a reply, but their text holds {found:.0f}"
    mean = time_per_token(summary.ttft.mean, summary.latency.mean, found)
    if not (mean and summary.itl.mean) or abs(summary.itl.mean / mean - 1) > _SAME_GAP:
        warning = f"{doubt}: if some ended early or held no text, the times are too low"
        return replace(summary, warnings=[*summary.warnings, warning])
    chunked = [stream.gaps_ms for stream in spoken if stream.gaps_ms]
    tokens_per_chunk = text_tokens / (sum(len(gaps) + 1 for gaps in chunked) or 1)
    each = [time_per_token(0, sum(gaps), tokens_per_chunk * (len(gaps) + 1)) for gaps in chunked]
    unseen = [] if spoken else [f"{doubt}: if some held no text, TTFT is too low, which --output-details would show"]
    return replace(
        summary,
        tpot=Percentiles.of(each) if each else Percentiles(mean, mean),
        output_tokens=found,
        tokens_per_second=summary.tokens_per_second and summary.tokens_per_second * found / assumed,
        notes=[*summary.notes, f"{doubt}: TPOT and throughput are estimated from the text"],
        warnings=[*summary.warnings, *unseen],
    )
