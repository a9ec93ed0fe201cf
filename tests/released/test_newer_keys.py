"""Runs that the first release stored, against runs that have keys which it did not know."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from blocks import outcome
from commands import kernel, moebench, write
from released.interface import HERE, copy_runs
from worker.test_wrong_kernels import builder

from moebench import specs
from moebench.cli.measuring import read_invocation
from moebench.results import store
from moebench.runner.request import RunRequest
from moebench.runner.resume import check_resumable
from moebench.scenario import kernel as kernel_keys
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario
from moebench.tuning import command
from moebench.tuning.target import targets_of


@pytest.fixture
def new_key(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class LaterSpec(specs.KernelSpec):
        activation: str = "silu"

    monkeypatch.setattr(kernel_keys, "KernelSpec", LaterSpec)
    monkeypatch.setitem(specs.SPECS, "kernel", LaterSpec)
    monkeypatch.setattr("moebench.runner.kernel.sizing.TrialSpec", lambda activation, **keys: specs.TrialSpec(**keys))
    specs._defaults.cache_clear()
    yield
    specs._defaults.cache_clear()


@pytest.mark.slow
def test_a_released_run_compares_and_pools_with_a_new_run_that_has_a_new_key(tmp_path, new_key):
    scenario = json.loads((HERE / "runs/base-1/run.json").read_text())["scenarios"]["s.yaml"]
    write(copy_runs(tmp_path), {"s.yaml": scenario, "k.py": kernel()})
    shutil.copy(Path(__file__).parents[1] / "serving/paced_server.py", tmp_path)
    assert moebench(tmp_path, "run", "s.yaml", "--out", "base-new").status == 0
    stored = [json.loads((tmp_path / name / "run.json").read_text())["cases"][0] for name in ("base-1", "base-new")]
    assert [case["sides"]["run"].get("activation") for case in stored] == [None, "silu"]

    for base, pr in (("base-1", "base-new"), ("base-*", "pr-*")):
        done = moebench(tmp_path, "compare", base, pr, "--to", "json")
        timed = [row for row in done.rows if row.get("tokens") in (1, 2) or row["kind"] == "serving"]
        assert [row["delta"] is not None for row in timed] == [True] * 4
        assert "unmatched" not in {row["verdict"] for row in done.rows}
        assert any("made by moebench 0.1.0 and " in text for text in done.json["warnings"])
        assert not any("differ in" in text for row in timed for text in row.get("warnings", ()))

    old, new = (store.read_header(tmp_path / name) for name in ("base-1", "base-new"))
    check_resumable(tmp_path, old, new.model_copy(update={"sides": old.sides}))


def test_a_new_key_that_is_not_at_its_default_makes_another_case(tmp_path, new_key):
    header = json.loads((copy_runs(tmp_path) / "base-2/run.json").read_text())
    header["cases"][1]["sides"]["run"]["activation"] = "gelu"
    (tmp_path / "base-2/run.json").write_text(json.dumps(header))
    row = moebench(tmp_path, "compare", "base-1", "base-2", "--to", "json").rows[1]
    assert (row["verdict"], row["reason"]) == ("unmatched", "not the same case: its activation changed")


def test_a_note_on_the_layer_does_not_stop_a_resume(tmp_path):
    old, new = (store.read_header(HERE / "runs/base-1") for _ in range(2))
    new.cases[0].sides["run"]["layer_note"] = "the config names no activation"
    check_resumable(tmp_path, old, new)


def test_a_resumed_run_keeps_its_version_of_a_shipped_scenario(tmp_path, monkeypatch):
    header = json.loads((copy_runs(tmp_path) / "base-1/run.json").read_text())
    header["scenarios"] = dict.fromkeys(("formats", "s.yaml"), "tokens: 3")
    write(tmp_path, {"base-1/run.json": json.dumps(header), "s.yaml": "tokens: 5"})
    monkeypatch.chdir(tmp_path)
    options = {"dry_run": False, "out": Path("base-1"), "resume": True, "scenarios": (), "overrides": ()}
    assert [each.text for each in read_invocation("run", options).scenarios] == ["tokens: 3", "tokens: 5"]


@pytest.mark.parametrize(
    "own", [{"variants": {"small": 16}}, {"variants": ("split_k",)}, {"variants": 2}, {"fp8_max": None}]
)
def test_a_released_kernel_may_have_attributes_of_its_own(own):
    class Kernel:
        def __init__(self, experts):
            self.w1, self.w2 = experts.w1.dequantize(), experts.w2.dequantize()

        def __call__(self, x, weights, ids):
            gate, up = torch.einsum("mh,mknh->mkn", x.float(), self.w1[ids]).chunk(2, -1)
            return torch.einsum("mki,mkhi,mk->mh", torch.nn.functional.silu(gate) * up, self.w2[ids], weights)

    spec = specs.TrialSpec(hidden=64, intermediate=32, experts=4, top_k=2, format="bf16", tokens=2)
    assert outcome(builder(type("Kernel", (Kernel,), own)), spec)["status"] == "ok"


def test_a_released_tuning_still_knows_its_target(tmp_path, new_key):
    """Or --resume would say that its cases changed."""
    folder = copy_runs(tmp_path) / "1-tune"
    (text,) = store.read_header(folder).scenarios.values()
    scenario = Scenario("s", "", parse(f"{text}backend: triton", "s", tmp_path))
    (target,) = targets_of(RunRequest([scenario], (), {"base": {}}, []).cases(gpu=False), from_scratch=False)
    assert {target.name: command._digest(target)} == json.loads((folder / "tuning.json").read_text())["targets"]
