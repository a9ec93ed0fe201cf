"""`llama-bench -o json` or `jsonl`. It has no server: one row times a prefill, and another times decoding."""

from collections.abc import Iterator
from itertools import zip_longest

from moebench.results.importers.base import Imported, Object, count, number
from moebench.results.serving import Spread, Summary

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
_NO_SERVER = "llama-bench has no server: TTFT is the prefill alone, and TPOT leaves out sampling"
_MIXED = "a test of prefill and decoding together gives neither TTFT nor TPOT"


def recognises(content: Object) -> bool:
    return {"n_prompt", "n_gen", "avg_ns"} <= content.keys()


def read(objects: list[Object]) -> Iterator[Imported]:
    setups: dict[str, list[Object]] = {}
    for row in objects:
        setups.setdefault(repr({key: row[key] for key in sorted(row) if key not in _OF_ONE_TEST}), []).append(row)
    varied = [key for key in objects[0] if key not in _OF_ONE_TEST and len({repr(r.get(key)) for r in objects}) > 1]
    for rows in setups.values():
        model = str(rows[0].get("model_filename") or "").removesuffix(".gguf")
        variant = " ".join(f"{key}={rows[0].get(key)}" for key in varied if not key.startswith("model_"))
        prefills, decodes = ([row for row in rows if not count(row[other])] for other in ("n_gen", "n_prompt"))
        summaries = [_summary(prefill, decode) for prefill, decode in zip_longest(prefills, decodes)]
        summaries += [_mixed(row) for row in rows if count(row["n_prompt"]) and count(row["n_gen"])]
        yield from (Imported(summary, model, variant=variant) for summary in summaries)


def _summary(prefill: Object | None, decode: Object | None) -> Summary:
    return Summary(
        ttft=_times(prefill, 1) if prefill else Spread(),
        tpot=_times(decode, count(decode["n_gen"])) if decode else Spread(),
        failed=0,
        input_tokens=number(prefill["n_prompt"]) if prefill else None,
        output_tokens=number(decode["n_gen"]) if decode else None,
        tokens_per_second=number(decode.get("avg_ts")) if decode else None,
        notes=[_NO_SERVER],
    )


def _mixed(row: Object) -> Summary:
    lengths = number(row["n_prompt"]), number(row["n_gen"])
    return Summary(latency=_times(row, 1), failed=0, input_tokens=lengths[0], output_tokens=lengths[1], notes=[_MIXED])


def _times(row: Object, tokens: int) -> Spread:
    return Spread.of(time / 1e6 / tokens for ns in row.get("samples_ns") or [row["avg_ns"]] if (time := number(ns)))
