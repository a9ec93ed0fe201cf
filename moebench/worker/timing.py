"""Takes one sample of a replay's duration."""

import statistics
import time

import torch

from moebench.worker.replay import GraphReplay, Replay, leave_default_stream

GPU_SAMPLE_SECONDS = 0.002
CPU_SAMPLE_SECONDS = 0.005
MOST_REPLAYS = 16
LEAD_IN_CYCLES = tuple(2**power for power in range(20, 28))  # from about 0.5 ms
Events = list[tuple[torch.cuda.Event, torch.cuda.Event]]


class Clock:
    """The host's clock, for machines without a GPU."""

    device = "cpu"

    def sample(self, replay: Replay, expected_seconds: float) -> float:
        """Seconds per replay: the median of as many as fill a sample."""
        durations = []
        for _ in range(_replays(CPU_SAMPLE_SECONDS, expected_seconds)):
            start = time.perf_counter()
            replay.run()
            durations.append(time.perf_counter() - start)
        return statistics.median(durations)

    def synchronize(self) -> None:
        pass


class GpuClock(Clock):
    """Device events around each replay. Every replay starts with nothing of its own in the last-level cache."""

    device = "cuda"

    def __init__(self, cache_bytes: int) -> None:
        leave_default_stream()
        self._filler = torch.zeros(3 * cache_bytes // 4, dtype=torch.float32, device="cuda")
        self._events = [(_event(), _event()) for _ in range(MOST_REPLAYS)]

    def sample(self, replay: Replay, expected_seconds: float) -> float:
        events = self._events[: _replays(GPU_SAMPLE_SECONDS, expected_seconds)]
        counted = self._queue_graph(replay, events) if isinstance(replay, GraphReplay) else self._call(replay, events)
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in counted)) / 1e3

    def _queue_graph(self, replay: Replay, events: Events) -> Events:
        """Returns the replays that were queued before their clock started: any other would count the host's delay.

        The GPU spins first, to give the host a head start, and for longer if that was not enough.
        """
        for cycles in LEAD_IN_CYCLES:
            torch.cuda._sleep(cycles)
            in_time = []
            for start, end in events:
                self._evict()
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
            self._evict()
            torch.cuda.synchronize()
            start.record()
            replay.run()
            end.record()
        return events

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _evict(self) -> None:
        self._filler.sum()  # a read, which leaves no dirty lines for the timed kernel to write back


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def _replays(sample_seconds: float, replay_seconds: float) -> int:
    return max(1, min(MOST_REPLAYS, round(sample_seconds / max(replay_seconds, 1e-9))))
