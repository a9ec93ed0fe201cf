"""From `--gpus` and `--ray` to an executor whose GPUs are all alike."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from moebench.cluster.agent import AgentClient, GpuAgent
from moebench.cluster.executor import MultiGpuExecutor
from moebench.cluster.file_sync import FileSync, SharedDisk
from moebench.cluster.local_gpus import LocalAgentClient, selecting, variables_set
from moebench.cluster.pool import AgentPool
from moebench.common import changes
from moebench.errors import InputError
from moebench.host.cache import cache_folder, reserved_folder
from moebench.privacy import hide_values
from moebench.results.records import Environment
from moebench.runner.executor import Executor, Placement
from moebench.runner.local import LocalExecutor
from moebench.scenario.case import Case
from moebench.sides.side import Side

Setup = dict[str, Environment]  # a GPU with its software, by side


def open_executor(
    placement: Placement, sides: list[Side], cases: list[Case], exit_stack: ExitStack, say: Callable[[str], None]
) -> Executor:
    if placement.ray:
        return _on_cluster(placement, sides, cases, exit_stack, say)
    if len(placement.gpus) > 1:
        return _on_local_gpus(placement.gpus, sides, cases, exit_stack, say)
    if placement.gpus:  # only until it closes: a later executor of this command must count the GPUs as this did
        exit_stack.enter_context(variables_set(selecting(placement.gpus)))
    executor = LocalExecutor(sides, exit_stack)
    executor.survey(cases)
    for number in placement.gpus:
        _require_gpu(number, executor.environments)
    return executor


def _on_local_gpus(
    gpus: tuple[int, ...], sides: list[Side], cases: list[Case], exit_stack: ExitStack, say: Callable[[str], None]
) -> MultiGpuExecutor:
    numbers: dict[AgentClient, int] = {}
    for number in gpus:
        gpu = LocalAgentClient(selecting((number,)))
        exit_stack.callback(gpu.close)
        numbers[gpu] = number
    pool, disk = AgentPool(list(numbers), say), SharedDisk(sides)
    kinds = _survey(pool, disk, cases, drop_failing=False)
    if duplicates := _duplicates(pool):
        raise InputError(
            f"--gpus: {numbers[duplicates[0]]} is the same GPU as another. Take CUDA_VISIBLE_DEVICES and "
            "HIP_VISIBLE_DEVICES out of the sides' variables, and name each GPU once."
        )
    for each, kind in kinds.items():
        _require_gpu(numbers[each], kind)
        if differences := _differences(kinds[pool.gpus[0]], kind):
            raise InputError(
                f"--gpus: GPUs {numbers[pool.gpus[0]]} and {numbers[each]} differ ({differences}), and unlike "
                "GPUs are never pooled. Make a run for each kind."
            )
    return MultiGpuExecutor(sides, pool, disk, kinds[pool.gpus[0]], exit_stack, selecting(gpus))


def _on_cluster(
    placement: Placement, sides: list[Side], cases: list[Case], exit_stack: ExitStack, say: Callable[[str], None]
) -> MultiGpuExecutor:
    if not find_spec("ray"):
        raise InputError("--ray needs Ray. Install it beside moebench: pip install '/path/to/moebench[ray]'")
    from moebench.cluster.ray_gpus import connect

    pool = AgentPool(list(connect(placement.ray or "", sides[0].harness, exit_stack, say)), say)
    files = FileSync(sides, cases, pool, say)
    kinds = _survey(pool, files, cases, drop_failing=True)
    for gpu in _duplicates(pool):
        pool.leave_out(gpu, "Ray gave out the same GPU twice")
        del kinds[gpu]
    chosen = choose_setup(list(kinds.values()), placement)
    for gpu, kind in kinds.items():
        if kind != chosen:
            pool.leave_out(gpu, f"it is unlike the others ({_differences(chosen, kind)})")
    return MultiGpuExecutor(sides, pool, files, chosen, exit_stack, None)


def choose_setup(kinds: list[Setup], placement: Placement) -> Setup:
    """That of the resumed run, or else the commonest, with GPUs ahead of CPUs."""
    name = (placement.ray_gpu or "").lower()
    named = [kind for kind in kinds if all(name in own.device.lower() for own in kind.values())]
    if not named:
        devices = ", ".join(sorted({own.device for kind in kinds for own in kind.values()}))
        raise InputError(f"--ray-gpu {placement.ray_gpu}: no free GPU has that in its name. There are: {devices}.")
    counts = Counter(map(repr, named))
    return max(named, key=lambda kind: (kind == placement.like, _is_gpu(kind), counts[repr(kind)]))


def _survey(pool: AgentPool, disk: SharedDisk, cases: list[Case], drop_failing: bool) -> dict[AgentClient, Setup]:
    hosts, here = Counter(gpu.host for gpu in pool.gpus), Path.cwd().resolve()
    calls = {g: partial(_open_executor, disk.sides(g), disk.path(g, here), cases, hosts[g.host]) for g in pool.gpus}
    found = pool.each(calls, drop_failing)
    pool.names |= {gpu: name for gpu, (name, _) in found.items()}
    return {gpu: found[gpu][1] for gpu in pool.gpus}


def _duplicates(pool: AgentPool) -> list[AgentClient]:
    """Cards whose GPU an earlier GPU has: they would wait for ever for their turn on it."""
    names = [pool.names[gpu] for gpu in pool.gpus]
    return [pool.gpus[place] for place, name in enumerate(names) if name.startswith("gpu-") and name in names[:place]]


def _open_executor(
    sides: list[Side], folder: Path, cases: list[Case], neighbours: int, agent: GpuAgent
) -> tuple[str, Setup]:
    os.chdir(folder)
    for side in sides:
        hide_values(side.variables)
        # So that a node prunes its own copies in time, and no sooner. A folder that the user named is not ours.
        for cache in (side.caches, Path(side.variables.get("TRITON_CACHE_DIR", ""))) if side.mirror else ():
            if cache and cache.parent in (cache_folder("compiled"), cache_folder("triton")):
                reserved_folder(cache.parent.name, cache.name, agent.exit_stack)
    executor = agent.executor = LocalExecutor(sides, agent.exit_stack)
    executor.survey(cases)
    if machine := executor.machine:  # the GPUs of one host share its cores and memory
        share = machine.host_bytes // neighbours
        executor.machine = replace(
            machine, cores=max(1, machine.cores // neighbours), host_bytes=share, free_bytes=share
        )
    return executor.gpu_id, executor.environments


def _require_gpu(number: int, kind: Setup) -> None:
    if kind and not _is_gpu(kind):
        raise InputError(
            f"--gpus {number}: torch sees no such GPU. `nvidia-smi -L` numbers them; on AMD, use the HIP_ID of "
            "`amd-smi list -e`."
        )


def _is_gpu(kind: Setup) -> bool:
    return any(own.gpu for own in kind.values())


def _differences(one: Setup, other: Setup) -> str:
    found = (
        f"{k} {old} against {new}" for s in one if s in other for k, old, new in changes(vars(one[s]), vars(other[s]))
    )
    return ", ".join(dict.fromkeys(found))
