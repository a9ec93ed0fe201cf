"""Times from different conditions are never mixed without a word."""

from pathlib import Path

import pytest

from moebench.compare.build import compare_results, document_of
from moebench.errors import InputError
from moebench.results import store
from moebench.results.records import CaseRecord, Environment, Header, Outcome, Record, SideRecord
from moebench.runner.resume import check_resumable

KEYS = {"backend": "torch", "format": "bf16", "tokens": 1}


def run(time_us=10.0, timing="eager", gpu=False, threads=1, cpu="Xeon", card="cpu-1", **side):
    environment = Environment(device="H200" if gpu else "CPU", gpu=gpu, python="3", torch="2", threads=threads)
    header = Header(
        **{"moebench": "0", "created": "", "command": [], "scenarios": {}, "environment": environment, "cpu": cpu},
        sides=[SideRecord(name="run", environment=environment, **side)],
        cases=[CaseRecord(name="a", kind="kernel", sides={"run": KEYS | {"timing": timing}})],
    )
    outcome = Outcome(status="ok", samples_us=[time_us])
    return store.Run(header, {"a": [Record(case="a", replicate=0, sides={"run": outcome}, card=card)]})


@pytest.mark.parametrize(
    ("both", "pr", "reason"),
    [
        ({}, {}, None),
        ({}, {"threads": None, "cpu": None}, None),  # a run of the first release
        ({}, {"card": "cpu-2"}, "the runs were timed on the CPUs of different hosts"),
        ({}, {"threads": 4}, "the runs computed with different numbers of threads"),
        ({"gpu": True}, {"cpu": "EPYC"}, "the runs come from different CPUs (EPYC, Xeon)"),
        ({"gpu": True, "timing": "graph"}, {"cpu": "EPYC", "card": "gpu-2"}, None),
    ],
)
def test_stored_runs_get_a_verdict_only_if_their_hosts_could_not_be_the_cause(both, pr, reason):
    base = [run(10 + step / 100, **both, commit=str(step), dirty=bool(step)) for step in range(3)]
    (row,) = compare_results(base, [run(20 + step / 100, **both, **pr) for step in range(3)], 0.01, "").rows
    assert (row["verdict"], row["reason"]) == ("unresolved" if reason else "slower", reason)


def test_a_run_resumes_only_with_its_threads_and_its_kind_of_cpu(tmp_path):
    check_resumable(tmp_path, run(threads=None, cpu=None).header, run().header)
    check_resumable(tmp_path, run(timing="graph").header, run(timing="graph", cpu="EPYC").header)
    with pytest.raises(InputError, match="threads of the run side was 1 and is 2"):
        check_resumable(tmp_path, run().header, run(threads=2).header)
    with pytest.raises(InputError, match="the CPU was Xeon and is EPYC"):
        check_resumable(tmp_path, run().header, run(cpu="EPYC").header)


def test_a_process_that_idles_at_each_launch_is_named():
    stored = store.read_run(Path(__file__).parents[2] / "results" / "h200-versus-vllm")
    stored.records = dict(stored.records)
    assert [warning.partition(" µs")[0] for warning in document_of(stored).warnings] == [
        "The process of triton idled for about 0.19",
        "The process of vllm idled for about 0.32",
    ]
    for case in (case for case in stored.header.cases if case.sides["run"]["backend"] == "triton"):
        outcome = stored.records[case.name][0].sides["run"]
        launches = sum(launch.count for launch in outcome.launches)
        outcome.samples_us = [time - 0.16 * launches for time in outcome.samples_us]
    (warning,) = document_of(stored).warnings
    assert warning.startswith("The process of vllm idled for about 0.32 µs at each kernel launch")
