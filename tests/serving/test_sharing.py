"""Many launches alive at once. The paced server's memory is a lock, and a stand-in reports the GPU's free bytes."""

import json
import re
from itertools import groupby, pairwise
from types import SimpleNamespace

import pytest
from commands import write

from moebench.runner.serving import capacity, group

AS_VLLM = """import json, os, sys
flags = dict(zip(sys.argv, sys.argv[1:]))
traces = json.loads(flags["--profiler-config"])["torch_profiler_dir"]
words = ["--port", flags["--port"], "--journal", "journal", "--profile", traces]
os.execv(sys.executable, [sys.executable, "-S", "paced_server.py", *words])
"""


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(capacity, "usable_cores", lambda: 8)


def with_gpu(monkeypatch, free_bytes):
    monitor = SimpleNamespace(free_bytes=lambda: free_bytes, process_ids=list, bytes_of=lambda pids: 2**30)
    of = group.ServerGroups.of
    monkeypatch.setattr(group.ServerGroups, "of", lambda self, cases, state, _: of(self, cases, state, monitor))


def with_vllm(desk):
    packages = dict.fromkeys(["vllm/__init__.py", "vllm/entrypoints/__init__.py"], "")
    write(desk.folder, packages | {"vllm/entrypoints/cli/main.py": AS_VLLM})
    return desk.scenario("model: qwen3-30b-a3b\nweights: dummy\nlayers: 4\nexperts: 8\nwarmup: 1\n", server="vllm")


def ab(desk, scenario, launches, *more):
    return desk.moebench("ab", scenario, "--pr-env", "A=1", "--launches", launches, "--out", "out", *more)


def pr_command(desk):
    first = (desk.folder / "out/records.jsonl").read_text().splitlines()[0]
    return json.loads(first)["sides"]["pr"]["serving"]["command"]


def report(desk):
    return (desk.folder / "out/report.md").read_text()


def test_launches_are_alive_together_and_take_turns_request_by_request(desk):
    done = ab(desk, desk.scenario("requests: 4\nwarmup: 1\noutput_tokens: 5\n"), 3)
    entries = desk.journal("pid")
    assert [("helper" in entry) for entry in entries[:7]] == [True] * 6 + [False]
    timed = [entry["pid"] for entry in entries[12:] if entry["body"]["max_tokens"] == 5]
    assert (len(timed), len(set(timed))) == (24, 6)
    assert max(len(list(run)) for _, run in groupby(timed)) == 2
    assert (done.rows[0]["sharing"], done.rows[0]["most_alive"]) == (["together"], 6)
    assert done.rows[0]["first_token_requests"] >= 8
    assert "were alive together and took turns, up to 6 at once" in report(desk)
    assert len({launch["inductor"] for launch in desk.journal("helper")}) == 6


@pytest.mark.parametrize(("room", "sharing"), [(3, "together"), (1, "alone")])
def test_servers_that_lack_memory_beside_others_start_again_with_fewer(desk, room, sharing):
    done = ab(desk, desk.scenario(flags=f"--room {room}"), 3)
    assert [(row["pr_status"], row["base_status"], row["pairs"]) for row in done.rows] == [("ok", "ok", 3)] * 2
    assert done.rows[0]["sharing"] == [sharing]
    assert re.search("going on with fewer.*CUDA out of memory", done.stderr)
    records = [json.loads(line) for line in (desk.folder / "out/records.jsonl").read_text().splitlines()]
    assert all(len({len(own["serving"]["first_token_ms"]) for own in r["sides"].values()}) == 1 for r in records)


def test_a_pr_that_fails_requests_for_one_token_broke(desk):
    done = ab(desk, desk.scenario("requests: 1\nwarmup: 1\n"), 1, "--pr-env", "PACED_FAULT=one")
    assert (done.status, done.rows[0]["verdict"], done.rows[0]["pr_failed_requests"]) == (3, "broke", 1)


def test_a_server_is_crashed_only_if_it_lacks_memory_alone(desk):
    done = ab(desk, desk.scenario(), 3, "--pr-env", "PACED_ROOM=0")
    assert (done.status, done.rows[0]["verdict"], done.rows[0]["base_status"]) == (3, "broke", "ok")
    assert "out of memory" in done.rows[0]["reason"]


def test_vllm_gets_a_kv_cache_for_its_workload_and_as_many_launches_as_fit(desk, monkeypatch):
    with_gpu(monkeypatch, 18e9)
    monkeypatch.setattr(capacity, "USABLE_HOST", 100)
    row = ab(desk, with_vllm(desk), 4).rows[1]
    flags = dict(pairwise(pr_command(desk)))
    needed = 1024 * 4 * 2 * 4 * 128 * 2  # tokens, layers, keys and values, heads, their size, bytes
    assert (flags["--max-model-len"], 1 < int(flags["--kv-cache-memory-bytes"]) / needed < 3) == ("1024", True)
    assert (row["most_alive"], row["pairs"], len(desk.journal("helper"))) == (4, 4, 8)
    assert "8 experts" in report(desk)
    assert "1.000 GiB of GPU memory on the base" in report(desk)


