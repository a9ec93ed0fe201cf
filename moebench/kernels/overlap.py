"""Programmatic dependent launch (Hopper and later): a kernel starts while the one before it still runs.

A call's first launch is an ordinary one, so every kernel may read the call's inputs at once. In each later kernel at
least one program waits, so that its end implies the end of all before it.

Flags let a program wait for only the few that write its input. A kernel starts once every program of the one before
has started and lowered its flag, so the flags need no clearing, and whoever is waited for is already running.

Where the last of a tile's writers quantizes it, they share one flag. Each lowers it before it counts itself as
finished, and the last one raises it. No writer waits for another, which may not have started.
"""

import triton
import triton.language as tl


def launch_options(overlap: bool = False) -> dict[str, bool]:
    """For every launch. Triton 3.10 stops fusing multiplies and adds unless it is asked to.

    AMD's compiler rejects `launch_pdl` even when it is off.
    """
    return {"enable_fp_fusion": True} | ({"launch_pdl": True} if overlap else {})


@triton.jit
def wait_for_previous() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_next() -> None:
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def lower_flag_and_start_next(flag: tl.tensor) -> None:
    """The exchange's answer proves that the store has landed, and unlike a fence it overlaps loads in flight."""
    answer = tl.atomic_xchg(flag, 0, sem="relaxed")
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0 $1", "=r,r", [answer], tl.int32, False, 1)


@triton.jit
def raise_flag(flag: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_xchg(flag, 1, sem="release")


@triton.jit
def finishes_last(finished: tl.tensor, count: tl.tensor, used: tl.tensor) -> tl.tensor:
    """True in one of the `count` programs that share a counter from zero. It then sees what all of them stored."""
    before = -1
    if used:
        tl.debug_barrier()
        before = tl.atomic_add(finished, 1, sem="acq_rel")
    return before == count - 1


@triton.jit
def wait_for_flags(flags: tl.tensor, count: tl.tensor, MOST: tl.constexpr, needed: tl.tensor) -> None:
    """For `count` flags, at most MOST. A writer with its own flag computes at least 32 columns of the input.

    The first look does not depend on `needed`, which may still be on its way from memory.
    """
    flags += tl.minimum(tl.arange(0, triton.next_power_of_2(MOST)), count - 1)
    raised = 0
    while raised == 0:
        seen = tl.inline_asm_elementwise("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", [flags], tl.int32, False, 1)
        raised = tl.where(needed, tl.min(seen), 1)


@triton.jit
def show_to_tma() -> None:
    """TMA reads by another route than loads do, which a flag alone does not order."""
    tl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], tl.int32, False, 1)
