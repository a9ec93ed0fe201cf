"""Against llama-server and `transformers serve`, as .ci/install-servers leaves them."""

import json
import os
from pathlib import Path

import pytest
from commands import write

from moebench.serving import measure

pytestmark = pytest.mark.xdist_group("real-servers")
REPETITIVE = "Repeat this list: " + "one two three four five six, " * 4


@pytest.fixture
def servers(need, monkeypatch):
    folder = Path(os.environ.get("MOEBENCH_TEST_SERVERS", "/nowhere"))
    need((folder / "installed").is_file(), "real servers (.ci/install-servers, MOEBENCH_TEST_SERVERS)")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{folder}/llama/bin")
    return folder


def test_llama_server_plain_and_speculative_against_its_own_timings(desk, servers, monkeypatch):
    timings, parse = [], measure.parse

    def parse_and_keep_timings(capture):
        last = b"".join(data for _, data in capture.chunks).split(b"data: ")[-2]
        timings.append(json.loads(last)["timings"])
        return parse(capture)

    monkeypatch.setattr(measure, "parse", parse_and_keep_timings)
    write(desk.folder, {"p.jsonl": json.dumps({"prompt": REPETITIVE})})
    model = servers / "smollm2.gguf"
    text = (
        f"model: {model}\nserver_args: -t 1 -c 512 -np 1\nrequests: 1\nwarmup: 1\noutput_tokens: 32\n"
        "prompts: p.jsonl\nendpoint: completions\ncases:\n- name: plain\n- {name: ngram, speculative: ngram}\n"
        f"- {{name: draft, speculative: {{method: draft, model: {model}}}, server_args: -t 1 -td 1 -c 512 -np 1}}\n"
        "- {name: ids, prompts: null, input_tokens: 24, output_tokens: 2}\n"
    )
    done = desk.moebench("run", desk.scenario(text, server="llama.cpp"), "--out", "out")
    rows = done.by("case")
    assert done.status == 0, done.stdout
    for name, own in zip(("plain", "ngram", "draft"), (timings[1], timings[5], timings[7]), strict=True):
        assert (rows[name]["output_tokens"], rows[name]["cached_tokens"]) == (32, 0)
        assert rows[name]["tpot_ms"] == pytest.approx(own["predicted_ms"] / 31, rel=0.1)
        assert rows[name]["ttft_ms"] > own["prompt_ms"]
        if name != "plain":
            assert rows[name]["acceptance_length"] == pytest.approx(31 / (31 - own["draft_n_accepted"]))
            assert rows[name]["acceptance_length"] > 1.5
    assert (rows["plain"]["acceptance_length"], rows["ids"]["input_tokens"]) == (None, 24)


def test_llama_servers_own_words_explain_a_bad_model(desk, servers):
    write(desk.folder, {"bad.gguf": "not a model"})
    (row,) = desk.moebench("run", desk.scenario("model: bad.gguf\n", server="llama.cpp")).rows
    assert (row["status"], row["phase"]) == ("crashed", "start-up")
    assert "exited with status 1" in row["reason"]
    assert "magic" in row["reason"] or "error loading model" in row["reason"]


def test_an_image_reaches_a_real_vision_model(desk, servers, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(servers / "site"), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    server = "{python} -m transformers.cli.transformers serve {model} --host 127.0.0.1 --port {port} --dtype float32"
    text = f"model: {servers}/smolvlm\ninput_tokens: 8\nimage: 320x240\nrequests: 1\nwarmup: 1\nignore_eos: false\n"
    (row,) = desk.moebench("run", desk.scenario(text, server=f"{server} --device cpu")).rows
    assert (row["status"], row["failed_requests"]) == ("ok", 0), row
    assert row["input_tokens"] > 64 + 8  # the image alone is 64 tokens
    assert row["output_tokens"] >= 1
    assert row["ttft_ms"] > 0
