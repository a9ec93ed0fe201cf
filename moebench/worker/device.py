"""What this interpreter runs on, and the roofline measured there."""

import importlib
import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moebench.worker.kfd import level_3_bytes

AMD_CACHE_BYTES = 256 * 2**20  # the largest Infinity Cache, for a driver that reports none
MEMORY_INFO = Path("/proc/meminfo")
Work = Callable[[], object]


def cache_bytes() -> int:
    """On AMD, torch reports only the L2, which is much smaller than the cache behind it."""
    properties: Any = torch.cuda.get_device_properties()
    if not torch.version.hip:
        return int(properties.L2_cache_size)
    level_3 = level_3_bytes(properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id)
    return max(int(properties.L2_cache_size), level_3 or AMD_CACHE_BYTES)


def has_unified_memory() -> bool:
    return bool(torch.cuda.get_device_properties().is_integrated)


def free_bytes() -> int:
    """With unified memory, the driver leaves out the page cache, which an allocation would reclaim."""
    free, total = torch.cuda.mem_get_info()
    available = has_unified_memory() and re.search(r"MemAvailable: +(\d+) kB", MEMORY_INFO.read_text())
    return max(free, min(total, 1024 * int(available[1]))) if available else free


def measure_spin_rate(seconds: float) -> float:
    """What `torch.cuda._sleep` counts in a second of the host's clock, from spins of at least that length."""

    def rate(cycles: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        return cycles / (time.perf_counter() - began)

    cycles = 2**16
    while cycles < seconds * max(rate(cycles), rate(cycles)):  # the better of two: a delay can only lower a rate
        cycles *= 2
    return max(rate(cycles) for _ in range(3))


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
    data = torch.randn(min(2**29, free_bytes() // 32) if gpu else 2**23, device=device)
    copy = torch.empty_like(data)
    bandwidth = max(
        data.nbytes / _best_seconds(data.sum, gpu),
        2 * data.nbytes / _best_seconds(lambda: torch.mul(data, 2, out=copy), gpu),
    )
    # Many CPUs multiply fp32 faster than bf16, and a kernel there is free to widen its operands.
    squares = [torch.randn(size, size, device=device, dtype=torch.bfloat16)]
    squares += [] if gpu else [squares[0].float()]
    seconds = {"16-bit": min(_best_seconds(lambda a=a: a @ a.T, gpu) for a in squares)}  # type: ignore[misc]
    seconds |= _quantized_seconds(squares[0]) if gpu else {}
    return {"bytes_per_second": bandwidth, "flops": {kind: 2 * size**3 / best for kind, best in seconds.items()}}


def _quantized_seconds(square: Tensor) -> dict[str, float]:
    """By operand type, for those that the card multiplies. One with FP8 units is no faster in INT8."""
    seconds: dict[str, float] = {}

    def attempt(kind: str, product: Callable[..., Work], *arguments: object) -> None:
        if kind not in seconds:
            with suppress(RuntimeError, ValueError):  # this card has no such units
                seconds[kind] = _best_seconds(product(square, *arguments), True)

    attempt("fp8", _fp8_product, torch.float8_e4m3fn)
    attempt("fp8", _fp8_product, torch.float8_e4m3fnuz)
    if "fp8" not in seconds:
        attempt("int8", _int8_product)
    elif torch.version.hip:
        attempt("fp4", _fp4_product, torch.float8_e8m0fnu, 32)
    elif torch.cuda.get_device_capability()[0] >= 10:
        attempt("fp4", _fp4_product, torch.float8_e4m3fn, 16)
    return seconds


def _fp8_product(square: Tensor, dtype: torch.dtype) -> Work:
    one, eight = torch.ones((), device=square.device), square.to(dtype)
    return partial(torch._scaled_mm, eight, eight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _int8_product(square: Tensor) -> Work:
    integers = torch.randint_like(square, -127, 128, dtype=torch.int8)
    return partial(torch._int_mm, integers, integers.T)


def _fp4_product(square: Tensor, scale_dtype: torch.dtype, group: int) -> Work:
    """All scales are 1, so it does not matter how the card wants them tiled."""
    size, device = len(square), square.device
    pairs = torch.randint(256, (size, size // 2), dtype=torch.uint8, device=device).view(torch.float4_e2m1fn_x2)
    scales = torch.ones(size, size // group, device=device).to(scale_dtype)
    return partial(torch._scaled_mm, pairs, pairs.T, scales, scales, out_dtype=torch.bfloat16)


def _best_seconds(work: Work, gpu: bool) -> float:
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
