"""What one call launches: kernels on a GPU, top-level operators on a CPU."""

from typing import Any

import torch
from torch.autograd.profiler import profile

from moebench.layer.replay import Replay

LONGEST_NAME = 200  # C++ template names run to thousands of characters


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


def summarize(spans: list[tuple[int, int, str]], calls: int, skip_nested: bool) -> list[dict[str, Any]]:
    """A launch may start early and wait for the one before it, so each counts from that one's end."""
    totals: dict[str, list[float]] = {}
    busy_until = 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if skip_nested and end <= busy_until:
            continue
        total = totals.setdefault(name[:LONGEST_NAME], [0, 0])
        total[0] += 1
        total[1] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return [
        {"name": name, "count": count / calls, "time_us": round(nanoseconds / calls / 1e3, 3)}
        for name, (count, nanoseconds) in totals.items()
    ]
