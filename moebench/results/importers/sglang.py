"""SGLang's serving benchmark: one object a line."""

from collections.abc import Iterator
from dataclasses import replace

from moebench.results.importers.base import Imported, Object, count, first_error, flat_spread, number, per_request
from moebench.results.serving import Spread, Summary, time_per_token

_FEWER_TOKENS, _SAME_GAP = 0.9, 0.15


def recognises(content: Object) -> bool:
    return "total_output_tokens_retokenized" in content


def read(objects: list[Object]) -> Iterator[Imported]:
    for result in objects:
        completed, errors = count(result["completed"]), result.get("errors")
        summary = Summary(
            ttft=flat_spread(result, "ttft"),
            tpot=flat_spread(result, "tpot"),
            itl=flat_spread(result, "itl"),
            latency=flat_spread(result, "e2e_latency"),
            requests=len(errors) if errors else completed,
            failed=sum(map(bool, errors)) if errors else None,
            first_error=first_error(errors or []),
            input_tokens=per_request(result.get("total_input_tokens"), completed),
            output_tokens=per_request(result["total_output_tokens"], completed),
            tokens_per_second=number(result.get("output_throughput")),
            acceptance_length=number(result.get("accept_length")),
        )
        if summary.acceptance_length:
            summary.notes.append("SGLang's acceptance length covers the server's whole life, not this run alone")
        server = result.get("server_info") or {}
        model = str(server.get("served_model_name") or server.get("model_path") or "")
        load = number(result.get("max_concurrency")), number(result.get("request_rate"))
        yield Imported(_with_real_lengths(summary, result, completed), model, *load)


def _with_real_lengths(summary: Summary, result: Object, completed: int) -> Summary:
    """The tool assumes that replies were as long as it asked for. Its count of their text may say otherwise.

    That count can be wrong too, so it is believed only where the gaps between chunks bear it out.
    """
    found, assumed = per_request(result["total_output_tokens_retokenized"], completed), summary.output_tokens
    if not (found and assumed) or found > _FEWER_TOKENS * assumed:
        return summary
    doubt = f"the file assumes {assumed:.0f} tokens a reply, but their text holds {found:.0f}"
    mean = time_per_token(summary.ttft.mean, summary.latency.mean, found)
    if not (mean and summary.itl.mean) or abs(summary.itl.mean / mean - 1) > _SAME_GAP:
        return replace(summary, notes=[*summary.notes, f"{doubt}: if they ended early, TPOT is too low"])
    streams = [gaps for gaps in result.get("itls") or [] if gaps]
    tokens_per_chunk = found * completed / (sum(len(gaps) + 1 for gaps in streams) or 1)
    each = [time_per_token(0, 1000 * sum(gaps), tokens_per_chunk * (len(gaps) + 1)) for gaps in streams]
    return replace(
        summary,
        tpot=Spread.of(each) if each else Spread(mean, mean),
        output_tokens=found,
        tokens_per_second=summary.tokens_per_second and summary.tokens_per_second * found / assumed,
        notes=[*summary.notes, f"{doubt}: TPOT and throughput are estimated from the text"],
    )
