"""Whole commands against the paced server. Planted changes are large, since the machine may be busy."""

import json

import psutil
import pytest
from commands import SMALL, as_process, write

from moebench.cli import measuring
from moebench.host.process import ManagedProcess
from moebench.host.scratch import scratch_folder
from moebench.runner.serving import server as servers

QUESTIONS = "".join(json.dumps({"question": f"Q{n}?", "answer": n}) + "\n" for n in (7, 7, 8))


def test_a_planted_slowdown_is_found_over_launches_that_cases_share(desk):
    scenario = desk.scenario("warmup: 1\nrequests: 1\ncases: [{name: a}, {name: b, input_tokens: 16}]\n", "--step 15")
    slow = f"server={json.dumps(desk.server('--step 60'))}"
    done = desk.moebench("ab", scenario, "--pr-set", slow, "--launches", 5, "--out", "out")
    assert done.status == 3
    assert [row["verdict"] for row in done.rows if row["metric"] == "tpot_ms"] == ["slower"] * 2
    assert sorted(launch["step"] for launch in desk.journal("helper")) == [15] * 5 + [60] * 5
    sent = [[entry["body"] for entry in desk.journal("body") if entry["step"] == step] for step in (15, 60)]
    assert sent[0] == sent[1]
    rule = json.loads((desk.folder / "out/run.json").read_text())["serving_rule"]
    assert rule == {"margin": 0.01, "looks": [5], "rows": 4, "alpha": 0.05, "early": None}
    report = (desk.folder / "out/report.md").read_text()
    assert "| Case | TTFT ms base | TTFT ms PR | TTFT Δ | TPOT ms base | TPOT ms PR | TPOT Δ |" in report
    assert "Token counts: identical. Greedy text: identical." in report
    assert (desk.folder / "out/serving.png").is_file()


def test_run_gives_times_counts_and_the_acceptance_of_this_run_alone(desk):
    text = "output_tokens: 7\ninput_tokens: 20\nsystem_tokens: 1k\nconcurrency: 3\n"
    (row,) = desk.moebench("run", desk.scenario(text, "--ttft 50 --step 150 --accept 2")).rows
    assert (row["status"], row["input_tokens"], row["output_tokens"], row["failed_requests"]) == ("ok", 1044, 7, 0)
    assert row["acceptance_length"] == 3
    assert row["server_command"][:3] == ["python", "-S", "paced_server.py"]
    assert row["ttft_ms"] >= 50
    assert row["latency_ms"] >= 350
    assert row["tpot_ms"] == pytest.approx(50, rel=0.5)  # by chunks it would be 150
    assert row["step_ms"] == pytest.approx(3 * row["tpot_ms"])


@pytest.mark.parametrize(
    ("fault", "phase", "cause"), [("start", "start-up", "no kernel for 128"), ("request", "warm-up", "illegal memory")]
)
def test_a_server_that_dies_on_the_pr_alone_broke(desk, fault, phase, cause):
    done = desk.moebench("ab", desk.scenario(), "--pr-env", f"PACED_FAULT={fault}", "--out", "out")
    assert (done.status, done.json["headline"].split(":")[0]) == (3, "Broken")
    assert [(row["verdict"], row["pr_status"], row["pr"]) for row in done.rows] == [("broke", "crashed", None)] * 2
    assert f"PR crashed ({phase}): the server exited with status 1: RuntimeError" in done.rows[0]["reason"]
    assert cause in done.rows[0]["reason"]
    assert len(desk.journal("helper")) == 2
    assert "Broke: 1 case" in (desk.folder / "out/report.md").read_text()


def test_a_slow_start_says_what_the_server_is_doing(desk, monkeypatch):
    monkeypatch.setattr(servers, "NEWS_SECONDS", 0.1)
    write(desk.folder, {"slow.py": "import time\nprint('loaded\\n\\x1b[1mcompiling 3 of 9')\ntime.sleep(60)"})
    done = desk.moebench("run", desk.scenario("timeout: 1\n", server="{python} -S slow.py {port}"))
    assert done.rows[0]["status"] == "timeout"
    assert "s. Its last line: compiling 3 of 9\n" in done.stderr


def test_each_case_has_a_status_of_its_own(desk):
    cases = {
        "kills": "server_args: [--fault, long]",
        "after": "server_args: [--fault, long], input_tokens: 8",
        "hangs": "server_args: [--fault, hang], timeout: 2",
        "absent": "server: 'no-such-server {port}'",
        **{fault: f"server_args: [--fault, {fault}]" for fault in ("third", "short", "cache", "no-usage")},
        "strict": "server_args: [--strict]",
    }
    text = "cases:\n" + "".join(f"- {{name: {name}, {keys}}}\n" for name, keys in cases.items())
    done = desk.moebench("run", desk.scenario(text))
    rows, warnings = done.by("case"), "\n".join(done.json["warnings"])
    assert done.status == 3
    assert [row["status"] for row in rows.values()] == ["crashed", "ok", "timeout", "skipped", *["ok"] * 5]
    assert "third: 1 of 3 requests failed (HTTP 500: no slot is free)" in warnings
    assert "short: 3 requests got fewer tokens" in warnings
    assert "cache: 381 prompt tokens came from the prefix cache" in warnings
    assert rows["no-usage"]["tpot_ms"] is rows["no-usage"]["output_tokens"] is None
    assert "refused token ids" in rows["strict"]["notes"][0]
    assert "refused ignore_eos" in rows["strict"]["notes"][1]


