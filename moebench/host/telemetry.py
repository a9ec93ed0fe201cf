"""Reads the GPU's clocks, throttling and users from its vendor's library. Nothing here changes a setting."""

import importlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from moebench.host.machine import Machine
from moebench.results.records import Telemetry

T = TypeVar("T")
_NVIDIA_THROTTLING = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
# From the MI300 on, AMD counts the time spent under each limit in place of a flag.
_AMD_RESIDENCIES = {
    "ppt_residency_acc": "power cap",
    "prochot_residency_acc": "hardware slowdown",
    "socket_thm_residency_acc": "heat",
    "vr_thm_residency_acc": "heat",
    "hbm_thm_residency_acc": "heat",
}


@dataclass(frozen=True)
class Reading:
    sm_mhz: int | None
    memory_mhz: int | None
    temperature_c: int | None
    throttled: tuple[str, ...]


class Monitor(Protocol):
    def driver(self) -> str | None: ...
    def read(self) -> Reading: ...
    def process_ids(self) -> list[int] | None: ...
    def free_bytes(self) -> int | None: ...

    def bytes_of(self, pids: Collection[int]) -> int | None:
        """None in a container, where the driver knows processes by other ids."""


class NvidiaMonitor:
    def __init__(self, machine: Machine) -> None:
        self._nvml = importlib.import_module("pynvml")
        self._nvml.nvmlInit()
        self._device = self._nvml.nvmlDeviceGetHandleByPciBusId(machine.bus_id)

    def driver(self) -> str | None:
        return _optional(self._nvml.nvmlSystemGetDriverVersion)

    def read(self) -> Reading:
        nvml, device = self._nvml, self._device
        reasons = _optional(lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(device)) or 0
        return Reading(
            _optional(lambda: nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM)),
            _optional(lambda: nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_MEM)),
            _optional(lambda: nvml.nvmlDeviceGetTemperature(device, nvml.NVML_TEMPERATURE_GPU)),
            tuple(name for bit, name in _NVIDIA_THROTTLING.items() if reasons & bit),
        )

    def process_ids(self) -> list[int] | None:
        return _optional(lambda: [user.pid for user in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._device)])

    def free_bytes(self) -> int | None:
        return _optional(lambda: int(self._nvml.nvmlDeviceGetMemoryInfo(self._device).free))

    def bytes_of(self, pids: Collection[int]) -> int | None:
        users = _optional(lambda: self._nvml.nvmlDeviceGetComputeRunningProcesses(self._device)) or []
        return sum(user.usedGpuMemory or 0 for user in users if user.pid in pids) or None


class AmdMonitor:
    """amdsmi comes with ROCm and must match it, so it is used where present and never installed."""

    def __init__(self, machine: Machine) -> None:
        self._smi = smi = importlib.import_module("amdsmi")
        smi.amdsmi_init()
        devices = smi.amdsmi_get_processor_handles()
        self._device = next(device for device in devices if smi.amdsmi_get_gpu_device_bdf(device) == machine.bus_id)
        self._counters: dict[str, int] = {}
        self._limits: tuple[str, ...] = ()

    def driver(self) -> str | None:
        return _optional(lambda: str(self._smi.amdsmi_get_gpu_driver_info(self._device)["driver_version"]))

    def read(self) -> Reading:
        metrics: dict[str, Any] = _optional(lambda: self._smi.amdsmi_get_gpu_metrics_info(self._device)) or {}
        known = {key: value for key, value in metrics.items() if isinstance(value, int)}  # the rest are "N/A"
        throttled = self._limits_met(known) or (("power or heat",) if known.get("throttle_status") else ())
        clocks = known.get("current_gfxclk"), known.get("current_uclk")
        return Reading(*clocks, known.get("temperature_hotspot"), throttled)

    def _limits_met(self, metrics: dict[str, int]) -> tuple[str, ...]:
        """Between the firmware's last two updates. amdsmi_get_violation_status would sleep for 100 ms to tell."""
        counters = {key: metrics[key] for key in ("accumulation_counter", *_AMD_RESIDENCIES) if key in metrics}
        if counters != self._counters:
            grown = (key for key, before in self._counters.items() if counters.get(key, 0) > before)
            self._limits = tuple(sorted({_AMD_RESIDENCIES[key] for key in grown if key in _AMD_RESIDENCIES}))
            self._counters = counters
        return self._limits

    def process_ids(self) -> list[int] | None:
        return _optional(lambda: [user["pid"] for user in self._smi.amdsmi_get_gpu_process_list(self._device)])

    def free_bytes(self) -> int | None:
        usage = _optional(lambda: self._smi.amdsmi_get_gpu_vram_usage(self._device))  # in MiB
        return int(usage["vram_total"] - usage["vram_used"]) * 2**20 if usage else None

    def bytes_of(self, pids: Collection[int]) -> int | None:
        users = _optional(lambda: self._smi.amdsmi_get_gpu_process_list(self._device)) or []
        return _optional(lambda: sum(user["memory_usage"]["vram_mem"] for user in users if user["pid"] in pids)) or None


def open_monitor(machine: Machine) -> Monitor | None:
    if machine.first.gpu:
        vendor = AmdMonitor if (machine.first.platform or "").startswith("ROCm") else NvidiaMonitor
        with suppress(Exception):  # each library has its own errors, and a run is still useful without it
            return vendor(machine)
    return None


def summarize(readings: Sequence[Reading], users: list[int] | None, ours: Collection[int]) -> Telemetry:
    """`users` and `ours` are process ids."""
    clocks = [reading.sm_mhz for reading in readings if reading.sm_mhz]
    return Telemetry(
        sm_mhz=(min(clocks), max(clocks)) if clocks else None,
        memory_mhz=min((reading.memory_mhz for reading in readings if reading.memory_mhz), default=None),
        temperature_c=max((reading.temperature_c for reading in readings if reading.temperature_c), default=None),
        throttled=sorted({reason for reading in readings for reason in reading.throttled}),
        other_processes=None if users is None else _count_others(users, ours),
    )


def _count_others(users: list[int], ours: Collection[int]) -> int:
    """In a container the driver reports the host's ids, so only their number tells."""
    return len(set(users) - set(ours)) if set(users) >= set(ours) else max(0, len(users) - len(ours))


def _optional(query: Callable[[], T]) -> T | None:
    try:
        return query()
    except Exception:  # not every GPU or driver answers every query
        return None
