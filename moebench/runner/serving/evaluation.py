"""Measures the accuracy of cases with `evaluate`.

Each side gets a launch for that alone, sized for the task, so the timed launches are the same with and without it.
That launch comes first: a case that has any timed record has its evaluations, which is all that --resume must know.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from urllib.parse import urlsplit

from moebench.common import grouped
from moebench.errors import InputError
from moebench.host.telemetry import Monitor
from moebench.results.accuracy import Evaluation
from moebench.results.records import TIMED_SIDES, Record
from moebench.runner.serving.capacity import USABLE_GPU, size_server
from moebench.runner.serving.lm_eval import INSTALL, Finished, LmEvalFailed, run_lm_eval
from moebench.runner.serving.plan import ServingPlan, plan_of
from moebench.runner.serving.server import NEWS_SECONDS, Server, StartProgress
from moebench.runner.session import CaseFailed
from moebench.runner.state import Progress, RunState
from moebench.scenario.case import Case, SideCase
from moebench.scenario.serving import task_of
from moebench.serving.launchers.base import Limits, Unavailable
from moebench.serving.lm_eval_main import Job
from moebench.serving.workload import Workload
from moebench.sides.origins import scrub_log
from moebench.sides.side import Side


@dataclass(frozen=True)
class _Wanted:
    """One case on one side."""

    case: str
    side: Side
    job: Job  # without its server
    plan: ServingPlan  # with requests as long as the task's longest


class Evaluator:
    def __init__(self, sides: list[Side], exit_stack: ExitStack) -> None:
        self._sides, self._exit_stack = [side for side in sides if side.name in TIMED_SIDES], exit_stack
        self._trials: dict[Job, Finished] = {}

    def prepare(self, cases: list[Case], say: Callable[[str], None]) -> None:
        """Runs each task without a server, so that its data is fetched and any mistake shows now."""
        for _, _, keys in self._evaluated(cases):
            self._trial(keys, say)

    def measure(self, cases: list[Case], state: RunState, monitor: Monitor | None) -> None:
        """Cases that would ask the same of the same server share one evaluation."""
        wanted = [
            self._wanted(name, side, keys, state.progress.say)
            for name, side, keys in self._evaluated(cases)
            if not any(side.name in record.evaluations for record in state.records(name))
        ]
        for alike in grouped(wanted, lambda each: (each.side.name, each.job, each.plan.server)).values():
            state.progress.under_way([each.case for each in alike])
            evaluation = _evaluate(alike[0], _limits(alike[0].plan, monitor, state.progress), state.progress)
            for each in alike:
                state.keep(Record(case=each.case, replicate=0, sides={}, evaluations={each.side.name: evaluation}))

    def _evaluated(self, cases: list[Case]) -> Iterator[tuple[str, Side, SideCase]]:
        for case in cases:
            for side in self._sides:
                if (keys := case.sides.get(side.name)) and keys.serving.evaluate and not keys.skip:
                    yield case.name, side, keys

    def _trial(self, keys: SideCase, say: Callable[[str], None]) -> tuple[Job, Finished]:
        job = Job(*task_of(str(keys.serving.evaluate), keys.folders["evaluate"]), keys.serving.endpoint == "chat")
        if job not in self._trials:
            if find_spec("lm_eval") is None:
                raise InputError(f"'evaluate' needs lm-eval, which is missing. {INSTALL}")
            say(f"Loading the task {keys.serving.evaluate} with lm-eval")
            try:
                self._trials[job] = run_lm_eval(job, {}, lambda _: None)
            except LmEvalFailed as error:
                raise InputError(f"cannot evaluate '{keys.serving.evaluate}': {error}") from None
        return job, self._trials[job]

    def _wanted(self, name: str, side: Side, keys: SideCase, say: Callable[[str], None]) -> _Wanted:
        """The case's own concurrency, since another batch size may reach other kernels. A token is a byte or more."""
        (job, trial), at_once = self._trial(keys, say), Workload(name, keys.serving).most_at_once
        spec = replace(keys.serving, prompts=None, image=None, system_tokens=0, concurrency=at_once)
        spec = replace(spec, input_tokens=trial.prompt_bytes, output_tokens=trial.reply_tokens)
        job = replace(job, concurrency=at_once, has_stop=spec.server != "builtin", timeout=spec.timeout)
        return _Wanted(
            name, side.for_replicate(0), job, plan_of(name, replace(keys, spec=spec), side, self._exit_stack)
        )


def _limits(plan: ServingPlan, monitor: Monitor | None, progress: Progress) -> Limits | None:
    """If they do not fit, the engine takes all that the GPU has."""
    if plan.server.is_url or (free := monitor.free_bytes() if monitor else None) is None:
        return None
    limits, footprint = size_server(plan.server, [plan.workload], progress.say)
    return limits if footprint and footprint.gpu <= USABLE_GPU * free else None


def _evaluate(wanted: _Wanted, limits: Limits | None, progress: Progress) -> Evaluation:
    title = f"{wanted.plan.workload.spec.evaluate} for {wanted.case} ({wanted.side.name})"
    progress.say(f"Evaluating {title}")
    try:
        with ExitStack() as exit_stack:
            server = Server(wanted.side, wanted.plan.server, limits, profiled=False, sleeps=False)
            exit_stack.callback(server.stop)
            server.wait_until_ready(wanted.job.timeout, StartProgress(progress.say))
            server.phase = "evaluation"
            return _ask(server, wanted.job, _Watch(server, wanted.job.timeout, title, progress))
    except (Unavailable, CaseFailed, LmEvalFailed) as failure:
        error = scrub_log(wanted.side, str(failure.outcome.reason if isinstance(failure, CaseFailed) else failure))
        progress.say(f"No accuracy on {title}: {error}")
        return Evaluation(error=error)


def _ask(server: Server, job: Job, watch: "_Watch") -> Evaluation:
    url, key = server.endpoint.url, server.endpoint.key
    variables = {"OPENAI_API_KEY": key or "", "no_proxy": str(urlsplit(url).hostname)}  # as the timed requests go
    job = replace(job, url=url, model=server.model, timeout=2 * job.timeout)  # the watch gives up first
    try:
        return Evaluation(scores=run_lm_eval(job, variables, watch).scores)
    except LmEvalFailed:
        if reason := server.exit_reason():
            raise server.failure("crashed", reason) from None
        raise


class _Watch:
    """A task may take hours, so the time limit is on each answer, from lm-eval's first request on."""

    def __init__(self, server: Server, timeout: float, title: str, progress: Progress) -> None:
        self._server, self._timeout, self._title, self._progress = server, timeout, title, progress
        self._answered, self._answered_at, self._told_at = "", time.monotonic(), time.monotonic()

    def __call__(self, answered: str) -> None:
        if reason := self._server.exit_reason(0):
            raise self._server.failure("crashed", reason)
        if answered != self._answered:
            self._answered, self._answered_at = answered, time.monotonic()
            self._progress.working_on(news := f"{self._title}: {answered} answered")
            if self._answered_at - self._told_at > NEWS_SECONDS:
                self._told_at = self._answered_at
                self._progress.say(news)
        elif answered and time.monotonic() - self._answered_at > self._timeout:
            raise LmEvalFailed(f"lm-eval got no answer within {self._timeout:g} s (the key `timeout`)")
