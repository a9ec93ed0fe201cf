"""What a test's workers pretend: a clock that counts what each launch is said to cost, and for `triton` a GPU.

With it the built-in plans run as plain torch, and some are faulty.
"""

import gc
import os
import signal
import time
from pathlib import Path

import psutil
import torch

from moebench.backends import builtin
from moebench.specs import TrialSpec
from moebench.worker import device, timing, trial
from moebench.worker import main as worker
from moebench.worker.provenance import Provenance

FASTEST = {"rows": 128, "warps": 8}
SLOW_AT = 12  # tokens; the last size that the entry for 8 serves
_spent_us = [0.0]
_calls = [0]


def spend(microseconds):
    _spent_us[0] += microseconds


def count_instead_of_timing():
    def sample(clock, replay, expected_seconds):
        _spent_us[0] = 0.0
        replay.run()
        return _spent_us[0] / 1e6

    timing.Clock.sample = sample
    trial.Profiler.run = lambda *arguments: None  # a profiled call would count as one of the planted ones
    trial.CPU_SOAK = ()
    Provenance._new_modules = lambda self: ([], {})  # and so does hashing an engine's source
    worker.TrialSpec = lambda draws, **keys: TrialSpec(draws=min(2, draws), **keys)


def warm_up():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    builtin.load(None)
    gc.freeze()


def pretend_triton():
    """`CARDS` names each card's kind. The card of the number `LOSE_CARD` is lost in the middle of a search."""
    count_instead_of_timing()
    os.environ["TRITON_INTERPRET"] = os.environ["MOEBENCH_PORTABLE"] = "1"  # the costs below are of portable plans
    from moebench.kernels.portable import plans  # only now that Triton interprets

    number, described = os.environ.get("CUDA_VISIBLE_DEVICES") or "0", device.describe()
    name = os.environ.get("CARDS", "A,A").split(",")[int(number)]
    card = {"device": f"Card {name}", "gpu": True, "uuid": f"{os.environ['CARD_PREFIX']}-{number}"}
    device.describe = lambda: described | card
    device.measure_roofline = lambda: {"bytes_per_second": 1e12, "flops": {"16-bit": 1e15}}
    worker.Worker.free_memory = lambda self: {"bytes": int(float(os.environ.get("FREE_BYTES", "8e10")))}
    builtin.TritonLayer.__call__ = _call
    plans._on_hopper = lambda plan, *facts: plan  # a search must start away from the best plan and the faulty ones
    if os.environ.get("IGNORE_TABLES"):
        builtin.TritonLayer.reread_table = lambda layer: None


def _call(layer, x, gates, ids):
    plan, tokens = layer.kernels.plan(len(x)), len(x)
    _calls[0] += 1
    if _calls[0] == 60 and os.environ.get("LOSE_CARD", "none") == os.environ.get("CUDA_VISIBLE_DEVICES"):
        once = Path(os.environ["CARD_PREFIX"], "lost")
        if not once.exists():
            once.touch()
            psutil.Process(int(os.environ["SUPERVISOR"])).parents()[1].kill()
    out = _right(layer.kernels, x, gates, ids)
    misses = sum(getattr(plan, key) != best for key, best in FASTEST.items())
    others = (plan.tokens, plan.depth, plan.stages, plan.sort) != (16, 128, 3, tokens > 16)
    cost = 100 * 1.2**misses * 1.1**others * (3 if tokens == SLOW_AT and not misses else 1)
    if os.environ.get("FAULTS") and not misses:  # next to the best, so that a search meets them
        cost = _faulty(plan, out, cost)
    spend(cost)
    return out


def _faulty(plan, out, cost):
    if plan.stages == 1:
        time.sleep(600)
    if plan.stages == 4:
        os.kill(os.getpid(), signal.SIGSEGV)
    if plan.depth == 32:
        raise RuntimeError("an illegal instruction")
    if plan.stages == 2:
        out[:, 0] += 1
        return 10
    if (plan.tokens, plan.depth, plan.sort) == (
        16,
        64,
        False,
    ):  # it reads unwritten memory, which only the thorough check poisons
        out += (torch.empty(4099, dtype=torch.uint8) == 0xFF).all()
        return 50
    return cost


def _right(kernels, x, gates, ids):
    gate, up = torch.einsum("mh,mknh->mkn", x.float(), kernels.up.data.float()[ids]).chunk(2, -1)
    parts = torch.einsum("mki,mkhi->mkh", torch.nn.functional.silu(gate) * up, kernels.down.data.float()[ids])
    return (parts * gates[..., None]).sum(1).to(x.dtype)


def pretend_vllm():
    """The kernels still run. Tiles of 32 rows are fastest in Triton, and 256 in the CUDA kernel for int4."""
    from triton.runtime.interpreter import InterpretedFunction

    count_instead_of_timing()
    launch, gemm = InterpretedFunction.run, torch.ops._moe_C.moe_wna16_gemm

    def counted_launch(function, *arguments, **named):
        if "BLOCK_SIZE_N" in named:
            others = (named["BLOCK_SIZE_M"], named["GROUP_SIZE_M"], named.get("num_warps", 4)) != (16, 1, 4)
            spend((10 if named["BLOCK_SIZE_N"] == 32 else 20) * 2**others + named.get("num_stages", 3))
        return launch(function, *arguments, **named)

    def counted_gemm(*arguments):
        block_m, block_n, block_k = arguments[10:13]
        spend((10 if block_n == 256 else 20) + block_m + 256 / block_k)
        return gemm(*arguments)

    InterpretedFunction.run, torch.ops._moe_C.moe_wna16_gemm = counted_launch, counted_gemm
