"""`moebench serve`, and `server: builtin` in a run."""

import json
import re
import signal
import socket
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from commands import commit, kernel, start, wait_for, write
from engine.models import PROMPTS, exact_decoder

from moebench.cli import cli
from moebench.engine.main import _bound
from moebench.engine.scheduler import Request, Scheduler
from moebench.worker.traces import write_trace

CHAT = {"messages": [{"role": "user", "content": "t7 t9 t8"}], "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def ask(zoo):
    folder = zoo["qwen3_moe"][0]
    server = start(folder, "serve", ".", "--port", 0, "--set", "speculative=ngram", "--set", "concurrency=2")
    try:
        line = server.stderr.readline()
        address = re.search(r"http://127\.0\.0\.1:\d+", line)
        assert address, line + server.stderr.read()

        def post(body, path="/v1/completions"):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            try:
                with urllib.request.urlopen(address[0] + path, data, timeout=60) as response:
                    return response.status, response.read().decode()
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()

        yield post
        server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=60)[1], server.returncode) == ("", 130)
    finally:
        server.kill()


def test_ctrl_c_during_the_imports_prints_no_traceback(tmp_path):
    server = start(tmp_path, "serve", "tiny", "--port", "0")
    try:
        process = psutil.Process(server.pid)
        wait_for(lambda: any("libtorch" in part.path for part in process.memory_maps()))
        server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=60)[1], server.returncode) == ("", 130)
    finally:
        server.kill()


def test_chat_streams_the_text_of_a_completion(ask):
    whole = json.loads(ask(CHAT | {"prompt": [7, 9, 8], "ignore_eos": True})[1])
    *events, last = ask(CHAT | {"stream": True, "ignore_eos": True}, "/v1/chat/completions")[1].strip().split("\n\n")
    *chunks, counts = (json.loads(event.removeprefix("data: ")) for event in events)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == whole["choices"][0]["text"] != ""
    assert (chunks[-1]["choices"][0]["finish_reason"], last) == ("length", "data: [DONE]")
    assert (counts["usage"]["prompt_tokens"], counts["usage"]["completion_tokens"]) == (3, 6)
    assert len(chunks) == 6 - counts["timings"]["draft_n_accepted"]


def test_a_seed_repeats_a_reply(ask):
    bodies = ({"prompt": "t7", "max_tokens": 8, "ignore_eos": True, "seed": seed} for seed in (1, 1, 2))
    first, again, other = (json.loads(ask(body)[1])["choices"][0]["text"] for body in bodies)
    assert first == again != other


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "Expecting"),
        ([], "JSON object"),
        ({"prompt": []}, "one or more tokens"),
        ({"prompt": [10**6]}, "ids from 0 to"),
        ({"prompt": ["a", "b"]}, "one text"),
        ({"prompt": "a", "max_tokens": 256}, "exceed the context of 256"),
        ({"prompt": "a", "temperature": float("nan")}, "from 0 to 100"),
        ({"prompt": "a", "top_p": 0.9}, "has no 'top_p'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "no vision"),
        ({"messages": [{"role": "user"}]}, "role and content"),
    ],
)
def test_a_bad_request_is_refused_by_name(ask, body, cause):
    status, text = ask(body, "/v1/chat/completions" if "messages" in str(body) else "/v1/completions")
    assert status == 400
    assert cause in json.loads(text)["error"]["message"]


def test_logits_that_are_not_finite_fail_the_request(zoo):
    decoder, request = exact_decoder(zoo["qwen3_moe"][0]), Request(PROMPTS[0], 4)
    decoder.model.stack.sparse[0].layer.w2.fill_(torch.nan)
    assert (Scheduler(decoder).complete(request), request.finish) == ([[]], "error")


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="another with --port"):
        _bound(taken.getsockname()[1])


