"""Checks and times the Hopper kernels' default plans, then other tiles for fp8-block, until the budget is spent.

    python benchmarks/tile_search.py --out tiles.csv --budget 100
    python benchmarks/tile_search.py --out fit.csv --compile-only             # no GPU needed
    TRITON_INTERPRET=1 python benchmarks/tile_search.py --out try.csv --shapes tiny --tokens 8 80

All spare cores compile while one process measures. That process is replaced when a candidate fails or hangs in it.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import triton
from tile_candidates import FORMATS, SHAPES, TOKENS, alternatives
from tile_timing import measure
from triton.backends.nvidia.driver import CudaLauncher

from moebench.backends.builtin import kernel_weights
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.kernels import FusedMoE, Target, start_triton
from moebench.kernels.hopper.plans import Design
from moebench.kernels.offline import blank_layer, compile_layer

FORK = multiprocessing.get_context("fork")  # safe, since the parent never touches the GPU
SHARED_BYTES = 227 * 1024
HANG_SECONDS = 35
COLUMNS = ("shape", "format", "tokens", "rank", "status", "us", "error", "at_s", "plan")


class Job(NamedTuple):
    rank: int  # 0 is the default plan
    shape: str
    format: str
    tokens: int
    plan: Design


def blank(shape: str, format: str) -> FusedMoE:
    hidden, inner, experts, top_k = SHAPES[shape]
    like = kernel_weights(seeded_experts(format_named(format), 1, 128, 128, 0, "cpu").w2)
    return blank_layer(like, top_k, Target("cuda", 90), experts, hidden, inner)


def list_jobs(arguments: argparse.Namespace) -> list[Job]:
    jobs = []
    for format, shape in itertools.product(arguments.formats, arguments.shapes):
        layer = blank(shape, format)
        for tokens in arguments.tokens:
            default = layer.plan(tokens)
            others = alternatives(default, SHAPES[shape], tokens) if format == "fp8-block" else []
            plans = [default, *others[: arguments.alternatives]]
            jobs += [Job(rank, shape, format, tokens, plan) for rank, plan in enumerate(plans)]
    # Within a round small batches go first: a large one lowers the clock for a while.
    return sorted(jobs, key=lambda job: ((job.rank + 1) // 2, job.tokens))


def precompile(jobs: list[Job]) -> str | None:
    """Fills Triton's disk cache for jobs that share a plan. Returns why it cannot run, if so."""
    if triton.knobs.runtime.interpret:
        return None
    try:
        layer = blank(jobs[0].shape, jobs[0].format)
        kernels = [kernel for job in jobs for kernel in compile_layer(layer, job.tokens, job.plan)]
    except Exception as error:
        return describe(error)
    for kernel in kernels:
        with suppress(Exception):  # Triton 3.6 builds a C launcher per signature; if this fails, the launch does it.
            CudaLauncher(kernel.src, kernel.metadata)
    shared = max(kernel.metadata.shared for kernel in kernels)
    return f"needs {shared} bytes of shared memory" if shared > SHARED_BYTES else None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def serve(pipe: Connection) -> None:
    if torch.cuda.is_available():  # while the first kernels compile
        start_triton()
    while True:
        job = pipe.recv()
        try:
            pipe.send(measure(job.shape, job.format, job.tokens, job.plan))
        except Exception as error:
            pipe.send({"status": describe(error)})
            os._exit(1)  # the GPU context may be spoilt


class Measurer:
    def __init__(self) -> None:
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def run(self, job: Job, timeout: float) -> dict[str, object]:
        try:
            self.pipe.send(job)
            return self.pipe.recv() if self.pipe.poll(timeout) else {"status": "timeout"}
        except (EOFError, OSError):
            return {"status": "crashed"}


def search(jobs: list[Job], deadline: float, compile_only: bool) -> Iterator[tuple[Job, dict[str, object]]]:
    by_plan = defaultdict(list)
    for job in jobs:
        by_plan[job.shape, job.format, job.plan].append(job)
    measurer = Measurer()
    with FORK.Pool(max(1, min(16, len(os.sched_getaffinity(0))) - 1), os.nice, (5,)) as pool:
        tasks = {key: pool.apply_async(precompile, (group,)) for key, group in by_plan.items()}
        waiting, last_tokens = {job: tasks[job.shape, job.format, job.plan] for job in jobs}, 0
        while waiting and time.monotonic() < deadline:
            job = next((job for job, task in waiting.items() if task.ready()), None)
            if job is None:
                time.sleep(0.02)
                continue
            problem = waiting.pop(job).get()
            if problem or compile_only:
                yield job, {"status": problem or "compiled"}
                continue
            if job.tokens <= 512 < last_tokens:
                time.sleep(0.1)
            result, last_tokens = measurer.run(job, min(HANG_SECONDS, deadline + 2 - time.monotonic())), job.tokens
            yield job, result
            if "error" not in result:
                measurer.process.kill()
                measurer = Measurer()
    measurer.process.kill()


def summarize(rows: list[dict], planned: int) -> None:
    print("shape format tokens: default us (error), best us (rank)")
    points = defaultdict(dict)
    for row in rows:
        if row["status"] == "ok":
            points[row["format"], row["shape"], row["tokens"]][row["rank"]] = row
    for (format, shape, tokens), ranks in sorted(points.items()):
        default, best = ranks.get(0, {}), min(ranks.values(), key=lambda row: row["us"] or 0)
        print(f"{shape} {format} {tokens}: {default.get('us')} ({default.get('error')}), {best['us']} ({best['rank']})")
    failed = [row for row in rows if row["status"] not in ("ok", "compiled")]
    for row in failed[:12]:
        print("failed:", *(row.get(column) for column in COLUMNS[:-2]))
    print(f"{len(rows)} of {planned} candidates tried; {len(failed)} failed")


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="CSV file, written as results arrive")
    parser.add_argument("--budget", type=float, default=100, help="seconds, counted once torch is imported")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[name for name in SHAPES if name != "tiny"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--alternatives", type=int, help="at most this many per point; 0 times the defaults alone")
    parser.add_argument("--compile-only", action="store_true", help="only check that each plan compiles and fits")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    jobs, rows = list_jobs(arguments), []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for job, result in search(jobs, start + arguments.budget, arguments.compile_only):
            rows.append({**job._asdict(), **result, "at_s": round(time.monotonic() - start, 1)})
            writer.writerow(rows[-1])
    summarize(rows, len(jobs))


if __name__ == "__main__":
    main()
