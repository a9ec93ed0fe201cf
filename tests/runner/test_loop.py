"""Run order, stopping and failures, with workers that give fixed times."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from moebench.compare.build import document_of
from moebench.compare.stopping import stopping_rules
from moebench.compare.verdict import EARLY_LOOKS
from moebench.errors import JobError
from moebench.host import cache
from moebench.host.machine import Machine
from moebench.results import store
from moebench.results.records import Environment, Rule, SideRecord
from moebench.runner.kernel.process import RequestFailed
from moebench.runner.local import LocalExecutor
from moebench.runner.request import RunRequest
from moebench.runner.state import RunState
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.sides.side import Side

ENVIRONMENT = Environment(device="CPU", gpu=False, python="3", torch="2")
GPU = ENVIRONMENT.model_copy(update={"gpu": True})


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """`behave(worker, request)` returns a time or a reply, or raises RequestFailed. Gives the rows and requests."""

    def run(tokens, behave, cores=16, environment=ENVIRONMENT, timeout=120, early=None):
        log, workers, lock = [], [], threading.Lock()

        class FakeWorker:
            def __init__(self, side):
                with lock:
                    self.side, self.pid, self.stopped, self.tokens = side.name, len(workers), False, None
                    self.resident_bytes = 2**28
                    self.number = sum(worker.side == side.name for worker in workers)
                    workers.append(self)

            def ask(self, request, seconds, late):
                self.tokens = request.get("spec", {"tokens": self.tokens})["tokens"]
                self.crowd = sum(not worker.stopped for worker in workers)
                log.append(SimpleNamespace(do=request["do"], side=self.side, pid=self.pid, tokens=self.tokens))
                reply = behave(self, request["do"])
                return {"time_us": reply} if request["do"] == "sample" else reply if isinstance(reply, dict) else {}

            def forget_output(self):
                pass

            def stop(self, *_):
                self.stopped = True

            ask_to_exit = stop

        monkeypatch.setenv("MOEBENCH_CACHE", str(tmp_path / "cache"))
        scenario = Scenario("s", "", parse(f"model: tiny\ntokens: {tokens}\ntimeout: {timeout}", "s", tmp_path))
        request = RunRequest(
            [scenario], (), {"base": {}, "pr": {}}, [], rule=Rule(margin=0.01, looks=(8, 16, 24), rows=0, early=early)
        )
        sides = [Side(SideRecord(name=name, tree=name), "python", Path("/nowhere")) for name in ("base", "pr")]
        cases = request.cases(gpu=False)
        header = request.header(cases, [side.record for side in sides])
        machine = Machine({"base": environment, "pr": environment}, 2**40, 2**40, cores)
        quiet = SimpleNamespace(**dict.fromkeys(("say", "plan", "working_on", "recorded", "under_way"), lambda _: None))
        with store.recording(tmp_path / "run", header) as recorder:
            executor = LocalExecutor(sides, ExitStack(), FakeWorker)
            executor.machine = machine
            state = RunState(recorder.run, recorder.append, stopping_rules(header), quiet)
            state.retry_timeouts()
            executor.measure(cases, state)
        assert all(worker.stopped for worker in workers)
        return {row["tokens"]: row for row in document_of(store.read_run(tmp_path / "run")).rows}, log

    return run


def failure(status, reason):
    return RequestFailed({"status": status, "phase": "eager", "reason": reason})


def test_pairs_are_fresh_take_turns_in_balance_and_nothing_else_runs_meanwhile(measure):
    _, log = measure([1, 64], lambda worker, do: 10.0)
    assert [step.tokens for step in log if step.do == "check"] == [1] * 16 + [64] * 16
    for tokens in (1, 64):
        places = [place for place, step in enumerate(log) if step.do == "sample" and step.tokens == tokens]
        assert places == list(range(places[0], places[0] + 32))
        pairs = [[log[place] for place in places[start : start + 4]] for start in range(0, 32, 4)]
        assert ["".join(step.side[0] for step in pair) for pair in pairs] == ["bppb", "pbbp"] * 4
        assert all(len({step.pid for step in pair}) == 2 for pair in pairs)
        assert len({step.pid for pair in pairs for step in pair}) == 16


def test_quick_calls_are_prepared_by_all_workers_at_once(measure):
    everyone = threading.Barrier(16, timeout=10)

    def behave(worker, do):
        if do == "capture":
            everyone.wait()
        return 10.0

    rows, _ = measure([1], behave, timeout=3600)
    assert rows[1]["verdict"] == "same"


@pytest.mark.parametrize(("reply", "seconds", "alone"), [({"autotuned": {"gemm": "tile"}}, 0, 16), ({}, 0.07, 2)])
def test_an_autotuner_or_a_slow_call_is_prepared_alone(measure, reply, seconds, alone):
    def behave(worker, do):
        if (worker.side, do) == ("pr", "first_call"):
            time.sleep(seconds)
            return reply
        return 10.0

    _, log = measure([1], behave)
    steps = [step for step in log if step.do in ("check", "capture")][: 2 * alone]
    assert [step.do for step in steps] == ["check", "capture"] * alone
    assert [step.pid for step in steps[::2]] == [step.pid for step in steps[1::2]]


def test_workers_that_prepared_beside_a_wrong_kernel_load_their_weights_again(measure):
    def behave(worker, do):
        if (worker.side, worker.tokens, do) == ("pr", 1, "check") and worker.pid == leader[0]:
            raise failure("wrong", "a call changed its weights")
        if (worker.side, do) == ("pr", "first_call"):
            leader.append(worker.pid)
        return 10.0

    leader = []
    rows, log = measure([1, 2], behave, timeout=3600)
    assert (rows[1]["verdict"], rows[2]["verdict"]) == ("broke", "same")
    assert sum((step.side, step.do) == ("pr", "load") for step in log) == 2 * 8


def test_settled_cases_stop_and_open_ones_go_on(measure):
    def behave(worker, do):
        noisy = 10 * (1.05 if worker.number % 2 else 0.95)
        return 10.0 if worker.side == "base" else {1: 10.0, 2: 12.0, 3: 8.0, 4: noisy}.get(worker.tokens)

    rows, log = measure([1, 2, 3, 4], behave, cores=2)
    assert {tokens: (row["verdict"], row["pairs"]) for tokens, row in rows.items()} == {
        1: ("same", 8),
        2: ("slower", 8),
        3: ("faster", 8),
        4: ("unresolved", 24),
    }
    assert len({step.pid for step in log if step.tokens == 1}) == 16
    assert "run again with --looks" in rows[4]["reason"]
    assert rows[2]["delta"] == pytest.approx(0.2)


def test_only_a_large_change_settles_early(measure):
    def behave(worker, do):
        luck = 1 + 0.002 * (worker.number % 3)
        return 10.0 if worker.side == "base" else luck * {1: 10.0, 2: 11.0, 3: 26.6, 4: 5.0}.get(worker.tokens, 0)

    rows, _ = measure([1, 2, 3, 4], behave, cores=2, early=EARLY_LOOKS)
    settled = [(rows[tokens]["verdict"], rows[tokens]["pairs"]) for tokens in (1, 2, 3, 4)]
    assert settled == [("same", 8), ("slower", 8), ("slower", 3), ("faster", 3)]


@pytest.mark.parametrize("late", [0, 5])
def test_a_resumed_run_measures_again_what_timed_out_but_not_what_was_wrong(measure, late):
    def behave(worker, do):
        if (worker.side, do) == ("pr", "sample") and worker.number >= late and worker.tokens > 1:
            raise failure("timeout" if worker.tokens == 2 else "wrong", "at first")
        return 10.0

    rows, _ = measure([1, 2, 3], behave, cores=2)
    assert [rows[tokens]["pr_status"] for tokens in (1, 2, 3)] == ["ok", "timeout", "wrong"]
    rows, log = measure([1, 2, 3], lambda worker, do: 10.0, cores=2)
    assert [(rows[tokens]["verdict"], rows[tokens]["pairs"]) for tokens in (2, 3)] == [("same", 8), ("broke", 0)]
    assert rows[2]["notes"] == ["it timed out at first, and was measured again"]
    assert [step.tokens for step in log if step.do == "check"] == [2] * 2 * (8 - late)


def test_a_time_that_drifts_within_its_processes_is_noted(measure):
    def behave(worker, do):
        worker.calls = getattr(worker, "calls", 0) + (do == "sample" and worker.tokens == 2)
        return 10.0 * (1 + worker.calls * (worker.side == "pr"))

    rows, _ = measure([1, 2], behave, cores=2)
    assert rows[1]["notes"] == []
    assert rows[2]["notes"] == ["the PR's time drifted by +145% from the first half of its samples to the second"]


def test_one_failure_in_a_late_replicate_breaks_the_case(measure):
    def behave(worker, do):
        if (worker.side, worker.number, worker.tokens, do) == ("pr", 5, 2, "sample"):
            raise failure("wrong", "a race")
        return 10.0

    rows, _ = measure([1, 2], behave, cores=2)
    assert (rows[1]["verdict"], rows[2]["verdict"], rows[2]["pr"]) == ("same", "broke", None)
    assert "a race" in rows[2]["reason"]


@pytest.mark.parametrize("reason", ["OutOfMemoryError: CUDA out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_running_out_of_memory_in_a_crowd_is_not_the_kernels_fault(measure, reason):
    def behave(worker, do):
        if worker.side == "pr" and do == "capture" and (worker.crowd > 4 or worker.tokens == 1):
            raise failure("crashed", reason)
        return 10.0

    rows, _ = measure([1, 2], behave)
    assert (rows[1]["verdict"], rows[2]["verdict"], rows[2]["pairs"]) == ("broke", "same", 8)


def test_a_backend_that_fails_to_import_is_tried_once(measure):
    def behave(worker, do):
        if worker.side == "pr":
            raise failure("crashed", "ImportError")
        return 10.0

    rows, log = measure([1, 2, 3], behave, cores=2)
    assert {row["verdict"] for row in rows.values()} == {"broke"}
    assert [step.do for step in log if step.side == "pr"] == ["open"]


def test_a_hang_in_the_warm_up_is_waited_for_once(measure):
    def behave(worker, do):
        if (worker.side, worker.tokens) == ("pr", 3) and do in ("compile", "first_call"):
            raise failure("timeout", "the first call took over 600 s")
        return 10.0

    rows, log = measure([1, 2, 3, 4, 5, 6], behave, environment=GPU)
    assert [row["verdict"] for _, row in sorted(rows.items())] == ["same"] * 2 + ["broke"] + ["same"] * 3
    assert "took over 600 s" in rows[3]["reason"]
    assert [step.do for step in log if (step.side, step.tokens) == ("pr", 3)] == ["compile"]


def test_a_first_call_that_was_late_in_the_warm_ups_crowd_is_tried_again(measure):
    late = threading.Barrier(2, timeout=10)

    def behave(worker, do):
        if (worker.side, do) == ("pr", "compile") and worker.tokens > 4:
            late.wait()
            time.sleep(0.1)
            raise failure("timeout", "the first call took over 0.1 s")
        return 10.0

    rows, _ = measure([1, 2, 3, 4, 5, 6], behave, environment=GPU, timeout=0.02)
    assert {row["verdict"] for row in rows.values()} == {"same"}


def test_old_warm_markers_are_pruned(measure, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "KEPT_ENTRIES", 2)
    for version in ("2.11", "2.12"):
        measure([1, 2, 3, 4, 5, 6], lambda *_: 10.0, environment=GPU.model_copy(update={"torch": version}))
        for file in (store.HEADER, store.RECORDS):
            (tmp_path / "run" / file).unlink()
    assert sum(file.is_file() and not file.suffix for file in (tmp_path / "cache/warm").rglob("*")) == 2 * 6


def test_a_worker_that_keeps_growing_is_replaced_between_cases(measure):
    def behave(worker, do):
        worker.resident_bytes += 2**37 * (do == "check" and worker.side == "pr")
        return 10.0

    rows, log = measure([1, 2, 3, 4], behave, cores=6)
    assert {row["verdict"] for row in rows.values()} == {"same"}
    assert [len({step.pid for step in log if step.side == side}) for side in ("base", "pr")] == [8, 16]


def test_a_full_disk_is_not_the_kernels_fault(measure, tmp_path):
    def behave(worker, do):
        if (worker.side, worker.tokens, do) == ("pr", 2, "check"):
            log = "ptxas fatal: kernel.cubin: No space left on device"
            raise RequestFailed({"status": "crashed", "phase": "eager", "reason": "CalledProcessError", "log": log})
        return 10.0

    with pytest.raises(JobError, match=r"a disk is full.*--resume"):
        measure([1, 2], behave)
    assert [name[-8:] for name in store.read_run(tmp_path / "run").records] == ["tokens=1"]
