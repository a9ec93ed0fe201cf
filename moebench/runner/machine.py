"""Asks each side's interpreter what it runs on."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from moebench.errors import InputError, JobError
from moebench.results.records import ONLY, Environment, Roofline
from moebench.runner.process import Failed, WorkerProcess
from moebench.runner.side import Side

START_SECONDS = 300.0
_GPU_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Machine:
    environments: dict[str, Environment]
    free_bytes: int  # of the host, until `with_free_memory` has asked a GPU
    host_bytes: int
    cores: int
    uuid: str | None = None
    bus_id: str | None = None

    @property
    def first(self) -> Environment:
        return next(iter(self.environments.values()))


def may_have_gpu() -> bool:
    """A quick no, for commands that would rather not start torch to find out."""
    return any(Path(node).exists() for node in _GPU_NODES)


def start_workers(sides: Sequence[Side], held: ExitStack) -> dict[str, WorkerProcess]:
    workers = {}
    for side in sides:
        workers[side.name] = WorkerProcess(side)
        held.callback(workers[side.name].stop)
    return workers


def probe(workers: dict[str, WorkerProcess]) -> Machine:
    pool = ThreadPoolExecutor(len(workers))
    try:
        replies = dict(zip(workers, pool.map(_describe, workers, workers.values()), strict=True))
    finally:
        pool.shutdown(wait=False)
    if len({reply["gpu"] for reply in replies.values()}) > 1:
        devices = ", ".join(f"{name}: {reply['device']}" for name, reply in replies.items())
        raise InputError(f"only some sides see a GPU ({devices}). Install a GPU build of torch for each interpreter.")
    if len({reply.get("uuid") for reply in replies.values()}) > 1:
        raise InputError("the sides see different GPUs, and a pair must share one. Choose the card with --gpus.")
    first, host_bytes = next(iter(replies.values())), psutil.virtual_memory().available
    return Machine(
        {name: Environment.model_validate(reply) for name, reply in replies.items()},
        host_bytes,
        host_bytes,
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        first.get("uuid"),
        first.get("bus_id"),
    )


def with_free_memory(machine: Machine, worker: WorkerProcess) -> Machine:
    """Asking makes the worker a user of the GPU, so it is a step of its own."""
    try:
        return replace(machine, free_bytes=worker.ask({"do": "free_memory"}, START_SECONDS, "no answer")["bytes"])
    except Failed as failure:
        raise JobError(
            f"cannot use {machine.first.device}: {failure}. See what else holds it, or choose with --gpus."
        ) from None


def measure_roofline(worker: WorkerProcess) -> Roofline | None:
    """None if the device has no room for it: the cases may still fit."""
    try:
        return Roofline.model_validate(worker.ask({"do": "roofline"}, START_SECONDS, "no roofline in time"))
    except Failed:
        return None


def _describe(side: str, worker: WorkerProcess) -> dict[str, Any]:
    try:
        return worker.ask({"do": "describe"}, START_SECONDS, f"no answer within {START_SECONDS:g} s")
    except Failed as failure:
        whose, log = "" if side == ONLY else f" of the {side} side", failure.facts.get("log", "")
        needs = "It needs Python 3.10 and torch 2.11, or later."
        if "No module named 'torch'" in log:
            problem = f"has no torch. {needs}"
        else:
            problem = f"cannot run a worker: {failure}. {needs} Its output ended with:\n{log}"
        kind = JobError if worker.python == sys.executable else InputError
        raise kind(f"the interpreter{whose}, {worker.python}, {problem}") from None
