"""The whole command, with real workers on made-up cards."""

import json
import os
import shlex
from collections import Counter
from pathlib import Path
from threading import Thread

import pytest
from commands import SMALL, commit, start, wait_for, write
from tuning.command import journal, tables, tune
from tuning.planted import SLOW_AT

from moebench.host.gpu_lock import gpu_lock
from moebench.results import store

pytestmark = pytest.mark.xdist_group("tuning")
SCENARIO = f"{SMALL}tokens: [1, 8]\ntiming: eager\n"
BEST = {"design": "tiled", "tokens": 16, "rows": 128, "depth": 128, "warps": 8, "stages": 3, "sort": False}
BEST |= {"swap": False, "splits": 1, "halvings": 0}
FILE = "portable,H=64,I=32,E=4,top_k=2,format=bf16,device_name=CPU.json"


def test_a_search_outlives_faulty_candidates_and_its_own_death(python, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "1")
    commit(tmp_path, {"s.yaml": SCENARIO})
    out, options = Path("tuned tiles"), ["--python", python, "--looks", "2", "--to", "json"]
    killed = start(tmp_path, "tune", "s.yaml", "--out", out, *options)
    wait_for(lambda: len(journal(out)) > 8 or killed.poll() is not None)
    killed.kill()
    _, said = killed.communicate()
    before = journal(out)
    assert len(before) > 8, said
    assert not journal(out, "tuned")
    with (out / "trials.jsonl").open("a") as file:
        file.write('{"kind": "tri')

    assert "already holds a tuning" in tune("s.yaml", "--out", out, *options).stderr
    changed = tune("s.yaml", "--set", "tokens=2", "--out", out, "--resume", *options)
    assert (changed.status, "the cases of hidden=64" in changed.stderr) == (2, True)

    done = tune("--out", out, "--resume", *options)
    assert done.status == 0, done.stderr
    assert journal(out)[: len(before)] == before
    assert [(row["verdict"], round(row["base"]), round(row["pr"])) for row in done.rows] == [("faster", 144, 100)] * 2
    table = tables(out)[FILE]
    assert {size: entry for size, entry in table.items() if entry} == {"1": BEST, "8": BEST}
    assert table[str(SLOW_AT)] is None
    assert "faster" in (out / "report.md").read_text()

    failures = [trial for trial in journal(out, "trial") if trial["status"] != "ok"]
    reasons = " ".join(trial["reason"] for trial in failures)
    assert "SIGSEGV" in reasons
    assert "an illegal instruction" in reasons
    assert {(trial["stage"], trial["status"]) for trial in failures} >= {
        ("compile", "crashed"),
        ("search", "wrong"),
        ("soak", "wrong"),
    }
    for config in (trial["config"] for trial in failures):  # and no innocent one
        assert (config["rows"], config["warps"]) == (128, 8)
        assert config["stages"] != 3 or config["depth"] != 128

    entries, records = journal(out), (out / store.RECORDS).read_bytes()
    assert tune("--out", out, "--resume", *options).rows == done.rows
    assert (journal(out), (out / store.RECORDS).read_bytes()) == (entries, records)


def test_a_budget_that_is_too_short_still_gives_a_table_and_resumes(python):
    write(Path(), {"s.yaml": SCENARIO})
    options = ["--python", python, "--looks", "2", "--to", "json"]
    with gpu_lock(f"{os.environ['CARD_PREFIX']}-0", lambda: None):
        results = []
        command = Thread(target=lambda: results.append(tune("s.yaml", "--set", "tokens=1", "--budget", 1e-3, *options)))
        command.start()
        wait_for(lambda: list(Path().glob("results/*/tuning.json")) or results)
        (out,) = Path("results").iterdir()
        command.join(1)
        assert not journal(out)
    command.join()
    assert "Waiting for another moebench" in results[0].stderr
    assert not any(tables(out)[FILE].values())
    assert "The budget ended the search" in (out / "report.md").read_text()

    done = tune("--resume", *options)
    assert [row["verdict"] for row in done.rows] == ["faster"]
    assert tables(out)[FILE]["1"] == BEST
    assert not any(tables(out / "earlier-1")[FILE].values())
    assert store.is_run(out / "earlier-1")
    words = shlex.split(store.read_header(out).shell_line)
    assert words[:2] == ["moebench", "ab"]
    assert words[words.index("--pr-env") + 1].endswith(f"{out}/configs")


