"""What one call launches: kernels on a GPU, top-level operators on a CPU."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from copy import copy
from itertools import groupby
from typing import Any

import torch
from torch.autograd.profiler import profile

from moebench.common import LONGEST_LAUNCH_NAME, Span, own_times
from moebench.worker.replay import Replay
from moebench.worker.stages import stages_of

LONGEST_ORDER = 64  # a loop over experts has no stages to tell apart by their place


class Profiler:
    """Starting and stopping take long and need no quiet, so they are steps apart from `run`."""

    def __init__(self, gpu: bool) -> None:
        self._gpu = gpu
        self._trace = profile(use_device="cuda" if gpu else None, use_cpu=not gpu, use_kineto=True)
        self._running = ExitStack()
        self._running.enter_context(self._trace)

    def run(self, replay: Replay) -> None:
        with self._running:  # a kernel that raises must not leave the profiler on
            if torch.version.hip:  # ROCm's profiler can drop a graph's launches, so the same calls are made eagerly
                Replay.run(copy(replay))  # a copy, since the graph must keep its own outputs
            else:
                replay.run()
            if self._gpu:
                torch.cuda.synchronize()
            self._running = self._running.pop_all()

    def stop(self, calls: int) -> dict[str, Any]:
        """Fields of an Outcome."""
        self._running.close()
        assert self._trace.kineto_results is not None
        device = "CUDA" if self._gpu else "CPU"
        events = (event for event in self._trace.kineto_results.events() if event.device_type().name == device)
        spans = [(event.start_ns(), event.start_ns() + event.duration_ns(), event.name()) for event in events]
        nested = not self._gpu
        return {"launches": summarize(spans, calls, nested), **summarize_stages(spans, calls, nested)}


def summarize_stages(spans: Iterable[Span], calls: int, skip_nested: bool) -> dict[str, Any]:
    launches = [(name, time) for name, time in own_times(spans) if time or not skip_nested]
    stages, totals = stages_of([name for name, _ in launches], calls), defaultdict[str, float](float)
    for stage, (_, nanoseconds) in zip(stages, launches, strict=True):
        totals[stage] += nanoseconds
    order = [stage for stage, _ in groupby(stages[: len(stages) // calls])]
    is_regular = len(order) <= LONGEST_ORDER and len(stages) % calls == 0 and {*order} == totals.keys()
    return {
        "stages_us": {stage: round(total / calls / 1e3, 3) for stage, total in totals.items()},
        "stage_order": order if is_regular else list(totals),
    }


def summarize(spans: Iterable[Span], calls: int, skip_nested: bool) -> list[dict[str, Any]]:
    """Per call, in order of first appearance."""
    totals: dict[str, list[float]] = {}
    for name, nanoseconds in own_times(spans):
        if nanoseconds or not skip_nested:
            total = totals.setdefault(name[:LONGEST_LAUNCH_NAME], [0, 0])
            total[0] += 1
            total[1] += nanoseconds
    return [
        {"name": name, "count": count / calls, "time_us": round(nanoseconds / calls / 1e3, 3)}
        for name, (count, nanoseconds) in totals.items()
    ]
