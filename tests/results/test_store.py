import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import moebench
from moebench.cli import cli
from moebench.errors import InputError
from moebench.results import store
from moebench.results.records import CaseRecord, Environment, Header, Outcome, Record, SideRecord

RESULTS = Path(__file__).parents[2] / "results"


def header(tokens=(1,), device="card", backend="torch", hidden=64):
    environment = Environment(device=device, gpu=True, python="3", torch="2")
    cases = [
        CaseRecord(
            name=f"m {backend} tokens={n}",
            kind="kernel",
            sides={"run": {"tokens": n, "backend": backend, "hidden": hidden}},
        )
        for n in tokens
    ]
    sides = [SideRecord(name="run", environment=environment)]
    return Header(moebench="0", created="", command=[], scenarios={}, sides=sides, environment=environment, cases=cases)


def stored(folder, times, **facts):
    """`times` maps token counts to microseconds, or to None for a wrong result."""
    with store.recording(folder, header(tuple(times), **facts)) as recorder:
        for case, time in zip(recorder.run.header.cases, times.values(), strict=True):
            outcome = Outcome(status="ok", samples_us=[time] * 6) if time else Outcome(status="wrong", reason="é")
            recorder.append(Record(case=case.name, replicate=0, sides={"run": outcome}))
    return folder


def compare(*arguments):
    done = CliRunner().invoke(cli, ["compare", *map(str, arguments), "--to", "json"], catch_exceptions=False)
    document = json.loads(done.stdout)
    return done.exit_code, {row["tokens"]: row for row in document["rows"]}, document


def test_a_cut_at_any_byte_loses_at_most_the_last_record(tmp_path):
    whole = (stored(tmp_path, {1: 5.0, 2: None}) / "records.jsonl").read_bytes()
    extra = Record(case="extra", replicate=0, sides={})
    for length in range(len(whole) + 1):
        (tmp_path / "records.jsonl").write_bytes(whole[:length])
        with store.recording(tmp_path, header()) as recorder:
            recorder.append(extra)
        assert len(store.read_run(tmp_path).records) == whole[: length + 1].count(b"\n") + 1


def test_damage_a_newer_format_and_a_second_writer_are_named(tmp_path):
    records = stored(tmp_path, {1: 5.0}) / "records.jsonl"
    with store.recording(tmp_path, header()), pytest.raises(InputError, match="another moebench"):
        stored(tmp_path, {1: 5.0})
    records.write_text("{}\n" + records.read_text())
    with pytest.raises(InputError, match=r"records\.jsonl:1: damaged"):
        moebench.load(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99, "moebench": "9.0"}')
    with pytest.raises(InputError, match=r"format 99, from moebench 9\.0"):
        moebench.load(tmp_path)


def test_one_run_a_side_carries_statuses_but_no_verdict_on_time(tmp_path):
    base, pr = stored(tmp_path / "a", {1: 10.0, 2: 10.0, 3: 10.0}), stored(tmp_path / "b", {1: 20.0, 2: None, 4: 1.0})
    status, rows, document = compare(base, pr)
    verdicts = {tokens: row["verdict"] for tokens, row in rows.items()}
    assert (status, verdicts) == (3, {1: "unresolved", 2: "broke", 3: "unmatched", 4: "unmatched"})
    assert (rows[1]["delta"], rows[1]["low"]) == (pytest.approx(1), None)
    assert (rows[3]["reason"], rows[4]["reason"]) == ("only the base has this case", "only the PR has this case")
    assert "not interleaved" in document["warnings"][0]
    assert [compare(base, base, *strict)[0] for strict in ((), ("--strict",))] == [0, 4]


def test_a_glob_gives_replicates_unless_they_are_unlike_or_copies(tmp_path):
    for number, noise in enumerate((0.999, 1.0, 1.001, 1.0005)):
        stored(tmp_path / f"base-{number}", {1: 10 * noise, 2: 10 * noise})
        stored(tmp_path / f"pr-{number}", {1: 12 * noise, 2: 10 * noise}, backend="vllm")
        stored(tmp_path / f"far-{number}", {1: 12 * noise, 2: 10 * noise}, device="another card")
        shutil.copytree(tmp_path / "pr-0", tmp_path / f"copy-{number}")
    status, rows, document = compare(tmp_path / "base-*", tmp_path / "pr-*")
    assert (status, rows[1]["verdict"], rows[2]["verdict"]) == (3, "slower", "same")
    assert document["geomean"]["low"] < 1.2**0.5 - 1 < document["geomean"]["high"]
    for name, reason in (("far", "different devices"), ("copy", "appears twice")):
        status, rows, _ = compare(tmp_path / "base-*", tmp_path / f"{name}-*")
        assert (status, rows[1]["verdict"], reason in rows[1]["reason"]) == (0, "unresolved", True)


def test_a_name_that_means_another_case_is_not_compared(tmp_path):
    status, rows, _ = compare(stored(tmp_path / "a", {1: 10.0}), stored(tmp_path / "b", {1: 20.0}, hidden=128))
    assert (status, rows[1]["verdict"], rows[1]["delta"]) == (1, "unmatched", None)


def test_the_committed_runs_open_whole():
    versus = moebench.load(RESULTS / "h200-versus-vllm").set_index("case")
    assert list(versus.status) == ["ok"] * 476
    assert versus.time_us["qwen3-30b-a3b bf16 triton tokens=1"] == pytest.approx(19.455, abs=0.01)
    assert moebench.load(RESULTS / "h200-identical").verdict.value_counts().to_dict() == {"same": 206, "unresolved": 1}
    assert moebench.load(RESULTS / "h200-tuned-deepseek").verdict.value_counts().to_dict() == {"faster": 16, "same": 2}


def test_a_geometric_mean_has_no_interval_where_runs_lack_different_cases(tmp_path):
    for name, times in {"0": {1: 10.0}, "1": {1: 10.1, 2: 99.0}, "2": {2: 98.0}}.items():
        stored(tmp_path / f"base-{name}", times)
        stored(tmp_path / f"pr-{name}", {tokens: time + 0.01 for tokens, time in times.items()})
    geomean = compare(tmp_path / "base-*", tmp_path / "pr-*")[2]["geomean"]
    assert (geomean["rows"], geomean["low"]) == (2, None)


def test_records_that_a_power_cut_left_as_zeros_are_a_torn_line(tmp_path):
    (stored(tmp_path, {1: 5.0}) / "records.jsonl").write_bytes(bytes(512))
    assert list(store.read_run(tmp_path).records) == []


def test_a_run_starts_under_a_cap_on_memory(tmp_path):
    (tmp_path / "records.jsonl").touch()
    code = (
        "import resource, pathlib; from moebench.results.lines import RecordLines\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))\n"
        "assert not RecordLines(pathlib.Path('records.jsonl'), [])"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=False).returncode == 0
