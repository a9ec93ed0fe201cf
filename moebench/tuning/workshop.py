"""Starts the workers of a card's searches, and keeps them from one target to the next.

Importing an engine takes as long as hundreds of trials.
"""

import shutil
from contextlib import ExitStack
from dataclasses import replace

from moebench.runner import sizing, strays
from moebench.runner.machine import Machine
from moebench.runner.side import Side
from moebench.runner.wave import Crew
from moebench.tuning.rig import Rig, TuningSeat
from moebench.tuning.target import Target


class Workshop:
    def __init__(self, side: Side, machine: Machine, held: ExitStack) -> None:
        """The workers end when `held` closes."""
        self.machine, self._scratch = machine, strays.scratch_folder()
        held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._side = replace(side, variables=side.variables | {"TRITON_CACHE_DIR": str(self._scratch / "triton")})
        self._crews = held.enter_context(ExitStack())
        self._seats: list[TuningSeat] = []
        self._backend: str | None = None

    def rig(self, target: Target) -> Rig:
        """It replaces the one before."""
        count = self._workers(target)
        if target.backend != self._backend:
            self._hire(target.backend)
        for seat in self._seats[count:]:
            seat.retire()
        seats = self._seats[:count]
        self._crew.each(seats, lambda seat: seat.turn_to(target))  # type: ignore[attr-defined]
        # The last search's losers take gigabytes, and nothing will ask for them again.
        for name in ("triton", "sketches"):
            shutil.rmtree(self._scratch / name, ignore_errors=True)
            (self._scratch / name).mkdir(exist_ok=True)
        return Rig(self._crew, seats, self.machine, target, str(self._scratch / "sketches"))

    def _hire(self, backend: str) -> None:
        """A seat starts its worker only when it is first used."""
        self._crews.close()
        self._backend = backend
        self._seats = [TuningSeat(self._side, backend, self.machine, self._scratch) for _ in range(self.machine.cores)]
        self._crew = self._crews.enter_context(Crew([*self._seats]))

    def _workers(self, target: Target) -> int:
        """The interpreter compiles nothing."""
        cases = (target.settings | {"tokens": tokens} for tokens in (*target.sizes, 2 * target.sizes[-1]))
        return sizing.most_workers(cases, self.machine) if self.machine.first.gpu else 1
