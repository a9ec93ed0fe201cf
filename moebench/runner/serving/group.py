"""Decides how many servers to launch for the serving cases that are still open. A replicate is one launch a side."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from moebench.common import grouped
from moebench.host.machine import may_have_gpu
from moebench.host.telemetry import Monitor
from moebench.results.records import Outcome, Sample, Telemetry
from moebench.results.serving import Sharing
from moebench.runner.serving.capacity import USABLE_GPU, Footprint, size_server
from moebench.runner.serving.evaluation import Evaluator
from moebench.runner.serving.plan import ServingPlan, plan_of
from moebench.runner.serving.session import BatchContext, ServerSession
from moebench.runner.session import CaseFailed, Session, abba, even_batches, sides_in
from moebench.runner.state import RunState
from moebench.scenario.case import Case
from moebench.serving.launchers import traits_of
from moebench.serving.launchers.base import Limits, ServerSpec
from moebench.sides.side import Side

Plans = dict[str, dict[str, ServingPlan]]  # by case, then by side
Servers = tuple[tuple[str, ServerSpec], ...]  # by side
GROWTH = 1.1  # a server that has answered requests holds more than one that is only ready


class ServerGroups:
    def __init__(self, sides: list[Side], exit_stack: ExitStack) -> None:
        self._sides, self._exit_stack = sides, exit_stack
        self.evaluator = Evaluator(sides, exit_stack)
        self._plans: Plans = {}
        self._learned: dict[Servers, _Learned] = {}

    def plans(self, cases: list[Case]) -> Plans:
        """A case is planned once, since that may ask the hub for its model and prompts."""
        for case in (case for case in cases if case.name not in self._plans):
            own = ((side, case.sides[side.name]) for side in self._sides if side.name in case.sides)
            self._plans[case.name] = {s.name: plan_of(case.name, keys, s, self._exit_stack) for s, keys in own}
        return {case.name: self._plans[case.name] for case in cases}

    def sharing_launches(self, cases: list[Case]) -> list[list[Case]]:
        self.plans(cases)
        return list(grouped(cases, lambda case: self._servers(case.name)).values())

    def of(self, cases: list[Case], state: RunState, monitor: Monitor | None) -> list["ServerGroup"]:
        groups = []
        for own in self.sharing_launches(cases):
            servers = self._servers(own[0].name)
            # With the cases that are settled too, so that later launches get the limits that earlier ones had.
            plans = {name: plans for name, plans in self._plans.items() if self._servers(name) == servers}
            learned = self._learned.setdefault(servers, _Learned())
            groups.append(ServerGroup(own, plans, self._sides, state, monitor, learned, self._exit_stack))
        return groups

    def _servers(self, case: str) -> Servers:
        return tuple((side, plan.server) for side, plan in self._plans[case].items())


@dataclass
class _Learned:
    """What one group's batches have shown so far."""

    limits: dict[str, Limits | None] | None = None  # by side
    footprint: Footprint | None = None  # of the larger side
    most_alive: float = math.inf
    may_sleep: bool = True
    batches: int = 0


