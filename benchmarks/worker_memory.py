"""Follows a worker's resident memory through a sweep of 2,000 cases.

Usage: python benchmarks/worker_memory.py [options of `moebench run`...]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SCENARIO = f"""\
model: tiny
format: [bf16, int4-g128]
seed: {list(range(100))}
tokens: {list(range(1, 11))}
"""
STRETCH = 250  # cases


def follow(command: psutil.Popen, records: Path) -> tuple[dict[int, int], set[int]]:
    """The most that a worker held in each stretch, and the workers' ids."""
    most: dict[int, int] = {}
    workers = set()
    while command.poll() is None:
        time.sleep(0.5)
        stretch = records.read_bytes().count(b"\n") // STRETCH if records.exists() else 0
        for child in command.children() if command.poll() is None else ():
            with suppress(psutil.Error):
                if any(word.endswith("boot.py") for word in child.cmdline()):
                    workers.add(child.pid)
                    most[stretch] = max(most.get(stretch, 0), child.memory_info().rss)
    return most, workers


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.yaml").write_text(SCENARIO)
        arguments = [sys.executable, "-m", "moebench", "run", "sweep.yaml", "--out", "run", *sys.argv[1:]]
        command = psutil.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
        most, workers = follow(command, Path(folder, "run/records.jsonl"))
    for stretch, size in sorted(most.items()):
        print(f"from case {stretch * STRETCH:>5,}: {size / 1e6:.0f} MB")
    print(f"worker processes: {len(workers)}")
    sys.exit(command.returncode or (None if workers else "no worker was seen"))
