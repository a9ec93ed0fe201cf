"""The kernels of benchmarks/wrong_kernels.py, through the requests that a first replicate's worker gets."""

import io
import json
import runpy
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves

from moebench.backends import user
from moebench.specs import TrialSpec
from moebench.worker import trial
from moebench.worker.check import WrongResult
from moebench.worker.group import LoadedWeights
from moebench.worker.main import Worker
from moebench.worker.replay import GraphReplay, Replay
from moebench.worker.timing import Clock

KERNELS = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "wrong_kernels.py")
SPEC = TrialSpec(**KERNELS["LAYER"], format="bf16", tokens=max(KERNELS["TOKENS"]), draws=4)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(trial, "CPU_SOAK", ((48, 60.0),))
    for owner, name in ((time, "perf_counter"), (torch.cuda.Event, "elapsed_time")):  # one kernel replaces these
        monkeypatch.setattr(owner, name, getattr(owner, name))


def builder(kernel):
    with mock.patch.dict(sys.modules, planted=SimpleNamespace(Kernel=kernel)):
        return user.load("planted:Kernel")


def replies(kernel):
    """Up to the first failure."""
    stream = io.StringIO()
    worker = Worker(stream)
    worker._clock, worker._harness_bytes = Clock(), 0
    worker._build = builder(kernel)
    requests = [{"do": "load", "spec": asdict(SPEC), "copies": 1, "second_layer": True}]
    for tokens in KERNELS["TOKENS"]:
        first = {"do": "first_call", "spec": asdict(replace(SPEC, tokens=tokens))}
        check = {"do": "check", "reference_cache": None, "thorough": True}
        steps = ({"do": step} for step in ("capture", "sample", "sample"))
        untimed = {"do": "check_untimed", "passed": [size for size in KERNELS["TOKENS"] if size < tokens]}
        requests += [first, check, *steps, untimed, {"do": "finish", "soak": True}]
    for request in requests:
        worker.answer(request)
        yield (reply := json.loads(stream.getvalue().splitlines()[-1]))
        if "failure" in reply:
            return


@pytest.mark.parametrize("name", sorted(KERNELS["WRONG"].keys() - KERNELS["ONLY_ON_GPU"]))
def test_a_wrong_kernel_is_caught_with_a_reason_that_leads_to_it(name):
    *_, last = replies(KERNELS[name])
    assert last["failure"]["status"] == "wrong", last
    assert KERNELS["WRONG"][name] in last["failure"]["reason"]


@pytest.mark.parametrize("name", KERNELS["RIGHT"])
def test_an_unusual_right_kernel_passes_and_gets_its_time(name):
    answers = list(replies(KERNELS[name]))
    assert "failure" not in answers[-1]
    assert min(answer["reply"]["time_us"] for answer in answers if "time_us" in answer["reply"]) > 10


def test_no_timed_call_has_the_tokens_of_an_earlier_one_even_in_another_process():
    seen = []

    class Remembers(KERNELS["Plain"]):
        def __call__(self, x, weights, ids):
            seen.append(KERNELS["content"](x))
            return self.remembered(self.own, KERNELS["content"](x, weights, ids), x, weights, ids)

    spec, timed = replace(SPEC, tokens=1), []
    for _ in range(2):
        group = LoadedWeights(builder(Remembers), spec, 1, "cpu", lambda phase: None)
        case = trial.Trial(group, spec, Clock(), 0)
        case.first_call()
        case.check_eagerly(None)
        case.capture()
        before = len(seen)
        case.sample(), case.sample()
        timed += seen[before:]
        case.check_again()  # its answers are right, and what it keeps of them is left alone
    assert len(timed) >= 4 * spec.draws
    assert all(seen.count(tokens) == 1 for tokens in timed)


def test_timed_calls_have_their_routing_in_a_new_order_with_the_same_load():
    seen = []

    class Watches(KERNELS["Plain"]):
        def __call__(self, x, weights, ids):
            seen.append(ids.tolist())
            return self.compute(x, weights, ids)

    spec = replace(SPEC, draws=1)
    case = trial.Trial(LoadedWeights(builder(Watches), spec, 1, "cpu", lambda phase: None), spec, Clock(), 0)
    case.first_call()
    case.check_eagerly(None)
    case.capture()
    del seen[:-1]
    case.sample(), case.sample()
    assert len(set(map(str, seen))) == len(seen) > 2
    assert all(sorted(ids) == sorted(seen[0]) for ids in seen)


def test_weights_kept_by_shape_show_where_a_token_uses_every_expert():
    spec = replace(SPEC, experts=2, tokens=1)
    group = LoadedWeights(builder(KERNELS["KeepsWeightsByShape"]), spec, 1, "cpu", lambda phase: None, True)
    with pytest.raises(WrongResult, match="in a second layer"):
        trial.Trial(group, spec, Clock(), 0).check_untimed()


def test_a_compiled_kernel_stays_compiled_beyond_the_usual_limit_on_its_variants():
    class Compiled(KERNELS["Plain"]):
        doubled = staticmethod(torch.compile(lambda out: out * 2, backend="eager", dynamic=False, fullgraph=True))

        def __call__(self, x, weights, ids):
            return self.doubled(self.compute(x, weights / 2, ids))

    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        assert "failure" not in list(replies(Compiled))[-1]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append((operation, args, kwargs or {}, result := operation(*args, **(kwargs or {}))))
        return result


class RecordedReplay(GraphReplay):
    """As in a CUDA graph, the captured operations run again on the same memory, and no Python of the kernel's does."""

    def __init__(self, calls):
        Replay.__init__(self, calls)
        with _Recorder() as recorder:
            self.outputs = calls()
        self.operations = [each for each in recorder.operations if "empty" not in each[0].name()]

    def run(self):
        for operation, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@pytest.mark.parametrize("name", ["ReusesItsOutput", "KeepsStateBesideItsOutput", "ClampsOutliers", "SkipsTinyWeights"])
def test_the_untimed_draws_also_go_through_the_captured_calls(name, monkeypatch):
    class OnlyWhenCaptured(KERNELS[name]):
        def __call__(self, *arguments):
            return super().__call__(*arguments) if is_in_torch_dispatch_mode() else self.compute(*arguments)

    monkeypatch.setattr(trial, "GraphReplay", RecordedReplay)
    spec = replace(SPEC, tokens=8, timing="graph")
    group = LoadedWeights(builder(OnlyWhenCaptured), spec, 2, "cpu", lambda phase: None, True)
    case = trial.Trial(group, spec, Clock(), 0)
    case.first_call()
    case.check_eagerly(None)
    case.capture()
    case.sample()
    with pytest.raises(WrongResult, match=KERNELS["WRONG"][name]) if name in KERNELS["WRONG"] else nullcontext():
        case.check_untimed()
    case.check_again()
    case.soak()