def test_quick_serves_plain_and_speculative(desk):
    write_trace(desk.folder / "mine.safetensors", np.array([[[0, 5]], [[7, 2]]]), 8, "test")
    settings = "tokens=1 format=int4-g128 backend=torch routing=mine.safetensors requests=1 warmup=1 output_tokens=6"
    settings += " input_tokens=2 server_args=--context=8"  # which spares it the check of a long prompt
    done = desk.moebench("run", *(f"--set={setting}" for setting in settings.split()))
    layer, plain, speculative = done.rows
    assert [row["status"] for row in done.rows] == ["ok"] * 3
    assert str(desk.folder) not in " ".join(plain["server_command"])
    assert plain["labels"] == ["dummy weights", "mine routing", "8 layers"]
    assert (plain["notes"], plain["output_tokens"], plain["acceptance_length"]) == (["the kernel is emulated"], 6, None)
    assert (speculative["labels"][-1], speculative["acceptance_length"]) == ("synthetic acceptance", 2.5)
    assert plain["kernel_case"] == layer["case"]
    assert plain["moe_share"] == pytest.approx(8 * layer["time_us"] / 1000 / plain["tpot_ms"])


def test_set_kind_chooses_among_the_entries_of_quick(desk):
    for kind, count in (("kernel", 9), ("serving", 2)):
        assert [row["kind"] for row in desk.moebench("run", f"--set=kind={kind}", "--dry-run").rows] == [kind] * count


def test_each_side_serves_its_own_kernel_and_a_wrong_one_is_never_timed(desk, zoo):
    repository = desk.folder / "repository"
    # A busy client would get the tokens of quicker steps all at once, and such a reply gives no TPOT.
    commit(repository, {"k.py": kernel(top="import time", before="time.sleep(0.025 * (len(x) == 1))")})
    write(repository, {"k.py": kernel(after="out *= 1 + (len(x) == 1)")})
    scenario = desk.scenario(f"model: {zoo['mixtral'][0]}\nbackend: k.py:fused_moe\ninput_tokens: 4", server="builtin")
    done = desk.moebench("ab", scenario, "--repo", repository, "--base", "main", "--launches", 1)
    row = done.rows[1]
    assert (done.status, row["verdict"], row["base_status"], row["pr_status"]) == (3, "broke", "ok", "wrong")
    assert (row["base"] > 0, row["pr"]) == (True, None)
    assert "at tokens=1" in row["reason"]


def test_what_it_lacks_is_skipped_before_anything_starts(desk):
    write(desk.folder, {"sizes.json": '{"model_type": "mixtral", "hidden_size": 64}'})
    cases = {
        "no vision": "image: 64x64",
        "no prefix cache": "prefix_cache: true",
        "at most 32 requests": "concurrency: 64",
        "no linear attention": "model: qwen3.6-35b-a3b",
        "no decoder for deepseek-v3": "model: deepseek-v3",
        "needs a positive whole num_attention_heads": "model: sizes.json, weights: dummy",
        "the trace chooses 8 of 32": "routing: granite-3.1-1b-a400m",
    }
    entries = "".join(f"  - {{name: {cause}, {keys}}}\n" for cause, keys in cases.items())
    rows = desk.moebench("run", desk.scenario(f"model: tiny\ncases:\n{entries}", server="builtin")).rows
    assert {row["case"]: (row["status"], row["case"] in row["reason"]) for row in rows} == dict.fromkeys(
        cases, ("skipped", True)
    )


def test_another_server_pairs_with_it_and_says_what_it_ignores(desk):
    scenario = desk.scenario("model: tiny\nweights: dummy", server="builtin")
    rows = desk.moebench("ab", scenario, "--base-set", "server=vllm", "--dry-run").rows
    assert [row["case"] for row in rows] == ["tiny in=128 out=4 requests=3"] * 2
    (row,) = desk.moebench("run", desk.scenario("backend: torch")).rows
    assert "backend had no effect: only the built-in server reads that" in row["notes"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["server=vllm"], "use `moebench run`"),
        (["format=[bf16, fp16]"], "sweeps format"),
        (["routing=last"], "a real model has its own routing"),
        (["speculative=draft"], "needs a draft model"),
    ],
)
def test_mistakes_on_the_command_line_are_named(zoo, settings, cause):
    result = CliRunner().invoke(cli, ["serve", str(zoo["mixtral"][0]), *(f"--set={each}" for each in settings)])
    assert result.exit_code == 2
    assert cause in result.stderr
