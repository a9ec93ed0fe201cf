"""`evaluate`, with the real lm-eval as .ci/install-lm-eval leaves it, a small local task and local servers."""

import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from commands import commit, is_gone, start, wait_for, write

from moebench.results.records import Outcome
from moebench.runner.serving import evaluation
from moebench.runner.serving.lm_eval import Finished
from moebench.runner.session import CaseFailed

pytestmark = pytest.mark.slow
TASK = """\
task: sums
dataset_path: json
dataset_kwargs: {data_files: {test: sums.jsonl}}
test_split: test
doc_to_text: "Question: {{question}}\\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["Question:"], max_gen_toks: 6}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
filter_list:
- {name: last, filter: [{function: regex, regex_pattern: "#### (\\\\d+)", group_select: -1}, {function: take_first}]}
- {name: whole, filter: [{function: take_first}]}
"""
SUMS = "".join(json.dumps({"question": f"What is {n} + 100?", "answer": str(n + 100)}) + "\n" for n in range(40))


@pytest.fixture
def task(desk):
    return write(desk.folder, {"sums.yaml": TASK, "sums.jsonl": SUMS, ".gitignore": "journal\nout\nhub\n"})


@pytest.fixture
def lm_eval(task, need, monkeypatch):
    folder = Path(os.environ.get("MOEBENCH_TEST_LM_EVAL", "/nowhere"))
    need((folder / "installed").is_file(), "lm-eval (.ci/install-lm-eval, MOEBENCH_TEST_LM_EVAL)")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(task / "hub")}.items():
        monkeypatch.setenv(name, value)


def wrong(numbers):
    return "PACED_WRONG=" + ",".join(str(100 + number) for number in numbers)


def test_ab_pairs_the_answers_survives_ctrl_c_and_leaves_the_timed_launches_alone(desk, lm_eval):
    scenario = desk.scenario("evaluate: sums.yaml\nconcurrency: 4\ncases: [{name: a}, {name: b, input_tokens: 9}]\n")
    commit(desk.folder, {})
    command = ["ab", scenario, "--base", "HEAD", "--launches", 1, "--out", "out", "--gate", "accuracy"]
    command += ["--base-env", wrong([0, 1]), "--pr-env", wrong(range(1, 16))]
    process = start(desk.folder, *command)
    wait_for(lambda: len(desk.journal("helper")) == 2 or process.poll() is not None)  # the base's answers are stored
    children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    wait_for(lambda: all(map(is_gone, children)))
    assert desk.moebench("report", "out").json["details"][0]["reason"] == "the PR is not evaluated yet"

    done = desk.moebench(*command, "--resume")
    first, second = (detail for detail in done.json["details"] if detail["metric"] == "accuracy")
    assert (done.status, first | {"case": "b"}) == (3, second)
    assert (first["name"], first["base"], first["pr"], first["verdict"]) == ("sums", 38 / 40, 25 / 40, "worse")
    assert (first["lost"], first["gained"], first["measure"]) == (14, 1, "exact_match,last")
    assert first["low"] < first["delta"] == pytest.approx(25 / 38 - 1) and first["delta"] < first["high"] < 0
    assert done.json["headline"].endswith("Accuracy is worse on sums")
    asked, timed = ([e for e in desk.journal("body") if bool(e["body"].get("stream")) == on] for on in (False, True))
    assert len(asked) == 2 * 40  # once a side, for both cases and both commands
    assert not {entry["pid"] for entry in asked} & {entry["pid"] for entry in timed}
    assert {row["pairs"] for row in done.rows} == {1}
    assert "What is" not in desk.stored_text("out")


