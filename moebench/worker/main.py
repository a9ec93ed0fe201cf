"""The worker's loop: one JSON request a line in, phase notices and one reply out."""

import atexit
import dis
import gc
import hashlib
import importlib
import json
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import torch

from moebench.backends import locate
from moebench.backends.base import Builder
from moebench.backends.tuned import content_hash
from moebench.specs import TrialSpec
from moebench.worker import device
from moebench.worker.check import WrongResult
from moebench.worker.group import LoadedWeights
from moebench.worker.importing import without_collection
from moebench.worker.limits import tile_limits
from moebench.worker.memory import allocated_bytes, release_idle_memory
from moebench.worker.provenance import Provenance, use_own_neighbours, watch_backend
from moebench.worker.replay import leave_default_stream
from moebench.worker.timing import Clock, GpuClock
from moebench.worker.trial import Trial

Message = dict[str, Any]
MOST_RECOMPILES = 4096
# torch adds the same paragraph of advice to every device error. The log keeps it.
_DEVICE_ADVICE = re.compile(r"\n(?:Search for `(?:cuda|hip)Error|(?:CUDA|HIP) kernel errors might be).*", re.DOTALL)


def serve(requests: int, replies: int) -> None:
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    torch.set_grad_enabled(False)
    worker = Worker(os.fdopen(replies, "w"))
    for line in os.fdopen(requests):
        worker.answer(json.loads(line))
    atexit._run_exitfuncs()
    os._exit(0)  # taking an engine's modules apart would keep the next workers waiting for seconds


