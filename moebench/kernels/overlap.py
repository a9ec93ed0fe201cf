"""Programmatic dependent launch (Hopper and later): a kernel starts while the one before it still runs.

A call's first launch is an ordinary one, so every kernel may read the call's inputs at once. In each later kernel at
least one program waits, so that its end implies the end of all before it.
"""

import triton
import triton.language as tl


def launch_options(overlap: bool) -> dict[str, bool]:
    """AMD's compiler rejects the option even when it is off."""
    return {"launch_pdl": True} if overlap else {}


@triton.jit
def wait_for_previous() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_next() -> None:
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)
