"""The one loop that measures kernels and servers.

The sessions of a batch start, load and prepare in parallel. Then all is quiet while one pair at a time takes turns.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress

from moebench.results.records import TIMED_SIDES, Outcome, Record, Sample, Telemetry
from moebench.results.serving import Profile
from moebench.runner.session import CaseFailed, ParallelPool, Session, SessionGroup, abba, sides_in
from moebench.runner.state import RunState, StoppingRule
from moebench.scenario.case import Case
from moebench.sides.side import Side

Replicates = dict[int, list[Session]]


class _Overloaded(Exception):
    """A failure that the batch's own size may have caused. The next round measures the case in a smaller one."""


def measure_round(groups: Iterable[SessionGroup], sides: list[Side], state: RunState) -> bool:
    """Takes every group a step further, so that a short budget is spread over all. Returns False if none went on."""
    went_on = False
    for group in groups:
        try:
            for batch in group.batches(state.missing_in(group.cases)):
                if replicates := sorted({*batch} & {*state.missing_in(group.cases)}):
                    went_on = True
                    ReplicateBatch(group, sides, state, replicates).measure()
        except _Overloaded:
            continue
    return went_on


class ReplicateBatch:
    """Replicates whose sessions serve a group's cases from first to last."""

    def __init__(self, group: SessionGroup, sides: list[Side], state: RunState, replicates: list[int]) -> None:
        self._group, self._state = group, state
        self._sessions = {
            index: [group.new_session(side, index) for side in sides_in(index, group.cases[0], sides)]
            for index in replicates
        }
        self._unfinished: dict[tuple[str, int], Record] = {}  # records that still lack a side
        self._profiles = defaultdict[tuple[str, int], dict[str, Profile]](dict)  # by case and replicate, then side

    def measure(self) -> None:
        parts = [self._sessions]
        if self._group.one_at_a_time:
            parts = [{index: [own]} for index, pair in self._sessions.items() for own in abba(pair, index)[: len(pair)]]
        for alive in parts:
            self._measure_together(alive)
        for (case, index), profiles in self._profiles.items():
            if any(record.replicate == index for record in self._state.records(case)):
                self._state.keep(Record(case=case, replicate=index, sides={}, profiles=profiles))

    def _measure_together(self, alive: Replicates) -> None:
        start_seconds = 0.0
        with ParallelPool(_all(alive)) as pool:
            for case in self._group.cases:
                missing = self._state.missing(case.name)
                if needed := {index: pair for index, pair in alive.items() if index in missing}:
                    attempt = self._attempt(case, needed, pool)
                    start_seconds = max(start_seconds, attempt.start_seconds)
                    cause = attempt.sign_of_overload
                    overloaded = cause is not None and self._group.shrink(len(alive), cause)
                    for index, pair in attempt.replicates.items():
                        if not overloaded or all(attempt.outcomes[session].status == "ok" for session in pair):
                            self._record(case, index, attempt, start_seconds)
                    if overloaded:
                        raise _Overloaded
            places = [(index, session) for index, pair in alive.items() for session in pair]
            for (index, session), found in zip(
                places, pool.each(pool.members, lambda own: own.profiles()), strict=True
            ):
                for name, profile in found.items():
                    self._profiles[name, index][session.side.name] = profile

    def _attempt(self, case: Case, needed: Replicates, pool: ParallelPool[Session]) -> "_Attempt":
        self._state.progress.working_on(case.name)
        self._state.progress.under_way([case.name])
        rule = self._state.rules[case.name]
        attempt = _Attempt(case, needed, pool, self._group, rule)
        if attempt.used & attempt.out_of_memory:  # earlier cases may have leaked what this one lacks
            pool.each(pool.members, lambda session: session.end_process())
            attempt = _Attempt(case, needed, pool, self._group, rule)
        return attempt

    def _record(self, case: Case, index: int, attempt: "_Attempt", start_seconds: float) -> None:
        record = self._unfinished.setdefault((case.name, index), Record(case=case.name, replicate=index, sides={}))
        record.sides |= {session.side.name: attempt.outcomes[session] for session in attempt.replicates[index]}
        record.telemetry = attempt.telemetry[index] or record.telemetry
        record.seconds = round(record.seconds + attempt.seconds, 4)
        record.start_seconds = round(record.start_seconds + start_seconds, 3)
        if len(record.sides) == len(self._sessions[index]):
            record.sides = {session.side.name: record.sides[session.side.name] for session in self._sessions[index]}
            self._state.keep(self._unfinished.pop((case.name, index)))


