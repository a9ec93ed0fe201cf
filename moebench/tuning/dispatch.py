"""Hands targets to an executor. One target's search stays on one GPU, and only the controller writes the journal."""

from functools import lru_cache, partial

from moebench.runner.executor import Emit, Executor, Task, Work
from moebench.runner.local import LocalExecutor
from moebench.runner.state import Progress
from moebench.scenario.case import Case
from moebench.tuning.candidates import CandidateRunner
from moebench.tuning.entries import Entry, Log, Tuned
from moebench.tuning.folder import Journal
from moebench.tuning.search import not_tuned, search_target
from moebench.tuning.target import Target, targets_of


def search_all(
    executor: Executor, targets: list[Target], journal: Journal, seconds: float, progress: Progress
) -> dict[str, Tuned]:
    """A resumed search waits for the GPU that it ran on."""

    def work(target: Target) -> Work:
        return partial(_search, target.name, target.from_scratch, journal.of(target.name))

    gpus = {entry.target: entry.card for entry in journal.entries}
    tasks = [Task(target.name, target.cases, partial(work, target), gpus.get(target.name)) for target in targets]
    return executor.run(tasks, seconds, journal.add, progress)


def _search(
    name: str,
    from_scratch: bool,
    entries: list[Entry],
    executor: LocalExecutor,
    cases: list[Case],
    seconds: float,
    emit: Emit,
    progress: Progress,
) -> Tuned:
    """The target is made again from its cases, since a checkpoint's folder is only known beside the GPU."""
    if not (local := targets_of(cases, from_scratch)):
        return not_tuned(name, f"skipped: {cases[0].sides[executor.sides[0].name].skip}")
    return search_target(_runner_at(executor), local[0], Log(entries, emit, executor.gpu_id), seconds, progress.say)


@lru_cache(maxsize=1)
def _runner_at(executor: LocalExecutor) -> CandidateRunner:
    assert executor.machine
    executor.exit_stack.callback(_runner_at.cache_clear)
    return CandidateRunner(executor.sides[0], executor.machine, executor.exit_stack)
