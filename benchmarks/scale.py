"""Time and memory of reporting on large runs: python benchmarks/scale.py [CASES]... [--to FORM] [--keep DIR]

The runs are synthetic: the committed H200 runs, repeated under other seeds with their times jittered. The target is
10 s and 500 MB at 10,000 cases, and at most twelve times as long at 100,000.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RESULTS = Path(__file__).parents[1] / "results"
FORMS = ("table", "markdown", "html", "json", "csv")
REPLICATES = 8
RUNS = {"run": "h200-versus-vllm", "rerun": "h200-versus-vllm", "ab": "h200-identical"}
COMMANDS = {"report run": ("report", "run"), "report ab": ("report", "ab"), "compare": ("compare", "run", "rerun")}


def synthesize(source: Path, folder: Path, count: int) -> None:
    header = json.loads((source / "run.json").read_text())
    records: dict[tuple[str, int], dict] = {}
    for record in map(json.loads, (source / "records.jsonl").read_text().splitlines()):
        records[record["case"], record["replicate"]] = record
    copies = [divmod(number, len(header["cases"])) for number in range(count)]
    copies = [(seed, header["cases"][index]) for seed, index in copies]
    cases = [
        case
        | {"name": f"{case['name']} seed={seed}", "sides": {n: k | {"seed": seed} for n, k in case["sides"].items()}}
        for seed, case in copies
    ]
    rule = header["rule"] and header["rule"] | {"rows": count}
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(header | {"cases": cases, "rule": rule}, indent=1))
    noise = random.Random(folder.name)
    with (folder / "records.jsonl").open("w") as file:
        for replicate in range(REPLICATES if rule else 1):
            for number, ((seed, original), case) in enumerate(zip(copies, cases, strict=True)):
                record = records[original["name"], replicate]
                sides = {}
                for name, outcome in record["sides"].items():
                    factor = noise.gauss(1.05 if name == "pr" and number % 10 == 0 else 1, 0.001)  # a tenth is slower
                    sides[name] = outcome | {"samples_us": [round(factor * us, 3) for us in outcome["samples_us"]]}
                    if seed and "loaded" in outcome:  # a process reports each file once
                        sides[name]["loaded"] = {}
                print(json.dumps(record | {"case": case["name"], "sides": sides}, separators=(",", ":")), file=file)


def measure(folder: Path, arguments: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB of one command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "moebench", *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"moebench {' '.join(arguments)} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--to", choices=FORMS, action="append")
    parser.add_argument("--keep", type=Path, help="a folder in which the synthetic runs are kept for the next time")
    options = parser.parse_args()
    print("| Cases | Command | Form | Wall s | CPU s | Peak MB |\n|--:|:--|:--|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for count in options.cases:
            folder = (options.keep or Path(scratch)) / str(count)
            for name, source in RUNS.items():
                if not (folder / name).exists():
                    # In a process of its own: a child's peak memory starts at its parent's.
                    with ProcessPoolExecutor(1) as pool:
                        pool.submit(synthesize, RESULTS / source, folder / name, count).result()
            for title, command in COMMANDS.items():
                for form in options.to or FORMS:
                    wall, cpu, peak = measure(folder, [*command, "--to", form])
                    print(f"| {count:,} | {title} | {form} | {wall:.1f} | {cpu:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
