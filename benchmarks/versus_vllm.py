"""Sums up a stored `moebench run versus-vllm`: speed-ups by format, and the harness's own time.

python benchmarks/versus_vllm.py results/h200-versus-vllm
"""

import json
import statistics
import sys
from pathlib import Path

import pandas as pd

import moebench


def main(run: Path) -> None:
    rows = moebench.load(run)
    print(f"{(rows.status == 'ok').sum()} of {len(rows)} cases are correct; largest errors:")
    print(rows.groupby(["format", "backend"]).error.max().unstack().round(4), end="\n\n")
    times = rows.pivot(index=["format", "model", "tokens"], columns="backend", values="time_us")
    speed_up = times["vllm"] / times["triton"]
    summary = speed_up.groupby("format").agg([statistics.geometric_mean, "min", "max"])
    shares = rows.groupby(["format", "backend"]).roofline_share.agg(statistics.geometric_mean).unstack()
    print(summary.join(shares.add_prefix("roofline share, ")).round(3).to_string(), end="\n\n")

    records = pd.DataFrame(map(json.loads, (run / "records.jsonl").read_text().splitlines()))
    records = records.merge(rows, on="case")
    # A worker's first case also starts the profiler and hashes the backend's files.
    later = records[records.duplicated("backend")]
    print("Wall seconds per case after each worker's first, the backend's own loading and calls included:")
    print(later.groupby("backend").seconds.agg(["mean", "median", "max"]).round(3))
    print(f"Both backends: mean {later.seconds.mean():.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
