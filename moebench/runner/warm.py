"""Fills the compile caches on all cores, in processes that are thrown away, before anything is timed."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moebench.runner import sizing
from moebench.runner.cache import cache_folder, digest
from moebench.runner.grouping import Lane
from moebench.runner.machine import Machine
from moebench.runner.process import WorkerProcess
from moebench.runner.seat import Seat
from moebench.runner.side import Side
from moebench.runner.wave import Crew
from moebench.scenario.plan import Planned

FEWEST_CASES = 6  # fewer compile sooner in their own worker than another can start


def warm_caches(
    lane: Lane, sides: list[Side], machine: Machine, say: Callable[[str], None], under_way: Callable[[list[str]], None]
) -> None:
    """Failures are left for the measurement to find and report."""
    queues = {
        side.name: deque(
            (case, group) for group in lane.groups for case in group if not _marker(side, case, machine).exists()
        )
        for side in sides
    }
    cold = [side for side in sides if len(queues[side.name]) >= FEWEST_CASES]
    workers = sizing.most_workers((own.settings for case in lane.cases for own in case.sides.values()), machine)
    if not (cold and machine.first.gpu and workers >= 2 * len(cold)):
        return

    compiling: dict[Seat, str] = {}
    telling = threading.Lock()

    def work(seat: Seat) -> None:
        with suppress(IndexError):  # the queue is empty
            while True:
                case, group = queues[seat.side.name].popleft()
                with telling:
                    compiling[seat] = case.name
                    under_way(sorted(set(compiling.values())))
                seat.open(case)
                seat.load(group, copies=1)
                seat.compile()
                if seat.facts["status"] == "timeout":
                    queues[seat.side.name].clear()  # the other cases would probably hang as long
                _marker(seat.side, case, machine).touch()

    seats = [
        Seat(side, lane.backends[side.name], machine, WorkerProcess, leads=False)
        for side in cold
        for _ in range(min(workers // len(cold), len(queues[side.name]) // 2))
    ]
    say(f"Compiling in {len(seats)} processes")
    with Crew(seats) as crew:
        crew.each(seats, work)


def _marker(side: Side, case: Planned, machine: Machine) -> Path:
    """Only a hint: with a stale marker, the case compiles in its own worker."""
    settings = case.sides[side.name].settings
    compiled = {key: value for key, value in settings.items() if key not in ("routing", "padding", "seed", "timeout")}
    cache = side.variables.get("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR"))
    return cache_folder("warm") / digest(compiled, side.record.tree, side.python, cache, machine.first)
