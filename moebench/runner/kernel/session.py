"""A worker as a session of the loop."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Semaphore

from moebench.host.machine import Machine
from moebench.results.records import TIMED_SIDES, Outcome, Sample
from moebench.results.serving import Profile
from moebench.runner.kernel.client import WorkerClient
from moebench.runner.kernel.grouping import BackendCases
from moebench.runner.kernel.sizing import second_layer_fits, trial_spec
from moebench.runner.session import CaseFailed
from moebench.scenario.case import Case
from moebench.sides.side import Side

# A share of the timeout. Sixteen workers make about 1,000 calls in all while they prepare, and those must fit in it.
QUICK_CALL = 1 / 2000


@dataclass(eq=False)
class KernelSession:
    worker: WorkerClient
    cases: BackendCases
    machine: Machine
    thorough: bool  # it serves a case's first replicate, which gets every check
    reference_cache: Path | None = None  # a folder through which workers share references
    known_failures: Mapping[str, Outcome] = field(default_factory=dict)  # by case; not waited for again
    loading: Mapping[str, Semaphore] = field(default_factory=dict)  # by case; how many workers may load at once

    @property
    def side(self) -> Side:
        return self.worker.side

    @property
    def _is_profiled(self) -> bool:
        return self._spec.tokens > 0 and self.side.name in TIMED_SIDES

    def start(self, case: Case) -> bool:
        own = case.sides[self.side.name]
        if own.skip:
            raise CaseFailed(Outcome(status="skipped", reason=own.skip))
        if case.name in self.known_failures:
            raise CaseFailed(self.known_failures[case.name])
        self._case, self._spec = case, trial_spec(own, self.machine)
        self._computes_reference = self.thorough  # the other sessions read it from the cache in `finish`
        return self.worker.begin(self._spec.timeout)

    def load(self) -> None:
        weights = self.cases.weights(self._case, self.side.name, self.machine)
        self._lacks_second_layer = not second_layer_fits(weights.largest, self.machine, len(self._case.sides))
        with self.loading.get(self._case.name, nullcontext()):
            self.worker.load(replace(weights, second_layer=self.thorough and not self._lacks_second_layer))

    def first_call(self) -> bool:
        self._computes_reference, began = True, time.monotonic()
        return not self.worker.first_call(self._spec) and time.monotonic() - began < QUICK_CALL * self._spec.timeout

    def prepare(self) -> bool:
        cache = self.reference_cache if self._computes_reference else None
        autotuned = self.worker.prepare(self._spec, cache, self.thorough)
        self.worker.distrust_weights()  # until `finish`, which is left out if the first replicate fails
        return autotuned

    def sample(self) -> Sample:
        return {"time_us": self.worker.sample()} if self._spec.tokens else {}

    def prepare_to_inspect(self) -> None:
        if self._is_profiled:
            self.worker.profile("start")

    def inspect(self) -> None:
        if self._is_profiled:
            self.worker.profile("run")

    def finish(self) -> Outcome:
        self.worker.trust_weights()
        if self._is_profiled:
            self.worker.profile("stop")
        if not (self.thorough and self._spec.tokens):
            return self.worker.finish(False, None if self._computes_reference else self.reference_cache)
        self.worker.check_untimed()
        outcome = self.worker.finish(soak=True)
        outcome.notes += ["not checked with a second layer, for lack of memory"] * self._lacks_second_layer
        return outcome

    def profiles(self) -> dict[str, Profile]:
        return {}

    def end_process(self) -> None:
        self.worker.end_process()

    def close(self, gently: bool) -> None:
        self.worker.close(gently)
