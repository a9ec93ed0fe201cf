"""The executor for several GPUs. They measure; only the controller stores, so nothing is lost or doubled."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from moebench.cluster.agent import AgentClient, Call, GpuAgent
from moebench.cluster.file_sync import SharedDisk
from moebench.cluster.local_gpus import variables_set
from moebench.cluster.pool import MOST_LOSSES, AgentPool
from moebench.cluster.servers import leave_out_unlike_servers
from moebench.privacy import scrub, scrub_paths
from moebench.results.records import Environment, Record, Roofline
from moebench.results.store import Run
from moebench.runner.executor import Emit, Task, Work
from moebench.runner.kernel.grouping import by_weights
from moebench.runner.local import LocalExecutor
from moebench.runner.state import Progress, RunState, StoppingRule
from moebench.scenario.case import Case, of_kind
from moebench.serving.launchers.base import is_url
from moebench.sides.side import Side

LEAST_FREE_SHARE = 0.9  # of the emptiest GPU's memory; below it, a case that fits elsewhere might be skipped
GpuAssignment = list[Case]  # cases that stay together on one GPU, since a table compares them or they share launches


class MultiGpuExecutor:
    def __init__(
        self,
        sides: list[Side],
        pool: AgentPool,
        disk: SharedDisk,
        environments: dict[str, Environment],
        exit_stack: ExitStack,
        all_gpus: dict[str, str] | None,
    ) -> None:
        """`all_gpus` are the variables that show a server every local GPU; a cluster has none."""
        self._pool, self._disk, self.environments = pool, disk, environments
        self._here, self._all_gpus = LocalExecutor(sides, exit_stack), all_gpus or {}

    def prepare(self, cases: list[Case], say: Callable[[str], None]) -> list[Case]:
        hosts = self._pool.one_for_each_host()
        self._pool.each({gpu: partial(_prepare, self._disk.cases(gpu, cases)) for gpu in hosts})
        if (served := of_kind("serving", cases)) and len(self._pool.one_for_each_host()) > 1:
            leave_out_unlike_servers(self._pool, self._disk, served)
        return cases

    def lock_gpus(self, say: Callable[[str], None]) -> None:
        """In an order that every command keeps, so that no two wait for each other."""
        pool, free = self._pool, dict[AgentClient, int]()
        for gpu in sorted(pool.gpus, key=pool.names.__getitem__):
            free |= pool.each({gpu: _lock})
        most = max(free.values())
        for gpu in (gpu for gpu in free if free[gpu] < LEAST_FREE_SHARE * most):
            pool.leave_out(gpu, f"other work holds its memory ({free[gpu] / 1e9:.0f} of {most / 1e9:.0f} GB are free)")
        say(f"Measuring on {len(pool.gpus)} GPU{'s' * (len(pool.gpus) > 1)}")

    def roofline(self) -> Roofline | None:
        roofline: Roofline | None = self._pool.any(partial(_ask, LocalExecutor.roofline))
        return roofline

    def measure(self, cases: list[Case], state: RunState) -> None:
        """A case that was under way on a lost GPU may be the cause, so it waits until it can cost no other case.

        One that is given up gets no record: nothing shows which side, if any, took the GPUs down.
        """
        self._measure_all(cases, state, retrying=False)
        if suspects := [case for case in cases if case.name in self._pool.losses]:
            self._measure_all(suspects, state, retrying=True)
        if given_up := [c.name for c in suspects if self._pool.has_given_up(c.name) and state.missing(c.name)]:
            raise self._pool.giving_up(given_up, "The other cases are finished, and `moebench report` shows them.")

    def run(self, tasks: Sequence[Task], seconds: float, emit: Emit, progress: Progress) -> dict[str, Any]:
        pool, deadline = self._pool, time.monotonic() + seconds
        waiting, taken, results = list(tasks), dict[AgentClient, Task](), dict[str, Any]()

        def next_call(gpu: AgentClient) -> Call | None:
            others = {pool.names[other] for other in pool.gpus if other is not gpu}
            if not (task := next((task for task in waiting if task.gpu_id not in others), None)):
                return None
            share = max(0.0, deadline - time.monotonic()) / math.ceil(len(waiting) / len(pool.gpus))
            waiting.remove(task)
            taken[gpu] = task
            return partial(_run, task.name, task.work(), self._disk.cases(gpu, task.cases), share)

        def lost(gpu: AgentClient) -> None:
            if not pool.has_given_up(taken[gpu].name):
                waiting.append(taken[gpu])  # last, since it may be the cause

        pool.work(next_call, lambda gpu, result: results.update({taken[gpu].name: result}), lost, {"emit": emit})
        if given_up := [task.name for task in tasks if task.name not in results]:
            raise pool.giving_up(given_up, "The other searches are finished and kept.")
        return results

    def _measure_all(self, cases: list[Case], state: RunState, retrying: bool) -> None:
        kernels, served = of_kind("kernel", cases), of_kind("serving", cases)
        self._share_out([[case] for case in kernels] if retrying else by_weights(kernels), state, retrying)
        if served:
            self._pool.each(dict.fromkeys(self._pool.gpus, partial(_ask, LocalExecutor.stop_idle_workers)))
            # A node would read a server's address differently.
            running = [case for case in served if any(is_url(own.serving.server) for own in case.sides.values())]
            self._here.measure(running, state)
            started = [case for case in served if case not in running]
            self._share_out(self._here.servers.sharing_launches(started), state, retrying)

    def _share_out(self, assignments: list[GpuAssignment], state: RunState, retrying: bool) -> None:
        """Shares shrink as the queue does: large ones save starting workers, and small ones end together.

        In a retry a share is one assignment, so that a second loss points at nothing else.
        """
        pool, too_many_losses = self._pool, MOST_LOSSES if retrying else 1
        serving = any(own[0].kind == "serving" for own in assignments)

        def still_open(some: Iterable[GpuAssignment]) -> list[GpuAssignment]:
            trusted = ([c for c in own if len(pool.losses.get(c.name, ())) < too_many_losses] for own in some)
            return list(filter(None, ([case for case in own if state.missing(case.name)] for own in trusted)))

        waiting, taken = still_open(assignments), dict[AgentClient, list[GpuAssignment]]()

        def next_call(gpu: AgentClient) -> Call | None:
            # A server's times depend on its host's cores too, so a host measures one at a time.
            takers = pool.one_for_each_host() if serving else pool.gpus
            if not waiting or gpu not in takers:
                return None
            state.plan(case for share in (waiting, *taken.values()) for own in share for case in own)
            stride = len(waiting if retrying else takers)
            taken[gpu] = waiting[::stride]
            del waiting[::stride]
            cases = [case for own in taken[gpu] for case in own]
            header = state.run.header.model_copy(update={"cases": []})
            so_far = Run(header, {case.name: list(state.records(case.name)) for case in cases})
            rules = {case.name: state.rules[case.name] for case in cases}
            return partial(_measure, self._disk.cases(gpu, cases), so_far, rules, state.seconds_left, self._all_gpus)

        def returned(gpu: AgentClient, went_on: bool) -> None:
            left = still_open(taken.pop(gpu))
            waiting.extend(left if went_on else ())  # else the budget allows no more

        def lost(gpu: AgentClient) -> None:
            waiting[:0] = still_open(taken.pop(gpu))

        handlers = {"emit": lambda record: state.keep(_scrubbed(record)), "working_on": state.progress.working_on}
        pool.work(next_call, returned, lost, handlers)


def _scrubbed(record: Record) -> Record:
    """A node has taken out its own names, but does not know those of this machine."""
    for outcome in record.sides.values():
        outcome.reason, outcome.log = (text and scrub(text) for text in (outcome.reason, outcome.log))
        if outcome.loaded:
            outcome.loaded.files = {scrub(name): content for name, content in outcome.loaded.files.items()}
        outcome.tuned_file = outcome.tuned_file and scrub(outcome.tuned_file)
        outcome.kernel, outcome.declared = (text and scrub_paths(text) for text in (outcome.kernel, outcome.declared))
        outcome.notes = [scrub_paths(note) for note in outcome.notes]
        if served := outcome.serving:
            served.command = [scrub(word) for word in served.command]
            served.program = served.program and scrub(served.program)
            for reply in served.replies:
                reply.error = reply.error and scrub(reply.error)
    return record


def _prepare(cases: list[Case], agent: GpuAgent) -> None:
    agent.executor.prepare(cases, agent.say)


def _lock(agent: GpuAgent) -> int:
    """Returns the GPU's free bytes."""
    agent.executor.lock_gpus(agent.say)
    machine = agent.executor.machine
    return machine.free_bytes if machine and machine.first.gpu else 0


def _ask(method: Callable[[LocalExecutor], Any], agent: GpuAgent) -> Any:
    return method(agent.executor)


def _run(name: str, work: Work, cases: list[Case], seconds: float, agent: GpuAgent) -> Any:
    agent.under_way([name])
    return agent.executor.run([Task(name, cases, lambda: work)], seconds, agent.emit, agent)[name]


def _measure(
    cases: list[Case],
    run: Run,
    rules: dict[str, StoppingRule],
    seconds: float,
    all_gpus: dict[str, str],
    agent: GpuAgent,
) -> bool:
    def store(record: Record) -> None:
        run.add(record)
        agent.emit(record)

    cases = agent.executor.prepare(cases, lambda _: None)
    with variables_set(all_gpus if cases[0].kind == "serving" else {}):
        return agent.executor.measure_round(cases, RunState(run, store, rules, agent, seconds))
