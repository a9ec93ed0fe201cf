"""Tries the verdict rule on a GPU: identical code, then planted slowdowns. Run it from a clone of the repository.

    python benchmarks/verdicts.py OUT [identical] [two-percent] [half-percent] [table] [hundred] [thousand]

Each experiment is one `moebench ab` of HEAD against HEAD: two copies, each with its own compile caches. The planted
ones take each call's usual time from `identical` in OUT, or else from the committed run, which suits an H200.
`hundred` times 100 identical rows of up to 1,500 tokens, after a run that compiles them. `thousand` adds 800 such rows.
An experiment that was cut short goes on where it stopped.
"""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

SCENARIO = "benchmarks/verdicts.yaml"
HUNDRED = "benchmarks/verdicts_hundred.yaml"
SMALL = 512  # tokens
SPIN_US = 2.0  # about what the spinning launch adds to a call on both sides
Rows = list[dict[str, Any]]


def moebench(*arguments: str) -> Rows:
    done = subprocess.run([sys.executable, "-m", "moebench", *arguments, "--to", "json"], stdout=subprocess.PIPE)
    if not done.stdout:
        sys.exit(done.returncode)
    return json.loads(done.stdout)["rows"]


def experiment(out: Path, *arguments: str) -> None:
    began = time.monotonic()
    rows = moebench("ab", *arguments, "--base", "HEAD", "--pr", "HEAD", "--out", str(out), "--resume")
    print(f"{out.name}: {time.monotonic() - began:.0f} s of wall time")
    for label, part in (("all rows", rows), (f"up to {SMALL} tokens", [row for row in rows if row["tokens"] <= SMALL])):
        deltas = sorted(100 * row["delta"] for row in part if row["delta"] is not None) or [float("nan")]
        print(
            f"  {label}: {dict(Counter(row['verdict'] for row in part))}, "
            f"{statistics.mean(row['pairs'] for row in part):.1f} pairs on average, "
            f"change {statistics.median(deltas):+.2f}% ({deltas[0]:+.2f} to {deltas[-1]:+.2f})"
        )


def planted(out: Path, percent: float, margin: float) -> None:
    identical = out.with_name("identical") if out.with_name("identical").exists() else Path("results/h200-identical")
    rows = [row for row in moebench("report", str(identical)) if row["tokens"] <= SMALL]
    records = map(json.loads, (identical / "records.jsonl").read_text().splitlines())
    mhz = statistics.median(record["telemetry"]["sm_mhz"][1] for record in records)
    cycles: dict[str, dict[str, float]] = {}
    for row in rows:
        layer = cycles.setdefault(f"{row['format']} {row['hidden']}", {"top_k": row["top_k"]})
        layer[str(row["tokens"])] = (row["base"] + SPIN_US) * mhz
    file = out.with_name("cycles.json").resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(cycles))
    experiment(
        out,
        *(SCENARIO, "--set", "backend=planted.py:Planted", "--set", f"tokens={sorted({r['tokens'] for r in rows})}"),
        *("--base-env", f"PLANTED_CYCLES={file}", "--pr-env", f"PLANTED_CYCLES={file}"),
        *("--pr-env", f"PLANTED_PERCENT={percent}", "--margin", str(margin)),
    )


def hundreds(out: Path, *runs: range) -> None:
    """Each run has a hundred rows for each of its seeds."""
    for seeds in runs:
        experiment(out / f"seed-{seeds[0]}", HUNDRED, "--set", f"seed={list(seeds)}")


EXPERIMENTS = {
    "identical": lambda out: experiment(out, SCENARIO),
    "two-percent": lambda out: planted(out, 2, margin=1),
    "half-percent": lambda out: planted(out, 0.5, margin=0.25),
    "table": lambda out: experiment(out, "batch-size"),  # after those, when its kernels are compiled
    "hundred": lambda out: hundreds(out, range(1), range(1, 2)),
    "thousand": lambda out: hundreds(out, range(2, 6), range(6, 10)),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= EXPERIMENTS.keys():
        sys.exit(__doc__)
    for name in sys.argv[2:] or EXPERIMENTS:
        EXPERIMENTS[name](Path(sys.argv[1], name))