class Worker:
    """Each public method below `answer` is a request."""

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._phase = "import"
        self._provenance: Provenance | None = None
        self._group: LoadedWeights | None = None
        self._trial: Trial | None = None

    def answer(self, request: Message) -> None:
        try:
            message = {"reply": getattr(self, request.pop("do"))(**request) or {}}
        except BaseException as error:  # code under test may even call sys.exit
            message = {"failure": self._failure(error)}
        sys.stdout.flush()
        self._send(message)

    def describe(self) -> Message:
        return device.describe()

    def free_memory(self) -> Message:
        return {"bytes": device.free_bytes(), "unified": device.has_unified_memory()}

    def spin_rate(self, seconds: float) -> Message:
        return {"cycles_per_second": device.measure_spin_rate(seconds)}

    def roofline(self) -> Message:
        roofline = device.measure_roofline()
        release_idle_memory()
        return roofline

    def open(self, backend: str, watch: bool, repository: str | None, changed: list[str]) -> None:
        """Imports the backend. With `watch`, later replies say what was loaded."""
        info, variant = locate(backend)
        self._clock = GpuClock(device.cache_bytes()) if torch.cuda.is_available() else Clock()
        if self._clock.device == "cuda":
            # The reference's first matrix product allocates a workspace, which must not count as the backend's.
            torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
        self._harness_bytes = allocated_bytes()
        if watch:
            self._provenance = watch_backend(backend, repository, changed)
        use_own_neighbours(backend, repository)
        with without_collection():
            self._build: Builder = importlib.import_module(info.module).load(variant)
        if self._clock.device == "cuda":
            leave_default_stream()

    def load(self, spec: Message, copies: int, second_layer: bool) -> None:
        self.unload()
        self._enter("load")
        if self._provenance:
            self._provenance.reference_files.add(spec.get("variant_file"))
        self._group = LoadedWeights(
            self._build, TrialSpec(**spec), copies, self._clock.device, self._enter, second_layer
        )
        self._clock.synchronize()
        release_idle_memory()

    def unload(self) -> None:
        self._trial = None
        if self._group:
            self._group.close()
            self._group = None
            gc.collect()
            release_idle_memory()

    def compile(self, spec: Message) -> None:
        self.first_call(spec)
        self._trial = None

    def name_table(self) -> Message:
        assert self._group
        return {"name": self._group.layers[0].table_name()}

    def use_tables(self, variable: str, folder: str | None) -> None:
        """Points the backend's own variable at a folder, so that a candidate is read just as a finished file is."""
        assert self._group
        self._trial = None
        os.environ.pop(variable, None)
        os.environ.update({variable: folder} if folder else {})
        for layer in self._group.layers:
            layer.reread_table()

    def survey(self, sizes: list[int], limit: int) -> Message:
        assert self._group
        found = asdict(self._group.layers[0].survey(self._group.experts, sizes, limit))
        release_idle_memory()
        code = hashlib.sha256(b"".join(file.read_bytes() for file in found.pop("sources"))).hexdigest()[:16]
        return found | {"code": code, **tile_limits()}

    def first_call(self, spec: Message) -> Message:
        trial = self._start(spec)
        trial.first_call()
        return trial.facts

    def check(self, reference_cache: str | None, thorough: bool, is_base: bool = False) -> Message:
        trial, cache = self._trial, Path(reference_cache) if reference_cache else None
        assert trial
        if thorough:
            trial.check_eagerly(cache, is_base)
        else:
            trial.rehearse(cache)
        return trial.facts

    def capture(self) -> None:
        assert self._trial
        self._enter("capture" if self._trial.spec.timing == "graph" else "eager")
        self._trial.capture()

    def sample(self) -> Message:
        assert self._trial
        return {"time_us": self._trial.sample()}

    def profile(self, step: str) -> None:
        trial = self._trial
        assert trial
        {"start": trial.start_profiler, "run": trial.profile, "stop": trial.stop_profiler}[step]()

    def check_untimed(self, passed: Sequence[int] = ()) -> None:
        assert self._trial
        self._trial.check_untimed(passed)

    def finish(self, soak: bool, reference_cache: str | None = None) -> Message:
        assert self._trial
        if self._trial.spec.tokens:
            self._trial.check_again(Path(reference_cache) if reference_cache else None)
        if soak:
            self._trial.soak()
        facts = self._facts()
        self._trial = None
        release_idle_memory()
        return facts

    def _start(self, spec: Message) -> Trial:
        assert self._group
        self._trial = None
        self._enter("eager")
        if spec["timing"] == "graph" and self._clock.device == "cpu":
            raise NotImplementedError("timing: graph needs a GPU")
        if dynamo := sys.modules.get("torch._dynamo.config"):
            # Past 8 variants, which 4 batch sizes reach here, torch.compile would silently run its function uncompiled.
            for limit in ("recompile_limit", "accumulated_recompile_limit"):
                setattr(dynamo, limit, max(getattr(dynamo, limit), MOST_RECOMPILES))
        self._trial = Trial(self._group, TrialSpec(**spec), self._clock, self._harness_bytes)
        return self._trial

    def _facts(self) -> Message:
        facts = self._trial.facts | self._trial.tally() if self._trial else {}
        if self._provenance:
            facts["loaded"] = self._provenance.report()
            for file in self._trial.tuned_files if self._trial else ():  # which may lie outside the watched folders
                with suppress(OSError):
                    facts["loaded"]["data"][str(Path(file).resolve())] = content_hash(Path(file))
        return facts

    def _failure(self, error: BaseException) -> Message:
        failure = self._facts() | {"phase": self._phase}
        if isinstance(error, WrongResult):
            return failure | {"status": "wrong", "reason": str(error), "error": error.error}
        if is_refusal(error) and not (self._trial and self._trial.has_run):
            return failure | {"status": "skipped", "reason": str(error) or "not supported", "error": None}
        traceback.print_exception(error)
        reason = " ".join(_DEVICE_ADVICE.sub("", f"{type(error).__name__}: {error}").split())
        # A failed capture leaves the allocator half-way through it, and a device fault lasts as long as the process.
        spoiled = self._phase == "capture" or not _device_answers()
        return failure | {"status": "crashed", "reason": reason.removesuffix(":"), "error": None, "spoiled": spoiled}

    def _enter(self, phase: str) -> None:
        """Tells the controller too, which must know the phase if this process dies."""
        if phase != self._phase:
            self._phase = phase
            self._send({"phase": phase})

    def _send(self, message: Message) -> None:
        self._replies.write(json.dumps(message, default=str) + "\n")
        self._replies.flush()


def is_refusal(error: BaseException) -> bool:
    """A NotImplementedError that someone raised on purpose. torch's operators raise it too, for a wrong dtype."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    by_statement = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, NotImplementedError) and by_statement


def _device_answers() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
