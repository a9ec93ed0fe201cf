"""Takes one sample of a replay's duration."""

import statistics
import time

import torch

from moebench.layer.replay import GraphReplay, Replay, leave_default_stream

GPU_SAMPLE_SECONDS = 0.002
CPU_SAMPLE_SECONDS = 0.005
MOST_REPLAYS = 16
LEAD_IN = 6  # evictions queued first, so that the host is ahead of the GPU when the clock starts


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
        self._events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(MOST_REPLAYS)]

    def sample(self, replay: Replay, expected_seconds: float) -> float:
        events = self._events[: _replays(GPU_SAMPLE_SECONDS, expected_seconds)]
        for _ in range(LEAD_IN):
            self._evict()
        for start, end in events:
            self._evict()
            if not isinstance(replay, GraphReplay):
                torch.cuda.synchronize()  # eager timing is meant to include the host, so it gets no head start
            start.record()
            replay.run()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def _evict(self) -> None:
        self._filler.sum()  # a read, which leaves no dirty lines for the timed kernel to write back


def _replays(sample_seconds: float, replay_seconds: float) -> int:
    return max(1, min(MOST_REPLAYS, round(sample_seconds / max(replay_seconds, 1e-9))))
