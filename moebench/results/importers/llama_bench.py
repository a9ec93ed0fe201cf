"""`llama-bench -o json` or `jsonl`. It has no server: one row times a prefill, and another times decoding."""

from collections.abc import Iterator
from itertools import zip_longest

from moebench.results.importers.base import Imported, ImpossibleValue, Object, count, number, positive
from moebench.results.importers.settings import Settings
from moebench.results.serving import Percentiles, Summary

_OF_ONE_TEST = (
    "n_prompt",
    "n_gen",
    "test_time",
    "avg_ns",
    "stddev_ns",
    "avg_ts",
    "stddev_ts",
    "samples_ns",
    "samples_ts",
)
_WORKLOAD = r"^(n_prompt|n_gen|n_depth|pg|embeddings)$"
_NO_SERVER = "llama-bench has no server: TTFT is the prefill alone, and TPOT leaves out sampling"
_MIXED = "a test of prefill and decoding together gives neither TTFT nor TPOT"


def recognises(content: Object) -> bool:
    return {"n_prompt", "n_gen", "avg_ns"} <= content.keys()


def read(objects: list[Object]) -> Iterator[Imported]:
    setups: dict[str, list[Object]] = {}
    for row in objects:
        if not count(row, "n_prompt") + count(row, "n_gen"):
            raise ImpossibleValue("n_prompt and n_gen", 0, "a length")
        setups.setdefault(repr({key: row[key] for key in sorted(row) if key not in _OF_ONE_TEST}), []).append(row)
    varied = [key for key in objects[0] if key not in _OF_ONE_TEST and len({repr(r.get(key)) for r in objects}) > 1]
    for rows in setups.values():
        model = str(rows[0].get("model_filename") or "").removesuffix(".gguf")
        variant = " ".join(f"{key}={rows[0].get(key)}" for key in varied if not key.startswith("model_"))
        prefills, decodes = ([row for row in rows if not count(row, other)] for other in ("n_gen", "n_prompt"))
        summaries = [_summary(prefill, decode) for prefill, decode in zip_longest(prefills, decodes)]
        summaries += [_mixed(row) for row in rows if row["n_prompt"] and row["n_gen"]]
        setup = {key: value for key, value in rows[0].items() if key not in _OF_ONE_TEST}
        device = str(setup.get("gpu_info") or setup.get("cpu_info"))
        for summary in summaries:
            test = {"n_prompt": summary.input_tokens, "n_gen": summary.output_tokens, "pg": _MIXED in summary.notes}
            settings = Settings.of(setup | test, ignored="^model_filename", workload=_WORKLOAD, setup="")
            yield Imported(summary, model, settings=settings, variant=variant, device=device)


def _summary(prefill: Object | None, decode: Object | None) -> Summary:
    return Summary(
        ttft=_times(prefill, 1) if prefill else Percentiles(),
        tpot=_times(decode, count(decode, "n_gen")) if decode else Percentiles(),
        failed=0,
        input_tokens=number(prefill, "n_prompt") if prefill else None,
        output_tokens=number(decode, "n_gen") if decode else None,
        tokens_per_second=number(decode, "avg_ts") if decode else None,
        notes=[_NO_SERVER],
    )


def _mixed(row: Object) -> Summary:
    lengths = number(row, "n_prompt"), number(row, "n_gen")
    return Summary(latency=_times(row, 1), failed=0, input_tokens=lengths[0], output_tokens=lengths[1], notes=[_MIXED])


def _times(row: Object, tokens: int) -> Percentiles:
    key, samples = ("samples_ns", row["samples_ns"]) if row.get("samples_ns") else ("avg_ns", [row["avg_ns"]])
    if impossible := [sample for sample in samples if not positive(sample, key)]:
        raise ImpossibleValue(key, impossible[0], "a time")
    return Percentiles.of(sample / 1e6 / tokens for sample in samples)
