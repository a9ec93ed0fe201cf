"""Keeps a hot GPU from slowing the next sample, by waiting. It changes none of the GPU's settings.

Some 60 ms of heavy load is enough for the power limit to lower the clock, which then takes a few tenths of a second to
come back. Resting for as long as each sample took keeps it up.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

from moebench.host.telemetry import Monitor, Reading, summarize
from moebench.results.records import Telemetry

T = TypeVar("T")
FULL_SPEED = 0.99  # of the highest clock seen
PATIENCE_SECONDS = 1.0
POLL_SECONDS = 0.01
# After shorter samples, the gaps between them are rest enough. Large batches draw the most power, so they rest sooner.
HEATING_SECONDS, LARGE_BATCH_HEATING_SECONDS = 0.012, 0.004
LARGE_BATCH = 2048  # tokens


class Pacer:
    def __init__(self, gpu: bool, monitor: Monitor | None) -> None:
        self._gpu, self._monitor = gpu, monitor
        self._top_mhz = (monitor.read().sm_mhz or 0) if monitor else 0
        self._readings: list[Reading] = []
        self._rest_until = 0.0
        self.next_case(LARGE_BATCH)

    def next_case(self, tokens: int) -> None:
        self._runs_hot = False
        self._heating_seconds = LARGE_BATCH_HEATING_SECONDS if tokens >= LARGE_BATCH else HEATING_SECONDS

    def take(self, sample: Callable[[], T]) -> T:
        time.sleep(max(0.0, self._rest_until - time.monotonic()))
        self._wait_for_full_speed()
        began = time.monotonic()
        taken = sample()
        busy = time.monotonic() - began
        if self._monitor:
            self._readings.append(self._read(self._monitor))
            self._runs_hot |= bool(self._readings[-1].throttled)
        if self._gpu and (self._runs_hot or busy > self._heating_seconds):
            self._rest_until = time.monotonic() + min(busy, PATIENCE_SECONDS)
        return taken

    def report(self, ours: Collection[int]) -> Telemetry | None:
        """Of the samples since the last report. `ours` are the ids of our own processes."""
        readings, self._readings = self._readings, []
        return summarize(readings, self._monitor.process_ids(), ours) if self._monitor and readings else None

    def _wait_for_full_speed(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._monitor and (reading := self._read(self._monitor)).throttled:
            if time.monotonic() > deadline:
                # This GPU stays slower. Say so, and take its clock as it is rather than wait before every sample.
                self._readings.append(reading)
                self._top_mhz = reading.sm_mhz or 0
                return
            time.sleep(POLL_SECONDS)

    def _read(self, monitor: Monitor) -> Reading:
        """A throttling flag outlasts its effect, so it counts only while the clock is down."""
        reading = monitor.read()
        self._top_mhz = max(self._top_mhz, reading.sm_mhz or 0)
        return reading if (reading.sm_mhz or 0) < FULL_SPEED * self._top_mhz else replace(reading, throttled=())