def test_targets_spread_over_cards_and_outlive_one(python, monkeypatch):
    monkeypatch.setenv("LOSE_CARD", "1")
    write(Path(), {"s.yaml": SCENARIO})
    sweep = ["--set", "tokens=1", "--set", "experts=[4, 6]"]
    done = tune("s.yaml", *sweep, "--gpus", "0,1", "--python", python, "--looks", "2", "--out", "a", "--to", "json")
    assert [row["verdict"] for row in done.rows] == ["faster"] * 2
    assert "Lost gpu-" in done.stderr
    assert [table["1"] for table in tables("a").values()] == [BEST] * 2
    ended = {entry["target"]: entry["card"] for entry in journal("a", "tuned")}
    (survivor,) = set(ended.values())
    assert len(journal("a", "tuned")) == 2
    visits = Counter(target for target, _ in {(trial["target"], trial["card"]) for trial in journal("a", "trial")})
    assert sorted(visits.values()) == [1, 2]
    for target in ended:  # the card that confirmed a winner has timed the old tiles for itself
        own = [trial for trial in journal("a", "trial") if (trial["target"], trial["card"]) == (target, survivor)]
        assert own[0]["config"] is None


def test_one_chosen_card_serves_the_search_and_the_comparison(python):
    write(Path(), {"s.yaml": SCENARIO})
    done = tune("s.yaml", "--set", "tokens=1", "--gpus", "1", "--budget", 1e-3, "--python", python, "--out", "a")
    assert done.status == 0, done.stderr
    cards = {record.card for records in store.read_run(Path("a")).records.values() for record in records}
    assert cards == {entry["card"] for entry in journal("a")}


def test_a_table_that_the_backend_never_read_voids_the_report(python, monkeypatch):
    monkeypatch.setenv("IGNORE_TABLES", "1")
    write(Path(), {"s.yaml": SCENARIO})
    done = tune("s.yaml", "--budget", 1e-3, "--python", python)
    assert (done.status, done.stdout, "ran without reading its table" in done.stderr) == (1, "", True)


def test_unlike_cards_are_refused(python, monkeypatch):
    monkeypatch.setenv("CARDS", "A,B")
    write(Path(), {"s.yaml": SCENARIO})
    done = tune("s.yaml", "--gpus", "0,1", "--python", python, "--out", "a")
    assert (done.status, "Card A against Card B" in done.stderr) == (2, True)
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("arguments", "variables", "reason"),
    [(["--backend", "vllm-triton"], {}, "vLLM is not installed"), ([], {"FREE_BYTES": "1000"}, "not enough memory")],
)
def test_nothing_to_tune_says_why(python, monkeypatch, arguments, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    write(Path(), {"s.yaml": SCENARIO})
    done = tune("s.yaml", *arguments, "--python", python)
    assert (done.status, "nothing could be tuned" in done.stderr, reason in done.stderr) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "backend=vllm"], "only triton, vllm-triton, sglang-triton can be tuned. Choose one with --backend"),
        (["--set", "routing=[uniform, balanced]"], "would share one tuned file, but differ in routing"),
        (["--backend", "vllm-triton", "--set", "format=[bf16, fp16]"], "differ in format"),
        (["--backend", "vllm-triton", "--set", "hidden=[64, 128]"], "differ in hidden"),
        (["--resume"], "--resume found no `moebench tune`"),
        (["--out", "run"], "already holds a run"),
        (["--out", "later", "--resume"], "tuned by a later moebench"),
        (["--out", "damaged", "--resume"], "tuning.json is damaged"),
        (["--budget", "0"], "--budget"),
        (["--gpus", "0", "--ray", "auto"], "either --gpus"),
    ],
)
def test_bad_input_is_named_before_anything_starts(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    folders = {
        "run/run.json": "{}",
        "later/tuning.json": json.dumps({"format_version": 99}),
        "damaged/tuning.json": "[]",
    }
    write(tmp_path, {"s.yaml": SCENARIO, **folders})
    done = tune("s.yaml", *arguments)
    assert (done.status, message in done.stderr) == (2, True), done.stderr
    assert not Path("results").exists()


def test_a_dry_run_lists_the_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"s.yaml": SCENARIO}))
    assert [row["tokens"] for row in tune("s.yaml", "--dry-run", "--to", "json").rows] == [1, 8]
    assert not Path("results").exists()