def test_servers_that_do_not_fit_together_sleep_in_turn(desk, monkeypatch):
    with_gpu(monkeypatch, 5e9)
    monkeypatch.setattr(capacity, "USABLE_HOST", 100)
    monkeypatch.setenv("PACED_ROOM", "1")
    done = ab(desk, with_vllm(desk), 2)
    assert (done.rows[0]["sharing"], done.rows[0]["pairs"], len(desk.journal("helper"))) == (["sleeping"], 2, 4)
    assert "--enable-sleep-mode" in pr_command(desk)
    assert "gpu_step_ms" in {detail["metric"] for detail in done.json["details"]}
    assert "took turns by sleeping and waking" in report(desk)


def test_profiles_name_the_kernels_that_changed_appeared_and_went(desk):
    scenario = desk.scenario("output_tokens: 8\nrequests: 2\nwarmup: 1\n", "--profile {profile}")
    base, pr = "attention=1000,experts=2000,sum=100", "attention=1000,experts=2100,fused_sum=50"
    kernels = ["--base-env", f"PACED_KERNELS={base}", "--pr-env", f"PACED_KERNELS={pr}"]
    done = ab(desk, scenario, 4, *kernels, "--gate", "kernel_us")
    details = {detail["name"] or detail["metric"]: detail for detail in done.json["details"]}
    verdicts = [details[name]["verdict"] for name in ("attention", "experts", "sum", "fused_sum", "gpu_step_ms")]
    assert (verdicts, done.status) == (["same", "slower", "gone", "appeared", "slower"], 3)
    assert details["gpu_step_ms"]["base"] == pytest.approx(3.1, rel=0.001)
    assert details["gpu_prompt_ms"]["pr"] == pytest.approx(5 * 3.15, rel=0.001)
    assert details["experts"]["share"] == pytest.approx(0.1 / done.rows[1]["base"], rel=0.05)
    net = details["replaced_us"]
    assert (net["verdict"], net["delta"]) == ("faster", pytest.approx(-0.5, abs=0.001))
    assert "| `(replaced, in all)` |" in report(desk)
    assert re.search(r"decoding waits for the host.* carries the answer: \+1\.6\d% \(.* to .*\), slower", report(desk))
    assert "| `experts` |" in report(desk)
    for pid in {entry["pid"] for entry in desk.journal("command")}:  # no timed request follows a profile
        own = [entry.get("command") for entry in desk.journal("pid") if entry["pid"] == pid]
        assert own[own.index("/start_profile") :] == ["/start_profile", None, "/stop_profile"] * 2


def test_runs_with_different_cases_share_one_table(desk):
    for name in "ab":
        scenario = desk.scenario(f"cases: [{{name: {name}, launches: 2}}]\n")
        assert desk.moebench("ab", scenario, "--pr-env", "A=1", "--out", name).rows[0]["pairs"] == 2
    both, alone = desk.moebench("report", "a", "b"), desk.moebench("report", "a")
    assert [row["case"] for row in both.rows] == ["a", "a", "b", "b"]
    assert both.rows[1]["base"] == alone.rows[1]["base"]
    assert both.rows[1]["high"] > alone.rows[1]["high"]
    desk.moebench("ab", scenario, "--pr-env", "A=2", "--out", "c")
    assert "settings of the pr side differ" in desk.moebench("report", "a", "c").stderr
    assert "'b' is in two of the runs" in desk.moebench("report", "b", "./b").stderr


def test_ranges_of_lengths_are_the_same_on_both_sides_and_a_sweep_of_load_is_plotted(desk):
    text = "input_tokens: 10-40\noutput_tokens: 2-6\nrequests: 8\nwarmup: 1\nconcurrency: [2, 4]\n"
    ab(desk, desk.scenario(text), 1)
    lengths = [
        sorted((len(e["body"]["prompt"]), e["body"]["max_tokens"]) for e in desk.journal("body") if e["pid"] == pid)
        for pid in (launch["pid"] for launch in desk.journal("helper"))
    ]
    assert lengths[0] == lengths[1]
    inputs, outputs = map(set, zip(*lengths[0], strict=True))
    assert (len(inputs) > 4, len(outputs) > 2) == (True, True)
    assert (inputs <= set(range(10, 41)), outputs <= set(range(2, 7))) == (True, True)
    assert (desk.folder / "out/load.png").is_file()
    assert json.loads((desk.folder / "out/run.json").read_text())["serving_rule"]["looks"] == [1]
