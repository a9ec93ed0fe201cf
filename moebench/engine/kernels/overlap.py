"""Programmatic dependent launch (Hopper and later): a kernel is launched while the one before it still runs.

A step is hundreds of launches of a few microseconds each, so the gaps between them count. `moebench.kernels` has such
helpers too, but that package may be the code under test.
"""

import triton
import triton.language as tl


@triton.jit
def take_turn(OVERLAP: tl.constexpr, ADMIT_NEXT: tl.constexpr = True) -> None:
    """Waits until the kernel before has ended. It must precede every load and store."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
        if ADMIT_NEXT:
            tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
