"""Breaks one part of a real worker, as the variable FAULT says.

The timer reads a clock that only the kernel's delays move, so that the tests' own load cannot change a verdict.
"""

import gc
import os
from importlib import import_module
from pathlib import Path

import torch

from moebench.worker import launches, timing, trial
from moebench.worker.check import Checker
from moebench.worker.provenance import Provenance
from moebench.worker.self_test import BEHAVIOURS
from moebench.worker.self_test.kernel import Kernel


def warm_up():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    import_module("moebench.worker.main")
    import_module("moebench.worker.self_test.walk")
    gc.freeze()


def plant():
    now, spin, sample, own_times = [0.0], Kernel._spin, timing.Clock.sample, launches.own_times
    fault, is_pr = os.environ.get("FAULT"), '"drops_an_expert": true' in os.environ.get(BEHAVIOURS, "")

    def counted_spin(kernel, x):
        now[0] += kernel._behaviour.spin_length
        return spin(kernel, x)

    def read_clock():
        now[0] += 1e-6
        return now[0]

    Kernel._spin, timing.perf_counter, timing.MOST_REPLAYS, trial.CPU_SOAK = counted_spin, read_clock, 1, ()
    Provenance._new_modules = lambda self: ([], {})
    if fault == "a slow timer":
        timing.Clock.sample = lambda *arguments: 0.85 * sample(*arguments)
    elif fault == "a coarse timer":
        timing.Clock.sample = lambda *arguments: round(sample(*arguments), 3) or 1e-6
    elif fault == "a timer that favours the base" and is_pr:
        timing.Clock.sample = lambda *arguments: 1.02 * sample(*arguments)
    elif fault == "a profiler that drops records":
        launches.own_times = lambda spans: own_times(sorted(spans)[len(spans) // 4 :])
    elif fault == "a check that passes anything":
        Checker.check = lambda *arguments: None
        trial.Trial.check_untimed = lambda self, passed: None
    elif fault == "a kernel that cannot load":
        Kernel.__init__ = lambda *arguments: Path("/scratch/alice/build/lib.so").read_bytes()
