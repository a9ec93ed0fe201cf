"""Tries each backend on one small layer, by the same path as a measurement."""

import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from moebench.backends import BACKENDS, locate
from moebench.errors import JobError
from moebench.host.cache import cache_folder
from moebench.host.gpu_lock import gpu_lock
from moebench.host.machine import Machine
from moebench.host.telemetry import open_monitor
from moebench.results.records import Environment, Outcome
from moebench.runner.kernel.client import WeightsRequest, WorkerClient
from moebench.runner.kernel.probe import START_SECONDS, probe
from moebench.runner.kernel.process import RequestFailed, WorkerProcess
from moebench.runner.kernel.sizing import trial_spec
from moebench.runner.local import LocalExecutor
from moebench.runner.session import CaseFailed, ParallelPool
from moebench.scenario.case import SideCase
from moebench.scenario.kernel import KERNEL
from moebench.scenario.reader import Given
from moebench.sides.origins import scrub_log
from moebench.sides.side import Side

SPIN_SECONDS = 0.1  # long enough for an idle GPU to raise its clock


def examine(
    side: Side, own_backends: Sequence[str], say: Callable[[str], None]
) -> tuple[dict[str, str], dict[str, Outcome]]:
    """Facts about the machine, and each backend's outcome."""
    with ExitStack() as exit_stack:
        executor = LocalExecutor([side], exit_stack)
        machine = executor.describe_machine()
        executor.lock_gpus(say)
        executor.stop_idle_workers()
        return _facts(executor.machine or machine), _try_backends(side, own_backends, machine)


def measure_spin_rate(side: Side, say: Callable[[str], None]) -> float | None:
    """Cycles a second, with the GPU to itself. None without one."""
    with ExitStack() as exit_stack:
        worker = WorkerProcess(side)
        exit_stack.callback(worker.stop)
        if (uuid := probe({side.name: worker}).uuid) is None:
            return None
        exit_stack.enter_context(gpu_lock(uuid, lambda: say("Waiting for another moebench on this GPU")))
        try:
            reply = worker.ask({"do": "spin_rate", "seconds": SPIN_SECONDS}, START_SECONDS, "no answer")
        except RequestFailed as failure:
            raise JobError(f"the GPU cannot run a spinning kernel: {scrub_log(side, str(failure))}") from None
        return float(reply["cycles_per_second"])


def _try_backends(side: Side, own_backends: Sequence[str], machine: Machine) -> dict[str, Outcome]:
    cases: dict[WorkerClient, SideCase] = {}
    for backend in dict.fromkeys([*BACKENDS, *own_backends]):
        info, _ = locate(backend)
        keys = {"model": "tiny", "backend": backend, "format": info.format}
        values = {key: Given(text, "doctor", Path.cwd()) for key, text in keys.items() if text}
        case = KERNEL.build(values, machine.first.gpu)
        own = replace(side, variables={**side.variables, **info.library.doctor_variables}) if info.library else side
        cases[WorkerClient(own, side.backend_of(case), machine, describes=True)] = case
    outcomes = dict.fromkeys(cases, Outcome(status="ok"))

    def try_out(worker: WorkerClient) -> None:
        spec = trial_spec(cases[worker], machine)
        try:
            worker.begin(spec.timeout)
            worker.load(WeightsRequest(spec, copies=1, second_layer=True))
            worker.prepare(spec, None, thorough=True)
            worker.check_untimed()
        except CaseFailed as failure:
            outcomes[worker] = failure.outcome

    with ParallelPool(cases) as pool:
        pool.each(cases, try_out)
    return {cases[worker].kernel.backend: outcome for worker, outcome in outcomes.items()}


def untested(environment: Environment) -> str | None:
    """What a user of this GPU should know before trusting a time."""
    if not environment.gpu or re.search(r"\bH[12]00\b", environment.device):
        return None
    which = "an AMD GPU" if (environment.platform or "").startswith("ROCm") else "this kind of GPU"
    return f"nothing in moebench has run on {which}. Check it with `moebench doctor --self-test`"


def _facts(machine: Machine) -> dict[str, str]:
    environment, monitor = machine.first, open_monitor(machine)
    no_gpu = "CPU: this torch sees no GPU, so times say nothing about one"
    telemetry = "none: clocks and throttling go unrecorded. Install nvidia-ml-py, or ROCm's amdsmi"
    facts = {
        "device": f"{environment.device}, {machine.free_bytes / 1e9:.0f} GB free" if environment.gpu else no_gpu,
        "platform": environment.platform,
        "untested": untested(environment),
        "telemetry": f"driver {monitor.driver()}" if monitor else telemetry if environment.gpu else None,
        "Python": environment.python,
        "torch": environment.torch,
        "Triton": environment.triton or "not installed",
        "git": "found" if shutil.which("git") else "not found: `ab` can compare only settings",
        "cache": str(cache_folder()),
    }
    return {name: text for name, text in facts.items() if text}
