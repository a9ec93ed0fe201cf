"""What one call launches: kernels on a GPU, top-level operators on a CPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.profiler import profile

from moebench.common import LONGEST_LAUNCH_NAME, Span, own_times
from moebench.worker.replay import Replay


def list_launches(replay: Replay, calls: int, gpu: bool) -> list[dict[str, Any]]:
    """Per call, in order of first appearance."""
    with profile(use_device="cuda" if gpu else None, use_cpu=not gpu, use_kineto=True) as trace:
        replay.run()
        if gpu:
            torch.cuda.synchronize()
    assert trace.kineto_results is not None
    events = [
        event for event in trace.kineto_results.events() if event.device_type().name == ("CUDA" if gpu else "CPU")
    ]
    spans = [(event.start_ns(), event.start_ns() + event.duration_ns(), event.name()) for event in events]
    return summarize(spans, calls, skip_nested=not gpu)


def summarize(spans: Iterable[Span], calls: int, skip_nested: bool) -> list[dict[str, Any]]:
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
