"""The GPU that the kernels are compiled for."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from . import interpreter


@dataclass(frozen=True)
class Target:
    backend: str  # cuda or hip
    arch: int | str  # 90, gfx942
    multiprocessors: int = 132
    shared_bytes: int = 2**16  # that one program may use

    @property
    def hopper(self) -> bool:
        return self.arch == 90

    @property
    def has_warp_groups(self) -> bool:
        """Whether four warps share one dot of 64 rows, whose right operand lies in shared memory."""
        return isinstance(self.arch, int) and 90 <= self.arch < 120

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has the programmatic dependent launch of overlap.py."""
        return isinstance(self.arch, int) and self.arch >= 90

    @property
    def repeats_operands(self) -> bool:
        """RDNA keeps a dot's operands in both halves of a warp, which takes twice the registers."""
        return str(self.arch).startswith("gfx1")

    @property
    def multiplies_e4m3(self) -> bool:
        """gfx942's FP8 is the fnuz kind, whose range ends at 240, so it does not count."""
        return self.arch >= 89 if isinstance(self.arch, int) else self.arch == "gfx950"


def find_target() -> Target:
    """The current GPU. Triton's interpreter stands in for a Hopper."""
    if triton.knobs.runtime.interpret:
        interpreter.install()
        return Target("cuda", 90, shared_bytes=227 * 1024)
    if not torch.cuda.is_available():
        raise NotImplementedError("needs a GPU; TRITON_INTERPRET=1 runs the kernels slowly on the CPU")
    driver = triton.runtime.driver.active
    found = driver.get_current_target()
    if found.backend == "cuda" and found.arch < 80:
        raise NotImplementedError(f"needs compute capability 8.0 or later, and this GPU has {found.arch / 10}")
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Target(found.backend, found.arch, properties["multiprocessor_count"], properties["max_shared_mem"])


def start_triton() -> None:
    """Pays for Triton's first launch, which hashes its own libraries and builds its driver module."""
    if not triton.knobs.runtime.interpret:
        _touch[(1,)](torch.empty(1, device="cuda"))
        torch.cuda.synchronize()


@triton.jit
def _touch(out: tl.tensor) -> None:
    tl.store(out, 0.0)
