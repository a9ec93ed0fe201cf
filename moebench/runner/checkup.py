"""Tries each backend on one small layer, by the same path as a measurement."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from moebench.backends import MODULES
from moebench.results.records import Outcome
from moebench.runner.cache import cache_folder
from moebench.runner.machine import Machine, probe, start_workers, with_free_memory
from moebench.runner.process import WorkerProcess
from moebench.runner.seat import Seat
from moebench.runner.side import Side
from moebench.runner.telemetry import open_monitor
from moebench.runner.turns import turn_on
from moebench.runner.wave import Crew
from moebench.scenario.kernel import KERNEL
from moebench.scenario.plan import Planned
from moebench.scenario.reader import Given


def examine(
    side: Side, own_backends: Sequence[str], say: Callable[[str], None]
) -> tuple[dict[str, str], dict[str, Outcome]]:
    """Facts about the machine, and each backend's outcome."""
    with ExitStack() as held:
        workers = start_workers([side], held)
        machine = probe(workers)
        if machine.uuid:
            held.enter_context(turn_on(machine.uuid, lambda: say("Waiting for another moebench on this GPU")))
            machine = with_free_memory(machine, workers[side.name])
        workers[side.name].stop()
        return _facts(machine), _try_backends(side, own_backends, machine)


def _try_backends(side: Side, own_backends: Sequence[str], machine: Machine) -> dict[str, Outcome]:
    seats: dict[Seat, Planned] = {}
    for backend in dict.fromkeys([*MODULES, *own_backends]):
        values = {key: Given(text, "doctor", Path.cwd()) for key, text in (("model", "tiny"), ("backend", backend))}
        seat = Seat(side, side.backend(backend, None), machine, WorkerProcess, leads=True)
        seats[seat] = Planned(backend, {side.name: KERNEL.build(values, machine.first.gpu)})

    def try_out(seat: Seat) -> None:
        seat.open(seats[seat])
        seat.load([seats[seat]], copies=1)
        seat.prepare(None)

    with Crew(list(seats)) as crew:
        crew.each(seats, try_out)
    return {case.name: seat.outcome() for seat, case in seats.items()}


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
