"""What the sides run on."""

import os
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from moebench.results.records import Environment

_GPU_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@dataclass(frozen=True)
class Machine:
    environments: dict[str, Environment]  # by side
    free_bytes: int  # of the host, until a GPU has been asked for its own
    host_bytes: int
    cores: int
    uuid: str | None = None
    bus_id: str | None = None

    @property
    def first(self) -> Environment:
        return next(iter(self.environments.values()))


def may_have_gpu() -> bool:
    """A quick no, for commands that would rather not start torch to find out."""
    return any(Path(node).exists() for node in _GPU_NODES)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_description() -> str:
    """A server's times depend on its host too."""
    return f"{usable_cores()} cores of {cpu_model()}"


@cache
def cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return name[1] if name else platform.machine()
