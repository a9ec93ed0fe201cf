"""A whole `run` or `ab`: from scenarios and sides to a stored run."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from moebench.backends import locate
from moebench.errors import InputError
from moebench.host.cache import digest
from moebench.host.machine import may_have_gpu
from moebench.privacy import scrub
from moebench.results import store
from moebench.results.records import Header
from moebench.runner.executor import Executor, Placement
from moebench.runner.local import LocalExecutor
from moebench.runner.request import RunRequest
from moebench.runner.resume import check_resumable
from moebench.runner.state import Progress, RunState, StoppingRule
from moebench.scenario.case import Case, of_kind
from moebench.sides.side import Side, sources_in

OpenExecutor = Callable[[Placement, list[Side], list[Case], ExitStack, Callable[[str], None]], Executor]


def dry_run(request: RunRequest, sides: list[Side]) -> store.Run:
    with ExitStack() as exit_stack:
        executor, gpu = LocalExecutor(sides[:1], exit_stack), may_have_gpu() or bool(request.placement.ray)
        if gpu and not request.placement.ray:
            executor.survey(request.cases(gpu))
    cases = request.cases(executor.machine.first.gpu if executor.machine else gpu)
    return store.Run(request.header(cases, [side.record for side in sides]))


def execute(
    request: RunRequest,
    sides: list[Side],
    choose_folder: Callable[[], Path],
    open_executor: OpenExecutor,
    stopping_rules: Callable[[Header], Mapping[str, StoppingRule]],
    progress: Progress,
    continued: Header | None = None,
) -> tuple[Path, store.Run]:
    """`continued` is the header of the run that the chosen folder holds, if it is to be resumed."""
    began = time.monotonic()
    with ExitStack() as exit_stack:
        like = {side.name: side.environment for side in continued.sides if side.environment} if continued else None
        placement = replace(request.placement, like=like)
        executor = open_executor(placement, sides, request.possible_cases(), exit_stack, progress.say)
        found = executor.environments
        cases = request.cases(any(own.gpu for own in found.values()) if found else may_have_gpu())
        cases = executor.prepare(cases, progress.say)
        kernel_cases = of_kind("kernel", cases)
        for side in sides:
            side.record.environment = found.get(side.name)
            kernels = _kernel_digest(side, kernel_cases)
            side.record.tree, side.record.setup = side.record.tree or kernels, digest(side.record.setup, kernels)
            side.record.interpreter = digest(str(Path(side.python).parent))
        header = request.header(cases, [side.record for side in sides])
        if (start := sides[0].own(Path.cwd().resolve())) and start != sides[0].root:
            header.folder = scrub(str(start.relative_to(sides[0].root)))
        began -= time.monotonic()  # waiting for the GPUs is no part of the budget
        executor.lock_gpus(progress.say)
        began += time.monotonic()
        folder = choose_folder()
        if kernel_cases and not store.is_run(folder):
            header.roofline = executor.roofline()
        recorder = exit_stack.enter_context(store.recording(folder, header))
        if not continued and recorder.run.header.model_dump_json() != header.model_dump_json():
            raise InputError(f"another moebench made a run in {folder} meanwhile. Name another folder with --out.")
        check_resumable(folder, recorder.run.header, header)
        recorder.allow_more_time(header)
        progress.say(f"Recording to {folder}")
        seconds = (request.budget_seconds or math.inf) - (time.monotonic() - began)
        rules = stopping_rules(recorder.run.header)
        state = RunState(recorder.run, recorder.append, rules, progress, seconds)
        state.retry_timeouts()
        executor.measure(cases, state)
        return folder, recorder.run


def _kernel_digest(side: Side, cases: list[Case]) -> str:
    """Covers the kernels that git does not."""
    backends = {side.backend_of(case.sides[side.name]) for case in cases if side.name in case.sides}
    files = [Path(backend.rpartition(":")[0]) for backend in sorted(backends)]
    for folder in filter(None, (locate(backend)[0].harness_folder for backend in backends)):
        files += sources_in(side.harness / folder)
    return digest([file.read_bytes() for file in files if file.is_file()])