@dataclass
class ServerGroup:
    """Cases that share their launches."""

    cases: list[Case]
    plans: Plans
    sides: list[Side]
    state: RunState
    monitor: Monitor | None
    learned: _Learned
    exit_stack: ExitStack

    def __post_init__(self) -> None:
        self._servers = {side: plan.server for side, plan in self.plans[self.cases[0].name].items()}
        self._sessions: dict[tuple[str, int], ServerSession] = {}

    @property
    def one_at_a_time(self) -> bool:
        return self._context.sharing == "alone"

    def batches(self, missing: list[int]) -> list[list[int]]:
        """One a round, so that every group gets some pairs before any gets more."""
        if not missing or (0 not in missing and self._seconds(1) > self.state.seconds_left):
            return []
        launched = self._launched(missing[0])
        self._others = len(self.monitor.process_ids() or []) if self.monitor and launched else 0
        self._free = self.monitor.free_bytes() if self.monitor else None
        self._context = BatchContext(self.state, self.monitor, self._limits(), compares=len(self._servers) > 1)
        most = self._most_alive(missing[0]) if launched and self._context.compares else 1
        pairs = max(1, 1 + (most - len(launched)) // max(1, len(self._launched(1))))
        if 0 not in missing and (each := self._seconds(2) - self._seconds(1)):
            pairs = max(1, int(min(pairs, 1 + (self.state.seconds_left - self._seconds(1)) / each)))
        batch = even_batches(missing, pairs)[0]
        self._context.sharing = sharing = self._sharing(launched, most)
        self._context.alive = 1 if sharing == "alone" else sum(len(self._launched(index)) for index in batch)
        if sharing == "sleeping":  # a launch that was made to measure its footprint cannot sleep
            for session in self._sessions.values():
                session.end_process()
        if self._context.alive > 1:
            self.state.progress.say(f"Starting {self._context.alive} servers for {self.cases[0].name}")
        self.learned.batches += 1
        return [batch]

    def new_session(self, side: Side, replicate: int) -> Session:
        if (side.name, replicate) not in self._sessions:
            server, plans = self._servers[side.name], {name: own[side.name] for name, own in self.plans.items()}
            is_shared = server.is_url and [own.server for own in self._servers.values()].count(server.server) > 1
            session = ServerSession(side.for_replicate(replicate), replicate, plans, self._context, is_shared)
            self._sessions[side.name, replicate] = session
        return self._sessions[side.name, replicate]

    def begin(self, case: Case) -> bool:
        return True

    def time(self, session: Session) -> Sample:
        return session.sample()

    def telemetry(self) -> Telemetry | None:
        if self._context.sharing == "together" and all(session.is_running for session in self._sessions.values()):
            self.learned.footprint = self._measured(1.0) or self.learned.footprint
        return Telemetry(other_processes=self._others) if self._others else None

    def shrink(self, replicates: int, cause: Outcome) -> bool:
        """To half as many pairs, then to servers that sleep, then to one at a time."""
        if self._context.alive <= 1:
            return False
        self.learned.may_sleep &= self._context.sharing != "sleeping"
        self.learned.most_alive = max(1, replicates // 2 * len(self._launched(1)))
        self.state.progress.say(
            f"A server failed beside the others; going on with fewer. The failure was: {cause.reason}"
        )
        return True

    def _launched(self, replicate: int) -> list[Side]:
        sides = sides_in(replicate, self.cases[0], self.sides)
        return [side for side in abba(sides, replicate)[: len(sides)] if not self._servers[side.name].is_url]

    def _seconds(self, pairs: int) -> float:
        """For a batch. The first starts filled the caches, so they say nothing about later ones."""
        latest = [[r for r in self.state.records(case.name) if r.sides][-1:] for case in self.cases]
        starts = (own.serving.ready_seconds or 0 for r in latest[0] for own in r.sides.values() if own.serving)
        start = (sum if self.learned.most_alive <= 1 else max)([0, *starts]) if self.learned.batches > 1 else 0
        return start + pairs * sum(record.seconds for records in latest for record in records)

    def _limits(self) -> dict[str, Limits | None]:
        """Only a GPU's memory is worth estimating. A launch that must be alone keeps its engine's own defaults."""
        if self.learned.limits is None and self._free is not None:
            sized = {side: self._size(side, server) for side, server in self._servers.items() if not server.is_url}
            footprints = [footprint for _, footprint in sized.values() if footprint]
            largest = max(footprints, key=lambda footprint: footprint.gpu, default=None)
            fits = len(self._servers) > 1 and not (largest and largest.gpu > USABLE_GPU * self._free)
            self.learned.limits = {side: limits for side, (limits, _) in sized.items() if fits}
            self.learned.footprint = largest if len(footprints) == len(sized) else None
        return self.learned.limits or {}

    def _size(self, side: str, server: ServerSpec) -> tuple[Limits | None, Footprint | None]:
        return size_server(server, [own[side].workload for own in self.plans.values()], self.state.progress.say)

    def _most_alive(self, replicate: int) -> int:
        """A server of unknown size is started first and measured. It then serves as any other."""
        if self._free is None and may_have_gpu() and not self.state.run.header.is_on_cpu:
            return 1  # nothing could show that the GPU is full
        if self.learned.footprint is None:
            first = self.new_session(self._launched(replicate)[0], replicate)
            self.exit_stack.callback(first.close, gently=False)
            self.state.progress.under_way([self.cases[0].name])
            with suppress(CaseFailed):  # the loop meets it again
                first.start(self.cases[0])
            self.learned.footprint = self._measured(GROWTH)
        most = self.learned.footprint.launches_within(self._free) if self.learned.footprint else 1
        return int(min(most, self.learned.most_alive))

    def _measured(self, growth: float) -> Footprint | None:
        running = [session for session in self._sessions.values() if session.resident_bytes]
        if not running:
            return None
        gpu = self._free - (self.monitor.free_bytes() or 0) if self.monitor and self._free is not None else 0
        return Footprint(growth * gpu / len(running), growth * max(session.resident_bytes for session in running))

    def _sharing(self, launched: list[Side], most: int) -> Sharing:
        if not launched:
            return "running"
        if most >= len(launched) and self._context.compares:
            return "together"
        footprint, engines = self.learned.footprint, all(traits_of(self._servers[s.name]).sleep for s in launched)
        can_sleep = self._free and engines and footprint and footprint.can_sleep(len(launched))
        return "sleeping" if self._context.compares and self.learned.may_sleep and can_sleep else "alone"
