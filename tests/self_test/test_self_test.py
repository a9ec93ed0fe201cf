import copy
import json
from pathlib import Path

import pytest
from commands import moebench, write
from self_test import faults
from tuning import forks

from moebench.results import store
from moebench.results.store import Run
from moebench.self_test import cases, measure
from moebench.self_test.checks import findings_of
from moebench.self_test.measure import Measurement
from moebench.self_test.summary import summary_of

NEED_A_GPU = ("cold caches", "roofline", "telemetry")
H200_RUN = Path(__file__).parents[2] / "results/h200-identical"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    with forks.interpreter(tmp_path_factory.mktemp("forks"), faults.warm_up, faults.plant) as python:
        yield python


@pytest.mark.slow
@pytest.mark.xdist_group("self-test")
@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        ("", set()),
        ("a slow timer", {"timer"}),
        ("a coarse timer", {"planted change"}),
        ("a timer that favours the base", {"identical code", "planted change"}),
        ("a profiler that drops records", {"profiler"}),
        ("a check that passes anything", {"wrong kernel"}),
        ("a kernel that cannot load", {"timer", "profiler", "wrong kernel", "identical code", "planted change"}),
    ],
)
def test_a_broken_worker_fails_its_check_and_no_other(python, tmp_path, monkeypatch, fault, failed):
    monkeypatch.setattr(measure, "LOOKS", (2,))
    done = moebench(tmp_path, "doctor", "--self-test", "--python", python, env={"FAULT": fault})
    lines = done.stdout.partition("\n\n")[2].splitlines()[:-1]
    statuses = {line[:16].strip(): line[16:28].strip() for line in lines}
    expected = {name: "left out" if name in NEED_A_GPU else "failed" if name in failed else "ok" for name in statuses}
    if "profiler" not in failed:  # its times are the only real ones, and a busy machine stretches them
        assert "it saw 1 of 1 and 2 of 2" in done.stdout
        expected["profiler"] = statuses["profiler"]
    assert (len(statuses), statuses) == (8, expected), done.stdout
    assert done.status == (3 if "failed" in statuses.values() else 4 if "unresolved" in statuses.values() else 0)
    assert ("alice" in done.stdout, "'lib.so'" in done.stdout) == (False, "cannot load" in fault)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.xdist_group("self-test")
@pytest.mark.parametrize("side", ["base", "pr"])
def test_the_kernel_that_walks_through_memory_is_right(python, tmp_path, side):
    case = cases.KnownCase("walk", 64, cases.Behaviour(walks="own"), cases.Behaviour(walks="shared"))
    write(tmp_path, {"s.yaml": cases.scenario_of([case]).text})
    variables = cases.variables_of(side, [case]) | {"TRITON_INTERPRET": "1"}
    done = moebench(tmp_path, "run", "s.yaml", "--python", python, "--to", "json", env=variables)
    assert [row["status"] for row in done.rows] == ["ok"]


def test_both_sides_of_a_gpus_case_have_a_behaviour_of_their_own():
    known = cases.known_cases(spin_rate=1e8)
    for side in ("base", "pr"):
        (text,) = cases.variables_of(side, known).values()
        assert [cases.Behaviour(**json.loads(text)[str(c.hidden)]) for c in known] == [getattr(c, side) for c in known]
    assert known[0].base.spin_length == 1e5  # a millisecond


@pytest.fixture(scope="module")
def stored():
    return store.read_run(H200_RUN)


@pytest.fixture
def h200(stored):
    """Real cases of identical code, under the self-test's names. The PR of `caches` gets L2's measured gain."""
    by_tokens = {keys["tokens"]: case for case in stored.header.cases if _is_mixtral(keys := case.sides["base"])}
    chosen = {case.name: by_tokens[8192 if case.name == cases.ARITHMETIC else 8] for case in cases.known_cases(1)}
    entries = [case.model_copy(update={"name": name}) for name, case in chosen.items()]
    run = Run(stored.header.model_copy(update={"cases": entries}, deep=True))
    for name, case in chosen.items():
        for record in copy.deepcopy(stored.records[case.name]):
            run.add(record.model_copy(update={"case": name}))
    scale_pr(run, cases.CACHES, 25.4 / 29.1)
    return run


def _is_mixtral(keys):
    return (keys["model"], keys["format"]) == ("mixtral-8x7b", "bf16")


def scale_pr(run, case, factor):
    for record in run.records[case]:
        record.sides["pr"].samples_us = [factor * sample for sample in record.sides["pr"].samples_us]


def set_telemetry(run, **fields):
    for record in (record for records in run.records.values() for record in records):
        record.telemetry = record.telemetry.model_copy(update=fields) if fields else None


def test_an_h200s_stored_times_pass_the_checks_that_need_a_gpu(h200):
    findings = dict(findings_of(measurement := Measurement(h200, 1.98e9)))
    assert {findings[name].status for name in (*NEED_A_GPU, "identical code")} == {"ok"}
    assert "4.49 TB/s, 801 TFLOP/s in 16-bit" in summary_of(measurement, findings)


@pytest.mark.parametrize(
    ("check", "status", "cause", "spoil"),
    [
        ("cold caches", "failed", "stay in a cache", lambda run: scale_pr(run, cases.CACHES, 29.1 / 25.4)),
        ("roofline", "failed", "too low", lambda run: setattr(run.header.roofline, "bytes_per_second", 2.8e12)),
        ("roofline", "failed", "too low", lambda run: run.header.roofline.flops.update({"16-bit": 4e14})),
        ("roofline", "failed", "too high", lambda run: setattr(run.header.roofline, "bytes_per_second", 3e13)),
        ("roofline", "failed", "not be measured", lambda run: setattr(run.header, "roofline", None)),
        ("telemetry", "failed", "nvidia-ml-py", set_telemetry),
        ("telemetry", "failed", "another GPU's", lambda run: set_telemetry(run, sm_mhz=(345, 345))),
        ("telemetry", "unresolved", "Another process", lambda run: set_telemetry(run, other_processes=1)),
        ("identical code", "failed", "slower", lambda run: scale_pr(run, cases.BYTES, 1.02)),
    ],
)
def test_a_check_that_needs_a_gpu_finds_its_fault(h200, check, status, cause, spoil):
    spoil(h200)
    finding = dict(findings_of(Measurement(h200, 1.98e9)))[check]
    assert (finding.status, cause in finding.text) == (status, True), finding


def test_backends_are_refused(tmp_path):
    done = moebench(tmp_path, "doctor", "--self-test", "torch")
    assert (done.status, "a kernel of its own" in done.stderr) == (2, True)
