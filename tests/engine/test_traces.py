"""Recording, reading and replaying routing."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from commands import write
from engine.models import PROMPTS, exact_decoder
from safetensors.numpy import load_file, save_file

from moebench.cli import cli
from moebench.cluster.needs import named_files
from moebench.engine.record import record_routing
from moebench.engine.scheduler import Request, Scheduler
from moebench.errors import InputError
from moebench.scenario.plan import plan_cases
from moebench.scenario.routing import located_routing
from moebench.scenario.source import open_scenario
from moebench.specs import TrialSpec
from moebench.worker.inputs import seeded_draws
from moebench.worker.traces import SHIPPED, write_trace

IDS = np.array([[[token, 7 - layer] for layer in range(3)] for token in range(5)])  # tells both apart


def trace(*arguments):
    return CliRunner().invoke(cli, ["trace", *map(str, arguments)], catch_exceptions=False)


def planned(folder, text):
    scenario = open_scenario(str(write(folder, {"s.yaml": text}) / "s.yaml"))
    return {case.name: case.sides["run"] for case in plan_cases([scenario], {}, {}, {"run": {}}, False)}


def reply_of_vllm(ids):
    np.save(buffer := io.BytesIO(), ids)
    return json.dumps({"choices": [{"text": "", "routed_experts": base64.b64encode(buffer.getvalue()).decode()}]})


def test_a_recording_holds_the_choices_of_transformers(zoo):
    (folder, oracle), request = zoo["olmoe"], Request(PROMPTS[0], 5)
    ids = record_routing(Scheduler(exact_decoder(folder)), [request])
    logits = oracle(torch.tensor([request.prompt + request.reply[:-1]]), output_router_logits=True).router_logits
    assert torch.equal(ids.long(), torch.stack(logits, 1).topk(2).indices)


def test_a_model_answers_prompts_into_a_trace(zoo, desk):
    write(desk.folder, {"p.jsonl": '{"prompt": "t7 t8 t9"}\n{"prompt": "t8 t8"}\n'})
    assert trace(zoo["olmoe"][0], "t.safetensors", "--set=prompts=p.jsonl", "--set=output_tokens=1").exit_code == 0
    assert load_file("t.safetensors")["ids"].shape == (5, 2, 2)
    assert "exists" in trace(zoo["olmoe"][0], "t.safetensors").stderr
    assert "real prompts" in trace(zoo["olmoe"][0], "u.safetensors").stderr


def test_a_kernel_case_replays_runs_of_tokens_in_one_layer(tmp_path):
    write_trace(tmp_path / "t.safetensors", IDS, 8, "test")
    ((name, case),) = planned(tmp_path, "model: tiny\nrouting: t.safetensors\ntokens: 7").items()
    spec = TrialSpec(**vars(case.spec) | {"routing": located_routing(case)}, draws=3)
    ids = seeded_draws(spec, "cpu").topk_ids
    assert case.spec.routing == "t.safetensors"
    assert (name, named_files(case)) == ("tiny bf16 torch t tokens=7", {"routing": tmp_path / "t.safetensors"})
    assert ids[..., 1].tolist() == [[7] * 7, [6] * 7, [5] * 7]
    assert (ids[..., 0].diff() % 5 == 1).all()

    write_trace(tmp_path / "t.safetensors", IDS[::-1], 8, "test")  # which must stop a resumed run
    assert planned(tmp_path, "model: tiny\nrouting: t.safetensors\ntokens: 7")[name].spec != case.spec


def test_the_shipped_trace_fits_its_model_and_is_skewed(tmp_path):
    name = "granite-3.1-1b-a400m"
    own, other = planned(tmp_path, f"model: [{name}, tiny]\nrouting: {name}").values()
    assert (own.skip, other.skip) == (None, "the trace chooses 8 of 32 experts, and the layer 2 of 8")
    loads = np.stack([np.bincount(layer.flatten()) for layer in load_file(SHIPPED[name])["ids"].swapaxes(0, 1)])
    assert loads.shape == (24, 32)
    assert (loads.max(1) / loads.mean(1)).min() > 1.5


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (None, "does not exist"),
        (b"text", "is no routing trace"),
        (IDS + 1, "says 8 experts, and its ids run from 1 to 8"),
        (IDS * 0, "names an expert twice"),
        (IDS[0], "should hold integers"),
        (IDS / 1, "should hold integers"),
    ],
)
def test_a_bad_trace_is_refused_before_a_kernel_sees_it(tmp_path, ids, cause):
    if isinstance(ids, bytes):
        (tmp_path / "t.safetensors").write_bytes(ids)
    elif ids is not None:
        save_file({"ids": ids}, tmp_path / "t.safetensors", {"experts": "8"})
    with pytest.raises(InputError, match=f"s.yaml:2: .*{cause}"):
        planned(tmp_path, "model: tiny\nrouting: t.safetensors")


def test_vllms_replies_lose_their_dense_layers_and_empty_tokens(desk):
    padded = np.pad(IDS, ((1, 0), (1, 0), (0, 0))).astype(np.uint8)
    write(desk.folder, {"replies.jsonl": f"{reply_of_vllm(padded[:3])}\n{reply_of_vllm(padded[3:])}\n"})
    assert trace("replies.jsonl", "t.safetensors", "--set=experts=16").exit_code == 0
    assert np.array_equal(load_file("t.safetensors")["ids"], IDS)
    assert planned(desk.folder, "model: tiny\nexperts: 16\nrouting: t.safetensors").popitem()[1].skip is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"choices": [{"routed_experts": null}]}', "--enable-return-routed-experts"),
        ('{"choices": [{"routed_experts": "AAAA"}]}', "no routed experts in vLLM's form"),
        ('{"error": 1}', "a reply has no 'choices'"),
        (f"{reply_of_vllm(IDS)}\n{reply_of_vllm(IDS[:, :2])}", "of one model"),
        (reply_of_vllm(IDS * 0), "no token with routed experts"),
        (reply_of_vllm(IDS * 2), "N is 15 or more"),
    ],
    ids=range(6),
)
def test_bad_replies_write_nothing(desk, text, cause):
    result = trace(write(desk.folder, {"r.jsonl": text}) / "r.jsonl", "t.safetensors", "--set=experts=8")
    assert (result.exit_code, list(desk.folder.glob("*.safetensors*"))) == (2, [])
    assert cause in result.stderr
