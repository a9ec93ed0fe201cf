"""What this interpreter runs on, and the roofline measured there."""

import importlib
import platform
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

AMD_CACHE_BYTES = 256 * 2**20  # the largest Infinity Cache; torch reports only the much smaller L2 in front of it


def cache_bytes() -> int:
    level_2 = int(torch.cuda.get_device_properties().L2_cache_size)
    return max(level_2, AMD_CACHE_BYTES) if torch.version.hip else level_2


def describe() -> dict[str, Any]:
    facts = {"device": "CPU", "gpu": False, "python": platform.python_version(), "torch": str(torch.__version__)}
    with suppress(Exception):  # a broken Triton is its backend's to report
        facts["triton"] = importlib.import_module("triton").__version__
    if not torch.cuda.is_available():
        return facts | {"threads": torch.get_num_threads()}
    properties: Any = torch.cuda.get_device_properties()
    return facts | {
        "device": properties.name,
        "gpu": True,
        "platform": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "cache_bytes": cache_bytes(),
        "bus_id": f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0",
        "uuid": str(properties.uuid),
    }


def measure_roofline() -> dict[str, Any]:
    """The best rates of simple kernels in short bursts, on random data: zeros multiply faster than real weights."""
    gpu = torch.cuda.is_available()
    device, size = ("cuda", 8192) if gpu else ("cpu", 384)
    data = torch.randn(min(2**29, torch.cuda.mem_get_info()[0] // 32) if gpu else 2**23, device=device)
    copy = torch.empty_like(data)
    bandwidth = max(
        data.nbytes / _best_seconds(data.sum, gpu),
        2 * data.nbytes / _best_seconds(lambda: torch.mul(data, 2, out=copy), gpu),
    )
    # Many CPUs multiply fp32 faster than bf16, and a kernel there is free to widen its operands.
    squares = [torch.randn(size, size, device=device, dtype=torch.bfloat16)]
    squares += [] if gpu else [squares[0].float()]
    seconds = {"16-bit": min(_best_seconds(lambda a=a: a @ a.T, gpu) for a in squares)}  # type: ignore[misc]
    if gpu:
        with suppress(RuntimeError, ValueError):  # this card has no FP8 units
            one, eight = torch.ones((), device=device), squares[0].to(torch.float8_e4m3fn)
            seconds["fp8"] = _best_seconds(
                lambda: torch._scaled_mm(eight, eight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True), gpu
            )
    return {"bytes_per_second": bandwidth, "flops": {kind: 2 * size**3 / best for kind, best in seconds.items()}}


def _best_seconds(work: Callable[[], object], gpu: bool) -> float:
    durations: list[float] = []
    for _ in range(5):
        work()
        if gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            end.record()
            end.synchronize()
            durations.append(start.elapsed_time(end) / 1e3)
            time.sleep(0.01)
        else:
            began = time.perf_counter()
            work()
            durations.append(time.perf_counter() - began)
    return min(durations)