def test_two_urls_report_flipped_answers_and_keep_the_key_out(desk):
    key = "a-key-for-this-test"
    write(desk.folder, {"q.jsonl": QUESTIONS})
    base, pr = (desk.url("--key", key, "--reply", f"It is {number}") for number in (7, 8))
    arguments = ["ab", desk.scenario("prompts: q.jsonl\nignore_eos: false\n", server=base), "--launches", 2]
    arguments += ["--pr-set", f"server={pr}/v1", "--base-env", f"OPENAI_API_KEY={key}"]
    done = desk.moebench(*arguments, "--pr-env", f"MOEBENCH_API_KEY={key}", "--out", "out")
    row, warnings = done.rows[0], "\n".join(done.json["warnings"])
    assert (row["base_accuracy"], row["pr_accuracy"]) == pytest.approx((2 / 3, 1 / 3))
    assert (row["answers_lost"], row["answers_gained"], row["same_text"], row["same_token_counts"]) == (
        2,
        1,
        False,
        True,
    )
    assert "cannot show launch noise" in warnings
    assert "accuracy fell" in warnings
    refused = desk.moebench(*arguments, "--pr-env", "MOEBENCH_API_KEY=a-mistaken-key", "--out", "refused")
    assert "HTTP 401" in refused.rows[0]["reason"]
    assert key not in desk.stored_text("out")
    assert "a-mistaken-key" not in desk.stored_text("refused") + refused.stdout


def test_a_url_needs_no_interpreter_with_torch_and_stored_runs_compare(desk):
    write(desk.folder, {"python": "#!/bin/sh\nexit 1\n"})
    (desk.folder / "python").chmod(0o755)
    for out in ("one", "two"):
        assert desk.moebench("run", desk.scenario(server=desk.url()), "--python", "./python", "--out", out).status == 0
    done = desk.moebench("compare", "one", "two", "--strict")
    assert (done.status, [row["verdict"] for row in done.rows]) == (4, ["unresolved"] * 2)
    assert done.rows[0]["same_text"] is True
    desk.started[1].stop()
    assert "connection refused" in desk.moebench("run", "s.yaml").rows[0]["reason"]


def test_one_url_on_both_sides_never_gets_a_cache_salt_twice(desk):
    desk.moebench("ab", desk.scenario(server=desk.url()), "--pr-env", "A=1", "--launches", 2)
    salts = [entry["body"]["cache_salt"] for entry in desk.journal("body")]
    assert len(set(salts)) == len(salts) > 20


def test_a_budget_leaves_pairs_for_resume(desk):
    arguments = ["ab", desk.scenario(), "--pr-env", "A=1", "--launches", 3, "--out", "out"]
    row = desk.moebench(*arguments, "--budget", 0.001).rows[0]
    assert (row["pairs"], row["verdict"]) == (1, "unresolved")
    assert "--resume" in row["reason"]
    assert "--launches was 3" in desk.moebench(*arguments, "--resume", "--launches", 4).stderr
    assert desk.moebench(*arguments, "--resume").rows[0]["pairs"] == 3
    assert len(desk.journal("helper")) == 6


def test_a_settled_run_can_go_on_to_a_later_look(desk, monkeypatch):
    monkeypatch.setattr(measuring, "SERVING_LOOKS", (4, 5, 6))
    # A stall can deliver a reply's two tokens at once, and a launch with only that reply would have no TPOT.
    scenario = desk.scenario("warmup: 1\nrequests: 3\noutput_tokens: 2\n", "--ttft 40 --step 40")
    arguments = ["ab", scenario, "--pr-env", "A=1", "--margin", 99, "--out", "out", "--resume"]
    assert [row["verdict"] for row in desk.moebench(*arguments).rows] == ["same"] * 2
    assert len(desk.journal("helper")) == 8
    assert "can now only be one of 4, 5, 6" in desk.moebench(*arguments, "--launches", 7).stderr
    assert desk.moebench(*arguments, "--launches", 5).status == 0
    assert len(desk.journal("helper")) == 10


def test_kernel_and_serving_cases_give_one_report(desk, monkeypatch):
    workers = []

    def note_workers(*arguments):
        workers.append([child for child in psutil.Process().children() if child not in earlier])
        return ManagedProcess(*arguments)

    scratch_folder()  # its remover is a child too
    earlier = psutil.Process().children()
    monkeypatch.setattr(servers, "ManagedProcess", note_workers)
    write(desk.folder, {"k.yaml": SMALL})
    arguments = ["k.yaml", desk.scenario(), "--set", "tokens=2", "--pr-set", "seed=0", "--budget", 0.001]
    done = desk.moebench("ab", *arguments, "--out", "out")
    assert [(row["metric"], row["pr_status"]) for row in done.rows] == [
        (m, "ok") for m in ("time_us", "ttft_ms", "tpot_ms")
    ]
    assert workers[0] == []
    header = json.loads((desk.folder / "out/run.json").read_text())
    assert header["rule"]["rows"] == header["serving_rule"]["rows"] == 3
    assert desk.moebench("run", desk.scenario(), "--set", "tokens=2").status == 2


def test_only_serving_loads_the_http_client_and_nothing_loads_torch(desk):
    write(desk.folder, {"k.yaml": SMALL})
    for arguments, absent in ((["k.yaml", "--dry-run"], "aiohttp"), ([desk.scenario()], "torch")):
        done = as_process(desk.folder, "run", *arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.status, "click" in imported, absent in imported) == (0, True, False)


def test_the_row_says_when_the_load_was_not_reached_and_when_tokens_had_no_chunk(desk):
    scenario = desk.scenario("concurrency: 4\nwarmup: 1\noutput_tokens: 13\n", "--accept 3 --strict")
    notes = " ".join(desk.moebench("run", scenario).rows[0]["notes"])
    assert ("never reached" in notes, "more tokens than it sent chunks" in notes) == (True, True)