def test_run_asks_a_running_server_by_chat_with_its_key_and_says_why_others_fail(desk, lm_eval, monkeypatch):
    monkeypatch.setenv("MOEBENCH_API_KEY", "a-long-secret")
    faults = ("--wrong=103", "--fault=refuse", "--fault=stall")
    good, bad, slow = (desk.url("--key", "a-long-secret", fault) for fault in faults)
    text = f"evaluate: sums.yaml:10\nendpoint: chat\ncases:\n- name: good\n- {{name: bad, server: '{bad}'}}\n"
    text += f"- {{name: slow, server: '{slow}', timeout: 3}}\n"
    done = desk.moebench("run", desk.scenario(text, server=good), "--out", "out")
    rows = done.by("case")
    assert (done.status, rows["good"]["accuracy"], rows["good"]["scores"][0]["questions"]) == (0, 0.9, 10)
    assert (rows["bad"]["status"], rows["bad"]["accuracy"]) == ("ok", None)
    assert any("HTTP 400" in text and "exceeds the context" in text for text in rows["bad"]["warnings"])
    assert "the evaluation failed: lm-eval got no answer within 3 s (the key `timeout`)" in rows["slow"]["warnings"]
    assert "90.00%" in desk.stored_text("out") and "a-long-secret" not in desk.stored_text("out")


def test_the_builtin_server_gets_no_stop_and_its_dummy_weights_are_named(desk, lm_eval):
    text = "model: tiny\nevaluate: sums.yaml:3\ninput_tokens: 4\nrequests: 1\nwarmup: 1\n"
    shown = desk.moebench("run", desk.scenario(text, server="builtin"), to="markdown").stdout
    assert "| 3 | 0.00% |" in shown
    assert "with dummy weights, the replies are not a real model's" in shown


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gsm8l", "no such task. Did you mean 'gsm8k'?"), ("likely.yaml", "output_type is generate_until")],
)
def test_a_task_that_cannot_run_is_refused_before_any_server(desk, lm_eval, name, cause):
    write(desk.folder, {"likely.yaml": TASK.partition("generation_kwargs")[0] + "output_type: loglikelihood\n"})
    done = desk.moebench("run", desk.scenario(f"evaluate: {name}\n"))
    assert (done.status, desk.journal("pid")) == (2, [])
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("gsm8k", "pip install '/path/to/moebench[evaluate]'"),
        ("gone.yaml", "the task file 'gone.yaml' does not exist"),
        ("gsm8k:0", "asks no question"),
        ("gsm8k,ifeval", "Give one name"),
    ],
)
def test_a_missing_lm_eval_or_a_bad_key_is_refused_before_any_server(desk, monkeypatch, value, cause):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    done = desk.moebench("run", desk.scenario(f"evaluate: {value}\n"))
    assert (done.status, desk.journal("pid")) == (2, [])
    assert cause in done.stderr


def test_the_evaluations_launch_is_sized_for_the_task(desk, monkeypatch):
    """On a GPU with 80 GB free. No server starts: the limits that each would get are what is looked at."""
    limits = []

    def server(side, spec, own, *_, **__):
        limits.append(own)
        raise CaseFailed(Outcome(status="crashed", reason="not started"))

    measure, gpu = evaluation.Evaluator.measure, SimpleNamespace(free_bytes=lambda: 80e9)
    monkeypatch.setattr(evaluation.Evaluator, "measure", lambda self, cases, state, _: measure(self, cases, state, gpu))
    monkeypatch.setattr(evaluation, "find_spec", lambda name: True)
    monkeypatch.setattr(evaluation, "run_lm_eval", lambda *_: Finished([], prompt_bytes=5000, reply_tokens=2048))
    monkeypatch.setattr(evaluation, "Server", server)
    text = "model: qwen3-30b-a3b\nweights: dummy\nlayers: 4\nevaluate: gsm8k\nconcurrency: [16, 4096]\nrequests: 4096\n"
    desk.moebench("run", desk.scenario(text, server="vllm"))
    assert (limits[0].context, limits[0].requests, limits[0].kv_tokens >= 16 * 7048) == (8192, 16, True)
    assert limits[1] is None  # too large, so the engine takes what there is
