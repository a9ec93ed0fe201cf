"""Tries each backend on one small layer, by the same path as a measurement."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from moebench.backends import BACKENDS
from moebench.host.cache import cache_folder
from moebench.host.machine import Machine
from moebench.host.telemetry import open_monitor
from moebench.results.records import Outcome
from moebench.runner.kernel.client import WeightsRequest, WorkerClient
from moebench.runner.kernel.sizing import trial_spec
from moebench.runner.local import LocalExecutor
from moebench.runner.session import CaseFailed, ParallelPool
from moebench.scenario.case import SideCase
from moebench.scenario.kernel import KERNEL
from moebench.scenario.reader import Given
from moebench.sides.side import Side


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


def _try_backends(side: Side, own_backends: Sequence[str], machine: Machine) -> dict[str, Outcome]:
    cases: dict[WorkerClient, SideCase] = {}
    for backend in dict.fromkeys([*BACKENDS, *own_backends]):
        values = {key: Given(text, "doctor", Path.cwd()) for key, text in (("model", "tiny"), ("backend", backend))}
        case = KERNEL.build(values, machine.first.gpu)
        cases[WorkerClient(side, side.backend_of(case), machine, describes=True)] = case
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


def _facts(machine: Machine) -> dict[str, str]:
    environment, monitor = machine.first, open_monitor(machine)
    no_gpu = "CPU: this torch sees no GPU, so times say nothing about one"
    telemetry = "none: clocks and throttling go unrecorded. Install nvidia-ml-py, or ROCm's amdsmi"
    facts = {
        "device": f"{environment.device}, {machine.free_bytes / 1e9:.0f} GB free" if environment.gpu else no_gpu,
        "platform": environment.platform,
        "telemetry": f"driver {monitor.driver()}" if monitor else telemetry if environment.gpu else None,
        "Python": environment.python,
        "torch": environment.torch,
        "Triton": environment.triton or "not installed",
        "git": "found" if shutil.which("git") else "not found: `ab` can compare only settings",
        "cache": str(cache_folder()),
    }
    return {name: text for name, text in facts.items() if text}
