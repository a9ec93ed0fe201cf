"""The workers of one search."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace

import pytest
from commands import SMALL, write
from tuning.test_command import BEST

from moebench.results.records import BASE, SideRecord
from moebench.runner.kernel.process import RequestFailed, WorkerProcess
from moebench.runner.local import LocalExecutor
from moebench.runner.request import RunRequest
from moebench.scenario.source import open_scenario
from moebench.sides.side import Side
from moebench.tuning import candidates
from moebench.tuning.candidates import Candidate, CandidateRunner, Unusable
from moebench.tuning.target import targets_of

pytestmark = pytest.mark.xdist_group("tuning")


@pytest.fixture
def target(python, tmp_path):
    write(tmp_path, {"s.yaml": f"{SMALL}tokens: 8\ntiming: eager\nbackend: triton\n"})
    return targets_of(RunRequest([open_scenario("s.yaml")], (), {BASE: {}}, []).cases(True), False)[0]


@pytest.fixture
def runner(python, tmp_path, target):
    side = Side(SideRecord(name=BASE), python, tmp_path, {"FAULTS": "1"})
    with ExitStack() as exit_stack:
        machine = replace(LocalExecutor([side], exit_stack).describe_machine(), host_bytes=2**33, free_bytes=2**36)
        runner = CandidateRunner(side, machine, exit_stack)
        runner.turn_to(target)
        runner.survey()
        yield runner


def once(runner, config):
    return runner.run(Candidate(8, config), "search", lambda samples: not samples)


def workers(runner):
    return {worker.pid for worker in runner.workers} - {None}


def test_a_worker_that_is_ready_steps_in_for_one_that_crashed(runner):
    before = workers(runner)
    assert once(runner, BEST | {"stages": 4}).status == "crashed"
    assert once(runner, BEST).samples_us == [100]
    assert workers(runner) < before


def test_a_candidate_that_hangs_gets_less_than_the_timeout(runner, monkeypatch):
    assert once(runner, None).samples_us == [144]
    with monkeypatch.context() as patch:
        patch.setattr(candidates, "LEAST_PATIENCE_SECONDS", 0.1)
        patch.setitem(runner._patience, 8, 0.1)
        hung = once(runner, BEST | {"stages": 1})
    assert (hung.status, "over 0.5 s" in hung.reason) == ("timeout", True)
    assert once(runner, BEST).status == "ok"


def test_a_table_that_the_backend_refuses_costs_only_itself(runner):
    assert "is no tuned table" in once(runner, BEST | {"rows": "many"}).reason
    assert once(runner, BEST).status == "ok"


def test_compiling_reports_the_candidates_that_fail(runner):
    asked = [Candidate(8, config) for config in (BEST, BEST | {"depth": 32}, None, BEST | {"warps": 4})]
    assert [trial.config for trial in runner.compile(asked, math.inf)] == [BEST | {"depth": 32}]
    assert runner.compile(asked, deadline=0) == []


def test_the_next_target_gets_the_same_workers_with_its_own_weights_and_no_old_candidate(runner, target):
    before = workers(runner)
    assert once(runner, BEST).samples_us == [100]
    runner.turn_to(replace(target, spec=replace(target.spec, experts=5)))
    assert ",E=5," in runner.survey().file
    assert once(runner, None).samples_us == [144]
    assert workers(runner) == before


def test_an_import_that_failed_is_tried_again_for_the_next_target(runner, target, monkeypatch):
    def late(*_):
        raise RequestFailed({"status": "timeout", "reason": "importing took too long"})

    runner.workers[0].end_process()
    with monkeypatch.context() as patch, pytest.raises(Unusable):
        patch.setattr(WorkerProcess, "ask", late)
        runner.survey()
    with pytest.raises(Unusable, match="importing took too long"):
        runner.survey()
    runner.turn_to(target)
    assert runner.survey().file


def test_a_worker_that_keeps_growing_is_replaced(runner, monkeypatch):
    sizes, before = itertools.count(2**30, 2**30), workers(runner)
    monkeypatch.setattr(WorkerProcess, "resident_bytes", property(lambda worker: next(sizes)))
    assert [once(runner, BEST).status for _ in range(4)] == ["ok"] * 4
    assert workers(runner) != before
