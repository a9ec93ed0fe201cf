"""What `moebench tune` achieves for vLLM on this GPU. It needs vLLM, and the targets are meant for 16 cores.

    python benchmarks/tuner.py OUT [--python PATH]

shipped   18 sizes from scratch within 5 minutes, ending within 2% of the file that vLLM ships
no-file   the gain over vLLM's default on a shape that has no file

The times cover the whole command, and each figure is from its closing comparison, on draws that the search never saw.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from moebench.results import store
from moebench.results.records import BASE

MOST_SECONDS, MOST_BEHIND = 300, 0.02
# The keys and options of each step, and whether vLLM 0.24.0 has a file for that shape on an H200.
STEPS = {
    "shipped": (["model=qwen3-30b-a3b"], ["--from-scratch"], True),
    "no-file": (["model=deepseek-v3", "tp=8"], [], False),
}


def moebench(*words: object) -> list[dict]:
    command = [sys.executable, "-m", "moebench", *map(str, words), "--to", "json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, 3):  # 3 only says that some row is slower
        sys.exit(done.returncode)
    return json.loads(done.stdout)["rows"]


def step(name: str, arguments: argparse.Namespace) -> bool:
    keys, options, has_file = STEPS[name]
    last = {text.partition("=")[0]: text for text in ("backend=vllm-triton", *keys, *arguments.set)}
    settings = [word for text in last.values() for word in ("--set", text)]
    settings += ["--python", arguments.python] if arguments.python else []
    began = time.monotonic()
    rows = moebench("tune", *settings, *options, "--budget", arguments.budget, "--out", arguments.out / name)
    seconds = time.monotonic() - began
    firsts = [records[0].sides[BASE] for records in store.read_run(arguments.out / name).records.values()]
    if any(bool(first.tuned_file) != has_file for first in firsts) or any(row["delta"] is None for row in rows):
        print(f"{name}: void. It needs every case timed, on a shape that has {'a' if has_file else 'no'} file here.")
        return False
    change = statistics.geometric_mean(1 + row["delta"] for row in rows) - 1
    worst = max(rows, key=lambda row: row["delta"])
    print(
        f"{name}: {len(rows)} sizes in {seconds:.0f} s; time {change:+.1%} against vLLM's "
        f"{'file' if has_file else 'default'} (geometric mean), "
        f"at worst {worst['delta']:+.1%} at {worst['tokens']} tokens"
    )
    return not has_file or (seconds <= MOST_SECONDS and change <= MOST_BEHIND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--python", help="vLLM's interpreter, if not this one")
    parser.add_argument("--budget", type=float, default=270, help="seconds; the last checks may overrun it")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as another model")
    arguments = parser.parse_args()
    met = [step(name, arguments) for name in arguments.steps]
    sys.exit(0 if all(met) else "A target was missed.")


if __name__ == "__main__":
    main()
