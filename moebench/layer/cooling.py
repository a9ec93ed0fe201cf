"""Keeps a hot case from slowing the next sample, without touching the GPU's settings."""

import statistics
import time
from collections import deque

import torch

from moebench.layer.replay import GraphReplay

TOLERANCE = 1.01
PATIENCE_SECONDS = 1.0


class Cooling:
    """Times a chain of tiny launches, whose duration follows the GPU's clock on every vendor's card."""

    def __init__(self) -> None:
        cell = torch.zeros(1, device="cuda")
        cell.add_(1)
        self._chain = GraphReplay(lambda: [cell.add_(1) for _ in range(64)])
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        # The usual speed is a median of recent readings, so a GPU that stays slower is soon accepted as it is.
        self._recent: deque[float] = deque(maxlen=15)

    def wait(self) -> bool:
        """Whether the GPU got back to its usual speed in time."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (duration := self.probe()) > TOLERANCE * statistics.median(self._recent or [duration]):
            if time.monotonic() > deadline:
                self._recent.append(duration)
                return False
            time.sleep(0.005)
        self._recent.append(duration)
        return True

    def probe(self) -> float:
        start, end = self._events
        self._chain.run()  # keeps the GPU busy while the host queues the rest
        start.record()
        self._chain.run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))
