"""Asks each side's interpreter what it runs on."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from moebench.errors import InputError, JobError
from moebench.host.machine import Machine, usable_cores
from moebench.results.records import ONLY, Environment, Roofline
from moebench.runner.kernel.process import Message, RequestFailed, WorkerProcess

START_SECONDS = 300.0
HOST_SHARE = 1 / 8  # of unified memory: the workers' own, which their tensors cannot have too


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
        raise InputError("the sides see different GPUs, and a pair must share one. Choose the GPU with --gpus.")
    first, host_bytes = next(iter(replies.values())), psutil.virtual_memory().available
    environments = {name: Environment.model_validate(reply) for name, reply in replies.items()}
    return Machine(environments, host_bytes, host_bytes, usable_cores(), first.get("uuid"), first.get("bus_id"))


def with_free_memory(machine: Machine, worker: WorkerProcess) -> Machine:
    """Asking makes the worker a user of the GPU, so it is a step of its own."""
    try:
        free = worker.ask({"do": "free_memory"}, START_SECONDS, "no answer")
    except RequestFailed as failure:
        raise JobError(
            f"cannot use {machine.first.device}: {failure}. See what else holds it, or choose with --gpus."
        ) from None
    if not free.get("unified"):
        return replace(machine, free_bytes=free["bytes"])
    for_host = min(machine.host_bytes, int(HOST_SHARE * free["bytes"]))
    return replace(machine, free_bytes=free["bytes"] - for_host, host_bytes=for_host)


def measure_roofline(worker: WorkerProcess) -> Roofline | None:
    """None if the device has no room for it: the cases may still fit."""
    try:
        return Roofline.model_validate(worker.ask({"do": "roofline"}, START_SECONDS, "no roofline in time"))
    except RequestFailed:
        return None


def _describe(side: str, worker: WorkerProcess) -> Message:
    try:
        return worker.ask({"do": "describe"}, START_SECONDS, f"no answer within {START_SECONDS:g} s")
    except RequestFailed as failure:
        whose, log = "" if side == ONLY else f" of the {side} side", failure.facts.get("log", "")
        needs = "It needs Python 3.10 and torch 2.11, or later."
        if "No module named 'torch'" in log:
            problem = f"has no torch. {needs}"
        else:
            problem = f"cannot run a worker: {failure}. {needs} Its output ended with:\n{log}"
        kind = JobError if worker.python == sys.executable else InputError
        raise kind(f"the interpreter{whose}, {worker.python}, {problem}") from None
