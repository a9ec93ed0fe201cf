"""Calls each candidate once on the PR's side, and sees which changed files it executes or loads. Nothing is timed."""

import json
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from moebench.auto.edits import Span
from moebench.common import grouped
from moebench.host.machine import Machine
from moebench.host.process import ManagedProcess
from moebench.host.scratch import scratch_folder
from moebench.results.records import Outcome
from moebench.runner.kernel.client import WeightsRequest, WorkerClient
from moebench.runner.kernel.process import WorkerProcess
from moebench.runner.kernel.sizing import trial_spec
from moebench.runner.session import CaseFailed, ParallelPool
from moebench.scenario.case import SideCase
from moebench.sides.side import Side
from moebench.worker.reach import REACHED, WATCHED


@dataclass
class Probed:
    """One backend in one format. Its batch sizes are tried from the smallest, up to the first that reaches a change."""

    backend: str
    format: str
    tokens: list[int]
    outcome: Outcome  # of the last that was tried
    last_tokens: int = 0
    failed_at: int | None = None  # the first batch size that was wrong, crashed or hung
    executed: set[str] = field(default_factory=set)  # the files whose changed lines ran
    loaded: set[str] = field(default_factory=set)  # by its worker, in any format


class _Wrapped(ManagedProcess):
    wrapper: tuple[str, str]

    def __init__(self, command: Sequence[str], *others: Any, **options: Any) -> None:
        super().__init__([command[0], *self.wrapper, *command[1:]], *others, **options)


class _TracedWorker(WorkerProcess, _Wrapped):
    """A worker whose command goes through `worker/reach.py`."""

    def __init__(self, folder: Path, side: Side) -> None:
        self.wrapper = str(side.harness / "worker" / "reach.py"), str(folder)
        super().__init__(side)


class _Prober:
    """Of one backend."""

    def __init__(self, side: Side, cases: list[SideCase], watched: Mapping[str, list[Span]], machine: Machine) -> None:
        self._cases, self._machine, self._folder = cases, machine, scratch_folder()
        self._paths = {os.path.realpath(side.root / path): path for path in watched}
        (self._folder / WATCHED).write_text(json.dumps({real: watched[path] for real, path in self._paths.items()}))
        (self._folder / REACHED).touch()
        self.worker = WorkerClient(side, side.backend_of(cases[0]), machine, True, partial(_TracedWorker, self._folder))
        self.results: list[Probed] = []

    def run(self) -> None:
        loaded: set[str] = set()
        for format, own in grouped(self._cases, lambda case: case.kernel.format).items():
            tokens = sorted({case.kernel.tokens for case in own})
            result = Probed(own[0].kernel.backend, format, tokens, Outcome(status="skipped"), loaded=loaded)
            self.results.append(result)
            for case, outcome in self._calls(own):
                result.outcome, result.last_tokens, result.executed = outcome, case.kernel.tokens, self._executed()
                loaded |= {name.partition(":")[2] for name in (outcome.loaded.files if outcome.loaded else ())}
                if outcome.status not in ("ok", "skipped") and result.failed_at is None:
                    result.failed_at = case.kernel.tokens
                if outcome.phase == "import":  # every format would fail alike
                    return
                if result.executed:
                    break

    def _calls(self, cases: list[SideCase]) -> Iterator[tuple[SideCase, Outcome]]:
        for layer in grouped(cases, lambda case: replace(case.kernel, tokens=0)).values():
            specs = [replace(trial_spec(case, self._machine), timing="eager", draws=1) for case in layer]
            for case, spec in zip(layer, specs, strict=True):
                try:
                    if not self.worker.begin(spec.timeout) and self.worker.pid:
                        os.kill(self.worker.pid, signal.SIGUSR2)
                    self.worker.load(WeightsRequest(max(specs, key=lambda spec: spec.tokens), copies=1))
                    self.worker.prepare(spec, None, thorough=True)
                    outcome = self.worker.finish(soak=False)
                except CaseFailed as failure:
                    outcome = failure.outcome
                yield case, outcome

    def _executed(self) -> set[str]:
        """Since the last time that this was asked."""
        file = self._folder / REACHED
        names = set(file.read_bytes().split(b"\0")) - {b""}
        os.truncate(file, 0)
        return {self._paths[os.fsdecode(name)] for name in names}


def probe(side: Side, cases: list[SideCase], watched: Mapping[str, list[Span]], machine: Machine) -> list[Probed]:
    """`watched` has the changed lines, by their file's path in the repository."""
    by_backend = grouped(cases, lambda case: case.kernel.backend).values()
    if not by_backend:
        return []
    probers = {each.worker: each for each in (_Prober(side, own, watched, machine) for own in by_backend)}
    with ParallelPool(probers) as pool:
        pool.each(probers, lambda worker: probers[worker].run())
    return [result for prober in probers.values() for result in prober.results]
