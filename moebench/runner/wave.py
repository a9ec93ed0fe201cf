"""The replicates whose workers are alive together.

They start, load and prepare in parallel. Then all is quiet while one pair at a time takes turns.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from moebench.results.records import BASE, ONLY, PR, Record, Telemetry
from moebench.runner.ledger import StoppingRule
from moebench.runner.pacing import Pacer
from moebench.runner.seat import Seat
from moebench.scenario.plan import Planned

TIMED_SIDES = (BASE, PR, ONLY)
EXIT_GRACE_SECONDS = 3.0


class Crowded(Exception):
    """A failure that the wave's own size may have caused. The case is measured again in a smaller one."""


class Crew:
    """Seats that act in parallel, and end together."""

    def __init__(self, seats: list[Seat]) -> None:
        self.seats = seats
        self._pool = ThreadPoolExecutor(len(seats))

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self.each(self.seats, lambda seat: seat.close(EXIT_GRACE_SECONDS))
        finally:
            for seat in self.seats:
                seat.close()
            self._pool.shutdown()

    def each(self, seats: Iterable[Seat], step: Callable[[Seat], None]) -> None:
        list(self._pool.map(step, seats))


def turns(sides: Sequence[str], replicate: int) -> list[str]:
    """One ABBA block. Replicates alternate in who goes first."""
    order = list(sides if replicate % 2 == 0 else reversed(sides))
    return order + order[::-1]


class Wave:
    def __init__(self, crew: Crew, rule: StoppingRule, pacer: Pacer, sketches: str | None) -> None:
        self._crew, self._rule, self._pacer, self._sketches = crew, rule, pacer, sketches
        self._start_seconds = 0.0

    def measure(
        self, case: Planned, group: list[Planned], replicates: dict[int, list[Seat]], scout_first: bool
    ) -> list[Record]:
        seats = [seat for pair in replicates.values() for seat in pair]
        records = self._measure(case, group, replicates, scout_first)
        if any(seat.is_used and seat.ran_out_of_memory for seat in seats):
            for seat in self._crew.seats:  # earlier cases may have leaked what this one lacks
                seat.retire()
            records = self._measure(case, group, replicates, scout_first)
        if len(self._crew.seats) > len(case.sides) and any(_crowded(seat) for seat in seats):
            raise Crowded
        return records

    def _measure(
        self, case: Planned, group: list[Planned], replicates: dict[int, list[Seat]], scout_first: bool
    ) -> list[Record]:
        seats = [seat for pair in replicates.values() for seat in pair]
        opening = time.monotonic()
        self._crew.each(seats, lambda seat: seat.open(case))
        began = time.monotonic()
        self._start_seconds = max(self._start_seconds, (began - opening) / len(replicates))
        self._crew.each(seats, lambda seat: seat.load(group))
        if scout_first:
            replicates = self._prepare_in_order(replicates)
        else:
            self._crew.each(seats, lambda seat: seat.prepare(self._sketches))
        self._pacer.next_case()
        telemetry = {index: self._take_turns(index, pair) for index, pair in replicates.items()}
        for seat in _timed(replicates.get(0, [])):
            seat.profile()
        self._crew.each((seat for pair in replicates.values() for seat in pair), Seat.finish)
        return [
            Record(
                case=case.name,
                replicate=index,
                sides={seat.side.name: seat.outcome() for seat in pair},
                telemetry=telemetry[index],
                seconds=round((time.monotonic() - began) / len(replicates), 4),
                start_seconds=round(self._start_seconds, 3),
            )
            for index, pair in replicates.items()
        ]

    def _prepare_in_order(self, replicates: dict[int, list[Seat]]) -> dict[int, list[Seat]]:
        """The first pair goes one side at a time: it computes the reference, and may show that the rest is moot."""
        (index, first), *others = replicates.items()
        for seat in first:
            seat.prepare(self._sketches)
        if not all(seat.ok for seat in _timed(first)):
            return {index: first}
        rest = [seat for _, pair in others for seat in pair]
        if any(seat.facts.get("autotuned") for seat in first):
            for seat in rest:  # an autotuner needs the GPU to itself
                seat.prepare(self._sketches)
        else:
            self._crew.each(rest, lambda seat: seat.prepare(self._sketches))
        return replicates

    def _take_turns(self, replicate: int, pair: list[Seat]) -> Telemetry | None:
        seats = {seat.side.name: seat for seat in _timed(pair)}
        while self._rule.wants_samples({name: seat.samples for name, seat in seats.items() if seat.ok}):
            taken = sum(len(seat.samples) for seat in seats.values())
            for name in turns(list(seats), replicate):
                self._pacer.take(seats[name].sample)
            if taken == sum(len(seat.samples) for seat in seats.values()):
                break  # nothing to time
        return self._pacer.report([seat.worker.pid for seat in self._crew.seats if seat.worker and seat.worker.alive])


def _timed(pair: list[Seat]) -> list[Seat]:
    return [seat for seat in pair if seat.side.name in TIMED_SIDES]


def _crowded(seat: Seat) -> bool:
    waited_for_others = seat.facts["status"] == "timeout" and not seat.leads
    return waited_for_others or seat.ran_out_of_memory
