"""The workers of one search."""

import itertools
import math
from contextlib import ExitStack
from dataclasses import replace

import pytest
from commands import SMALL, write
from tuning.test_command import BEST

from moebench.results.records import BASE, SideRecord
from moebench.runner.execute import Order
from moebench.runner.machine import probe, start_workers
from moebench.runner.process import WorkerProcess
from moebench.runner.side import Side
from moebench.scenario.source import open_scenario
from moebench.tuning import rig as rigs
from moebench.tuning.target import targets_of
from moebench.tuning.workshop import Workshop

pytestmark = pytest.mark.xdist_group("tuning")


@pytest.fixture
def target(python, tmp_path):
    write(tmp_path, {"s.yaml": f"{SMALL}tokens: 8\ntiming: eager\nbackend: triton\n"})
    return targets_of(Order([open_scenario("s.yaml")], (), {BASE: {}}, []).cases(True), False)[0]


@pytest.fixture
def workshop(python, tmp_path):
    side = Side(SideRecord(name=BASE), python, tmp_path, {"FAULTS": "1"})
    with ExitStack() as held:
        machine = replace(probe(start_workers([side], held)), host_bytes=2**33, free_bytes=2**36)
        yield Workshop(side, machine, held)


@pytest.fixture
def rig(workshop, target):
    rig = workshop.rig(target)
    rig.survey()
    return rig


def once(rig, config):
    return rig.run((8, config), "search", lambda samples: not samples)


def workers(rig):
    return {seat.worker.pid for seat in rig._seats if seat.alive}


def test_a_worker_that_is_ready_steps_in_for_one_that_crashed(rig):
    before = workers(rig)
    assert once(rig, BEST | {"stages": 4}).status == "crashed"
    assert once(rig, BEST).samples_us == [100]
    assert workers(rig) < before


def test_a_candidate_that_hangs_gets_less_than_the_timeout(rig, monkeypatch):
    assert once(rig, None).samples_us == [144]
    with monkeypatch.context() as patch:
        patch.setattr(rigs, "LEAST_PATIENCE_SECONDS", 0.1)
        patch.setitem(rig._patience, 8, 0.1)
        hung = once(rig, BEST | {"stages": 1})
    assert (hung.status, "over 0.5 s" in hung.reason) == ("timeout", True)
    assert once(rig, BEST).status == "ok"


def test_a_table_that_the_backend_refuses_costs_only_itself(rig):
    assert "is no tuned table" in once(rig, BEST | {"rows": "many"}).reason
    assert once(rig, BEST).status == "ok"


def test_compiling_reports_the_candidates_that_fail(rig):
    jobs = [(8, config) for config in (BEST, BEST | {"depth": 32}, None, BEST | {"warps": 4})]
    assert [trial.config for trial in rig.compile(jobs, math.inf)] == [BEST | {"depth": 32}]
    assert rig.compile(jobs, deadline=0) == []


def test_the_next_target_gets_the_same_workers_with_its_own_weights_and_no_old_candidate(workshop, rig, target):
    before = workers(rig)
    assert once(rig, BEST).samples_us == [100]
    other = workshop.rig(replace(target, settings=target.settings | {"experts": 5}))
    assert ",E=5," in other.survey().file
    assert once(other, None).samples_us == [144]
    assert workers(other) == before


def test_an_import_that_failed_is_tried_again_for_the_next_target(workshop, rig, target):
    rig._timer.retire()
    rig._timer._import_failure = {"status": "timeout", "reason": "importing took too long"}
    with pytest.raises(rigs.Unusable):
        rig.survey()
    assert workshop.rig(target).survey().file


def test_a_worker_that_keeps_growing_is_replaced(rig, monkeypatch):
    sizes, before = itertools.count(2**30, 2**30), workers(rig)
    monkeypatch.setattr(WorkerProcess, "resident_bytes", property(lambda worker: next(sizes)))
    assert [once(rig, BEST).status for _ in range(4)] == ["ok"] * 4
    assert workers(rig) != before
