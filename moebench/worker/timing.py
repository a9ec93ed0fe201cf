"""Takes one sample of a replay's duration."""

import math
from statistics import median
from time import perf_counter  # bound before the code under test could replace it

import torch

from moebench.worker.device import measure_spin_rate
from moebench.worker.replay import GraphReplay, Replay, leave_default_stream

GPU_SAMPLE_SECONDS = 0.002
CPU_SAMPLE_SECONDS = 0.005
MOST_REPLAYS = 16
LEAD_IN_SECONDS, LEAD_IN_DOUBLINGS = 0.0005, 8
NVIDIA_SPIN_RATE = 2e9  # it counts the SM's clock there, which is near enough to this on every card
Events = list[tuple[torch.cuda.Event, torch.cuda.Event]]


class Clock:
    """The host's clock, for machines without a GPU."""

    device = "cpu"

    def sample(self, replay: Replay, expected_seconds: float) -> float:
        """Seconds per replay: the median of as many as fill a sample."""
        durations = []
        for _ in range(_replays(CPU_SAMPLE_SECONDS, expected_seconds)):
            replay.renew_inputs()
            start = perf_counter()
            replay.run()
            durations.append(perf_counter() - start)
        return median(durations)

    def synchronize(self) -> None:
        pass

    def hold(self) -> None:
        """Delays what is queued next, so that work on a stream that does not wait for ours comes out wrong."""


class GpuClock(Clock):
    """Device events around each replay. Every replay starts with nothing of its own in the last-level cache."""

    device = "cuda"

    def __init__(self, cache_bytes: int) -> None:
        leave_default_stream()
        self._lead_ins = lead_in_cycles()
        self._filler = torch.zeros(3 * cache_bytes // 4, dtype=torch.float32, device="cuda")
        self._events: Events = [(_Event(enable_timing=True), _Event(enable_timing=True)) for _ in range(MOST_REPLAYS)]

    def sample(self, replay: Replay, expected_seconds: float) -> float:
        events = self._events[: _replays(GPU_SAMPLE_SECONDS, expected_seconds)]
        counted = self._queue_graph(replay, events) if isinstance(replay, GraphReplay) else self._call(replay, events)
        torch.cuda.synchronize()
        return float(median(start.elapsed_time(end) for start, end in counted)) / 1e3

    def _queue_graph(self, replay: Replay, events: Events) -> Events:
        """Returns the replays that were queued before their clock started: any other would count the host's delay.

        The GPU spins first, to give the host a head start, and for longer if that was not enough.
        """
        for cycles in self._lead_ins:
            torch.cuda._sleep(cycles)
            in_time = []
            for start, end in events:
                self._make_cold(replay)
                start.record()
                replay.run()
                end.record()
                in_time += [] if start.query() else [(start, end)]
            if in_time:
                return in_time
        return events  # a graph too large to queue at once

    def _call(self, replay: Replay, events: Events) -> Events:
        """Eager timing is meant to include the host, so it gets no head start."""
        for start, end in events:
            self._make_cold(replay)
            torch.cuda.synchronize()
            start.record()
            replay.run()
            end.record()
        return events

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def hold(self) -> None:
        torch.cuda._sleep(self._lead_ins[1])

    def _make_cold(self, replay: Replay) -> None:
        replay.renew_inputs()
        self._filler.sum()  # a read, which leaves no dirty lines for the timed kernel to write back


class _Event(torch.cuda.Event):
    """With the methods that torch had before the code under test was imported."""

    record, query, elapsed_time = torch.cuda.Event.record, torch.cuda.Event.query, torch.cuda.Event.elapsed_time


def lead_in_cycles() -> list[int]:
    """Ever longer spins. Some AMD GPUs count a 100 MHz timer in place of their clock."""
    rate = measure_spin_rate(0.01) if torch.version.hip else NVIDIA_SPIN_RATE
    first = round(math.log2(LEAD_IN_SECONDS * rate))
    return [2**power for power in range(first, first + LEAD_IN_DOUBLINGS)]


def _replays(sample_seconds: float, replay_seconds: float) -> int:
    return max(1, min(MOST_REPLAYS, round(sample_seconds / max(replay_seconds, 1e-9))))