class _Attempt:
    """One case, measured once on sessions that are alive together. Its seconds are those of one replicate."""

    def __init__(
        self, case: Case, replicates: Replicates, pool: ParallelPool[Session], group: SessionGroup, rule: StoppingRule
    ) -> None:
        self.replicates, self._pool = replicates, pool
        self.outcomes: dict[Session, Outcome] = {}  # a session that has one takes no further step
        self.out_of_memory: set[Session] = set()
        starting = time.monotonic()
        self.used = self._at_once(_all(replicates), lambda session: session.start(case))
        began = time.monotonic()
        self.start_seconds = (began - starting) / len(replicates)
        self._at_once(_all(replicates), lambda session: session.load())
        if group.begin(case):
            self._at_once(_all(replicates), lambda session: session.prepare())
        else:
            self._prepare_new_case()
        self.telemetry = {index: self._take_turns(index, group, rule) for index in self.replicates}
        self._at_once(_timed(_all(self.replicates)), lambda session: session.prepare_to_inspect())
        for session in _timed(_all(self.replicates)):
            self._step(session, lambda session: session.inspect())
        self._at_once(_all(self.replicates), lambda session: self.outcomes.setdefault(session, session.finish()))
        self.seconds = (time.monotonic() - began) / len(self.replicates)

    @property
    def sign_of_overload(self) -> Outcome | None:
        """A failure that may come from the other sessions."""
        later = _all({index: pair for index, pair in self.replicates.items() if index})
        timed_out = [session for session in later if self.outcomes[session].status == "timeout"]
        return next((self.outcomes[session] for session in (*self.out_of_memory, *timed_out)), None)

    def _prepare_new_case(self) -> None:
        """The first replicate goes ahead alone unless its calls are quick. Its failure makes the others moot."""
        (index, first), *others = self.replicates.items()
        quick = [self._step(session, lambda session: session.first_call()) for session in first]
        if others and all(quick):
            self._at_once(_all(self.replicates), lambda session: session.prepare())
        else:
            self._prepare_first_alone(first, _all(dict(others)))
        if self._has_failed(first):
            self.replicates = {index: first}

    def _prepare_first_alone(self, first: list[Session], others: list[Session]) -> None:
        exclusive = [self._step(session, lambda session: session.prepare()) for session in first]
        if self._has_failed(first):
            return
        if any(exclusive):
            for session in others:
                self._step(session, lambda session: session.prepare())
        else:
            self._at_once(others, lambda session: session.prepare())

    def _has_failed(self, pair: list[Session]) -> bool:
        return any(session in self.outcomes for session in _timed(pair))

    def _take_turns(self, index: int, group: SessionGroup, rule: StoppingRule) -> Telemetry | None:
        samples: dict[Session, list[Sample]] = defaultdict(list)
        pair = _timed(self.replicates[index])
        while pair := [own for own in pair if own not in self.outcomes and all(samples[own][-1:])]:
            if not rule.wants_samples([samples[session] for session in pair]):
                break
            for session in abba(pair, index):
                self._step(session, lambda own: samples[own].append(group.time(own)))
        return group.telemetry()

    def _at_once(self, sessions: list[Session], step: Callable[[Session], object]) -> set[Session]:
        """Returns the sessions whose step returned something true."""
        results = self._pool.each(sessions, lambda session: self._step(session, step))
        return set(compress(sessions, results))

    def _step(self, session: Session, step: Callable[[Session], object]) -> object:
        try:
            return None if session in self.outcomes else step(session)
        except CaseFailed as failure:
            self.outcomes[session] = failure.outcome
            if failure.out_of_memory:
                self.out_of_memory.add(session)
            return None


def _all(replicates: Replicates) -> list[Session]:
    return [session for pair in replicates.values() for session in pair]


def _timed(sessions: list[Session]) -> list[Session]:
    return [session for session in sessions if session.side.name in TIMED_SIDES]
