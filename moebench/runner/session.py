"""What the loop asks of a kernel worker and of a server alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Protocol, Self, TypeVar

from moebench.host.driver import with_driver_remedy
from moebench.results.records import TIMED_SIDES, Outcome, Sample, Telemetry
from moebench.results.serving import Profile
from moebench.scenario.case import Case
from moebench.sides.side import Side


class CaseFailed(Exception):
    """A step ended in a status other than `ok`, which ends the case in that session."""

    def __init__(self, outcome: Outcome, out_of_memory: bool = False) -> None:
        """`out_of_memory` also covers whatever else other sessions may have taken, such as a port."""
        super().__init__(f"{outcome.status}: {outcome.reason}")
        self.outcome, self.out_of_memory = with_driver_remedy(outcome), out_of_memory


class Session(Protocol):
    """One side of one replicate. The steps of a case come in this order, and each may raise CaseFailed."""

    @property
    def side(self) -> Side: ...

    def start(self, case: Case) -> bool:
        """Makes sure that its process runs. Returns whether that process has served other cases."""

    def load(self) -> None:
        """Brings the case's weights to the device."""

    def first_call(self) -> bool:
        """Asked of one replicate, before `prepare`. Returns whether the others can prepare beside it without harm."""

    def prepare(self) -> bool:
        """Checks and warms up. Returns whether that needed the GPU to itself, as an autotuner does."""

    def sample(self) -> Sample:
        """Empty when there is nothing more to time."""

    def prepare_to_inspect(self) -> None:
        """Whatever `inspect` needs that all sessions can do at once."""

    def inspect(self) -> None:
        """Whatever else needs the GPU to itself, such as listing a call's launches."""

    def finish(self) -> Outcome: ...

    def profiles(self) -> dict[str, Profile]:
        """By case. It is asked once, after the last case, and raises nothing."""

    def end_process(self) -> None:
        """The next case gets a fresh process."""

    def close(self, gently: bool) -> None:
        """Unless `gently`, another thread may still be in a step."""


class SessionGroup(Protocol):
    """Cases that one set of sessions serves, with what is particular to their kind."""

    @property
    def cases(self) -> Sequence[Case]:
        """In the order in which to measure them."""

    @property
    def one_at_a_time(self) -> bool:
        """Whether even the sides of one replicate cannot be alive together."""

    def batches(self, missing: list[int]) -> list[list[int]]:
        """The replicates to measure in this round. Those of one batch are alive together."""

    def new_session(self, side: Side, replicate: int) -> Session: ...

    def begin(self, case: Case) -> bool:
        """Returns whether all sessions may prepare at once. If not, the first replicate's first calls decide."""

    def time(self, session: Session) -> Sample:
        """Takes one sample, when the device is ready for it."""

    def telemetry(self) -> Telemetry | None:
        """Of the samples since it was last asked."""

    def shrink(self, replicates: int, cause: Outcome) -> bool:
        """Makes later batches smaller than one of that size. Returns False if they cannot be.

        If it returns True, the failure `cause` is never recorded, so this must print it.
        """


class Closable(Protocol):
    def close(self, gently: bool) -> None: ...


T = TypeVar("T", bound=Closable)
R = TypeVar("R")


class ParallelPool(Generic[T]):
    """Sessions or workers that take their steps in parallel, and end together."""

    def __init__(self, members: Iterable[T]) -> None:
        self.members = list(members)
        self._threads = ThreadPoolExecutor(2 * len(self.members))  # closing must not wait for a step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._threads:
            self.each(self.members, lambda member: member.close(gently=error_type is None))

    def each(self, members: Iterable[T], step: Callable[[T], R]) -> list[R]:
        return list(self._threads.map(step, members))


def abba(sides: Sequence[R], replicate: int) -> list[R]:
    """One block of turns. Replicates alternate in who goes first."""
    order = list(sides if replicate % 2 == 0 else reversed(sides))
    return order + order[::-1]


def sides_in(replicate: int, case: Case, sides: Iterable[Side]) -> list[Side]:
    """A side that gives only a status takes part in the first replicate alone."""
    return [side for side in sides if side.name in case.sides and (replicate == 0 or side.name in TIMED_SIDES)]


def even_batches(replicates: list[int], most: float) -> list[list[int]]:
    size = math.ceil(len(replicates) / math.ceil(len(replicates) / most)) if replicates else 1
    return [replicates[start : start + size] for start in range(0, len(replicates), size)]
