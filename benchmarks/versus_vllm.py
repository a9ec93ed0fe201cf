"""Sums up a stored run of the built-in kernels beside vLLM's: speed-ups against their aims, and the harness's own time.

    python benchmarks/versus_vllm.py results/h200-versus-vllm
    moebench run benchmarks/kernel_targets.yaml --out OUT && python benchmarks/versus_vllm.py OUT

Each point is held against the fastest of vLLM's correct kernels there. It fails if an aim is missed or not measured.
The aims are judged without any idle time that vLLM's worker had between launches.
"""

import json
import statistics
import sys
from pathlib import Path

import pandas as pd

import moebench

AIMS = {"bf16": 1.25, "fp8-block": 1.4, "fp8-channel": 1.4, "int4-g128": 1.9, "mxfp4-a16": 1.9, "nvfp4-a16": 1.9}
TUNED = ("qwen3-30b-a3b", "mixtral-8x7b", "deepseek-v3")
UNTUNED = ("olmoe-1b-7b", "qwen3.5-35b-a3b")
TOKENS = (1, 8, 32, 128, 512, 2048, 8192)


def idle_per_launch(rows: pd.DataFrame) -> pd.Series:
    """By backend, in microseconds. A call of one token usually takes as long as its launches do in the profile."""
    one = rows[(rows.status == "ok") & (rows.tokens == 1)]
    return ((one.time_us - _summed(one, "time_us")) / _summed(one, "count")).groupby(one.backend).median()


def without_idling(rows: pd.DataFrame) -> pd.DataFrame:
    """Only vLLM's times are lowered."""
    idle = rows.backend.map(idle_per_launch(rows)).clip(lower=0).where(rows.backend != "triton").fillna(0)
    time_us = rows.time_us - idle * _summed(rows, "count")
    return rows.assign(time_us=time_us, roofline_share=rows.floor_us / time_us)


def _summed(rows: pd.DataFrame, key: str) -> pd.Series:
    return rows.launches.map(lambda launches: sum(launch[key] for launch in launches), na_action="ignore")


def comparison(rows: pd.DataFrame, format: str, models: tuple[str, ...], variant: str = "swiglu") -> dict[str, float]:
    """Empty unless both sides have a time at every point. `variant` is that of vLLM's layer."""
    timed = rows[(rows.status == "ok") & (rows.format == format) & rows.model.isin(models) & rows.tokens.isin(TOKENS)]
    ours, theirs = (
        part.sort_values("time_us").groupby(["model", "tokens"]).first()
        for part in (
            timed[(timed.backend == "triton") & (timed.variant == "swiglu")],
            timed[timed.backend.str.startswith("vllm") & (timed.variant == variant)],
        )
    )
    if min(len(ours), len(theirs)) < len(models) * len(TOKENS):
        return {}
    speed_up = theirs.time_us / ours.time_us
    return {
        "speed-up": statistics.geometric_mean(speed_up),
        "least": speed_up.min(),
        "most": speed_up.max(),
        "roofline share": statistics.geometric_mean(ours.roofline_share),
        "vLLM's": statistics.geometric_mean(theirs.roofline_share),
    }


def against_aims(rows: pd.DataFrame) -> pd.DataFrame:
    lines = {
        **{name: comparison(rows, name, TUNED) | {"aim": aim, "aim for least": 1} for name, aim in AIMS.items()},
        "mxfp4-a16, gpt-oss's kernel": comparison(rows, "mxfp4-a16", TUNED, "gpt-oss") | {"aim": 1},
        **{f"{name}, untuned shapes": comparison(rows, name, UNTUNED) | {"aim": 1} for name in AIMS},
    }
    columns = ["speed-up", "aim", "least", "aim for least", "most", "roofline share", "vLLM's"]
    table = pd.DataFrame(lines.values(), index=list(lines), columns=columns, dtype=float)
    return table.assign(met=(table["speed-up"] >= table["aim"]) & ~(table["least"] < table["aim for least"]))


def main(run: Path) -> None:
    rows = moebench.load(run)
    print(f"{(rows.status == 'ok').sum()} of {len(rows)} cases are correct")
    kernels = rows.groupby(["format", "variant", "backend", "kernel"]).error.agg(cases="size", largest_error="max")
    print(kernels.round(4).to_string(), end="\n\n")
    print("Idle microseconds per launch:", idle_per_launch(rows).round(2).to_dict(), end="\n\n")
    table = against_aims(without_idling(rows))
    table.insert(0, "as timed", against_aims(rows)["speed-up"])
    print(table.round(3).to_string(na_rep="-"), end="\n\n")

    records = pd.DataFrame(map(json.loads, (run / "records.jsonl").read_text().splitlines()))
    records = records.merge(rows, on="case")
    # A worker's first case also starts the profiler and hashes the backend's files.
    later = records[records.duplicated("backend")]
    print("Wall seconds per case after each worker's first, the backend's own loading and calls included:")
    print(later.groupby("backend").seconds.agg(["mean", "median", "max"]).round(3))
    print(f"All backends: mean {later.seconds.mean():.3f}")
    sys.exit(0 if table.met.all() and (rows.status == "ok").all() else "An aim is missed or not measured.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
