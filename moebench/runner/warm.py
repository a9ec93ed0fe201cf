"""Fills the compile caches on all cores, in processes that are thrown away, before anything is timed."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from moebench.runner import sizing
from moebench.runner.cache import digest, held_folder
from moebench.runner.grouping import Lane
from moebench.runner.ledger import UnderWay
from moebench.runner.machine import Machine
from moebench.runner.process import Message, WorkerProcess
from moebench.runner.seat import Seat
from moebench.runner.side import Side
from moebench.runner.wave import Crew
from moebench.scenario.plan import Planned

FEWEST_CASES = 6  # fewer compile sooner in their own worker than another can start
_NOT_COMPILED = ("routing", "padding", "seed", "timeout")
Hangs = dict[tuple[str, str], Message]  # by case and side, the facts of a first call that timed out


def warm_caches(
    lane: Lane, sides: list[Side], machine: Machine, say: Callable[[str], None], under_way: UnderWay
) -> Hangs:
    """Other failures cost no waiting, and are left for the measurement to find and report."""
    if not machine.first.gpu:
        return {}
    with ExitStack() as held:
        markers = {side.name: _markers(side, machine, held) for side in sides}
        warmer = _Warmer(lane, markers, under_way)
        cold = [side for side in sides if len(warmer.queues[side.name]) >= FEWEST_CASES]
        workers = sizing.most_workers((own.settings for case in lane.cases for own in case.sides.values()), machine)
        if not (cold and workers >= 2 * len(cold)):
            return {}
        seats = [
            Seat(side, lane.backends[side.name], machine, WorkerProcess, leads=False)
            for side in cold
            for _ in range(min(workers // len(cold), len(warmer.queues[side.name]) // 2))
        ]
        say(f"Compiling in {len(seats)} processes")
        with Crew(seats) as crew:
            crew.each(seats, warmer.work)
        return warmer.hangs()


class _Warmer:
    def __init__(self, lane: Lane, markers: dict[str, Path], under_way: UnderWay) -> None:
        self._markers, self._under_way, self._telling = markers, under_way, threading.Lock()
        self.queues = {
            side: deque(
                (case, group) for group in lane.groups for case in group if not self._marker(side, case).exists()
            )
            for side in markers
        }
        self._latest: dict[Seat, Planned] = {}
        self._ended: dict[Seat, float] = {}
        self._hung_since: dict[Seat, float] = {}

    def work(self, seat: Seat) -> None:
        queue = self.queues[seat.side.name]
        with suppress(IndexError):  # the queue is empty
            while not (seat.facts and seat.facts["status"] == "timeout"):
                self._compile(seat, *queue.popleft())
            queue.clear()  # the other cases would probably hang as long
        with self._telling:
            self._ended[seat] = time.monotonic()
            self._tell()

    def hangs(self) -> Hangs:
        """Those that had the device to themselves after one case's timeout. In a crowd, a sound call may be late."""
        found = {}
        for seat, began in self._hung_since.items():
            case, side = self._latest[seat], seat.side.name
            alone_from = max((ended for other, ended in self._ended.items() if other is not seat), default=began)
            if alone_from - began <= case.sides[side].settings["timeout"]:
                found[case.name, side] = seat.facts
        return found

    def _compile(self, seat: Seat, case: Planned, group: list[Planned]) -> None:
        with self._telling:
            self._latest[seat] = case
            self._tell()
        seat.open(case)
        seat.load(group, copies=1)
        loaded, began = seat.ok, time.monotonic()
        seat.compile()
        if loaded and seat.facts["status"] == "timeout":
            self._hung_since[seat] = began
        self._marker(seat.side.name, case).touch()

    def _tell(self) -> None:
        self._under_way(sorted({case.name for seat, case in self._latest.items() if seat not in self._ended}))

    def _marker(self, side: str, case: Planned) -> Path:
        """Only a hint: with a stale marker, the case compiles in its own worker."""
        settings = case.sides[side].settings
        compiled = {key: value for key, value in settings.items() if key not in _NOT_COMPILED}
        return self._markers[side] / digest(compiled)


def _markers(side: Side, machine: Machine, held: ExitStack) -> Path:
    cache = side.variables.get("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR"))
    return held_folder("warm", digest(side.record.tree, side.python, cache, machine.first), held)
