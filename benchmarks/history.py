"""What `moebench history` finds in simulated histories, and what it costs: python benchmarks/history.py [PART]...

`steps` and `alarms` judge histories of 200 commits and 100 cases, in memory. `scale` stores 1,000 runs of 100 cases,
damages one, and times the command. The targets: 3% steps are found at their commit, at most one history in 20 has a
false alarm, and `scale` takes under 30 s and 1 GB.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from moebench.history.runs import Reading, Row, RunSummary
from moebench.history.timeline import History, build_history

NOISE = (0.0025, 0.0013, 0.0012, 0.0062)  # between processes on an H200, at 1, 32, 512 and 8,192 tokens
COMMITS, CASES, STEP = 200, 100, 0.03
SOURCE = Path(__file__).parents[1] / "results" / "h200-versus-vllm"
START = datetime(2026, 1, 1, tzinfo=UTC)


def noise(random: np.random.Generator, kind: str, commits: int = COMMITS) -> np.ndarray:
    """[commit, case], in logarithms."""
    scale = np.resize(NOISE, CASES)
    if kind == "heavy tails":
        return random.standard_t(4, (commits, CASES)) / 2**0.5 * scale
    draws = random.standard_normal((commits, CASES))
    if kind == "drifting":  # each night keeps half of the last one's deviation
        for night in range(1, commits):
            draws[night] = 0.5 * draws[night - 1] + 0.75**0.5 * draws[night]
    return draws * scale + (0.14 * (np.arange(commits) % 40 == 20)[:, None] if kind == "five bad nights" else 0)


def judged(logs: np.ndarray) -> History:
    rows, runs = [Row(str(case), "time_us", "H200", "") for case in range(CASES)], []
    for place, times in enumerate(np.exp(logs).tolist()):
        readings = {row: Reading("ok", value, None) for row, value in zip(rows, times, strict=True)}
        date = START + timedelta(days=place)
        runs.append(RunSummary(str(place), f"{place:040x}", False, date, date, [], None, readings, 0, ""))
    return build_history(runs, [], [], 0.01)


def alarms(histories: int) -> None:
    for kind in ("normal", "five bad nights", "heavy tails", "drifting"):
        random = np.random.default_rng(0)
        false = sum(bool(judged(noise(random, kind)).changes) for _ in range(histories))
        print(f"{kind}: {false} of {histories} histories without a step show a change")


def steps(histories: int) -> None:
    """In each history, 20 cases step up or down at a random commit, and 20 others step up at the newest."""
    random, tally, false = np.random.default_rng(1), Counter(), 0
    for _ in range(histories):
        logs, planted = noise(random, "normal"), {}
        for case in range(40):
            planted[case] = int(random.integers(1, COMMITS - 1)) if case < 20 else COMMITS - 1
            logs[planted[case] :, case] += np.log1p(STEP * (random.choice([-1, 1]) if case < 20 else 1))
        found = [(int(each.row.case), each.point.revision.place) for each in judged(logs).changes]
        for case, place in planted.items():
            distance = min((abs(at - place) for own, at in found if own == case), default=None)
            result = "missed" if distance is None else "at its commit" if distance == 0 else f"{distance} away"
            tally["earlier" if case < 20 else "newest", NOISE[case % len(NOISE)], result] += 1
        false += len(found) > len({case for case, _ in found if case in planted})
    for (when, scale, result), count in sorted(tally.items()):
        print(f"{when}, noise {scale:.2%}: {count} {result}")
    print(f"{false} of {histories} histories also show a change that was not planted")


def store_runs(folder: Path, count: int) -> None:
    """Real records, with their launches and loaded files, under new times. Every tenth case steps once."""
    header = json.loads((SOURCE / "run.json").read_text())
    records = [json.loads(line) for line in (SOURCE / "records.jsonl").read_text().splitlines()]
    records = [record for record in records if record["sides"]["run"]["status"] == "ok"][:CASES]
    header["cases"] = [case for case in header["cases"] if case["name"] in {record["case"] for record in records}]
    logs = noise(np.random.default_rng(2), "normal", count)
    for case in range(0, CASES, 10):
        logs[count * (case + 10) // CASES - 1 :, case] += np.log1p(-STEP if case % 30 == 10 else STEP)
    for place, factors in enumerate(np.exp(logs)):
        header["created"] = (START + timedelta(days=place)).isoformat()
        header["sides"][0] |= {"commit": hashlib.sha1(b"%d" % place).hexdigest(), "commit_date": header["created"]}
        (run := folder / f"{place:04}").mkdir(parents=True)
        (run / "run.json").write_text(json.dumps(header, indent=1))
        with (run / "records.jsonl").open("w") as file:
            for record, factor in zip(records, factors, strict=True):
                outcome = record["sides"]["run"]
                own = outcome | {"samples_us": [round(sample * factor, 4) for sample in outcome["samples_us"]]}
                print(json.dumps(record | {"sides": {"run": own}}, separators=(",", ":")), file=file)


def scale(runs: int, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        store_runs(folder := keep or Path(scratch), runs)
        (damaged := folder / "0007" / "records.jsonl").write_text(damaged.read_text().replace('"ok"', '"o', 1))
        for form in ("table", "json", "html"):
            command = [sys.executable, "-m", "moebench", "history", str(folder), "--to", form]
            began = time.monotonic()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
                text, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
            print(
                f"{form}: {time.monotonic() - began:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU,",
                f"{usage.ru_maxrss / 1024:.0f} MB, {len(text) / 1e6:.1f} MB printed,",
                f"the damaged run is {'named' if '0007 is left out' in text else 'NOT named'}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["steps", "alarms", "scale"])
    parser.add_argument("--histories", type=int, default=200)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="store the runs of `scale` in this new folder")
    options = parser.parse_args()
    for part in options.parts:
        {
            "steps": lambda: steps(options.histories),
            "alarms": lambda: alarms(options.histories),
            "scale": lambda: scale(options.runs, options.keep),
        }[part]()
