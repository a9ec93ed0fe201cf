"""What needs no vLLM: how loading fails, and the tensors that vLLM's loader is given."""

import os
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from backends.vllm_probes import weights

from moebench.backends import vllm as backend
from moebench.backends.engines import checkpoint
from moebench.backends.vllm.activation import activation_arguments
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.variants import Activation


@pytest.fixture
def package(tmp_path, monkeypatch):
    """An empty folder named vllm, and nothing else on the path."""
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / "vllm").mkdir()
    with mock.patch.dict(os.environ), mock.patch.dict(sys.modules):
        yield tmp_path / "vllm"


def test_a_folder_named_vllm_is_not_an_installation(package):
    with pytest.raises(NotImplementedError, match="not installed"):
        backend.load(None)


@pytest.mark.parametrize(
    ("source", "raised"),
    [
        ("import absent_dependency", ModuleNotFoundError),
        ("None.attribute", AttributeError),
        ("raise NotImplementedError('half written')", RuntimeError),
    ],
)
def test_a_broken_import_is_no_skip(package, source, raised):
    (package / "__init__.py").write_text(source)
    with pytest.raises(raised) as caught:
        backend.load(None)
    assert caught.type is raised


def test_without_a_device_it_is_skipped_and_was_imported_offline(package):
    (package / "__init__.py").write_text("import os\nassert os.environ['HF_HUB_OFFLINE'] == '1'")
    (package / "platforms.py").write_text("class current_platform:\n    is_unspecified = lambda: True")
    os.environ["HF_HUB_OFFLINE"] = "0"
    with pytest.raises(NotImplementedError, match="no device"):
        backend.load("triton")


@pytest.mark.parametrize(("format", "producer"), [("fp8-block", "transformers"), ("int4-g32-asym", "awq")])
def test_runs_of_experts_add_up_to_the_whole_checkpoint(monkeypatch, format, producer):
    experts = weights(format, 5)
    monkeypatch.setattr(checkpoint, "RUN_BYTES", experts.w1.data.nbytes + experts.w2.data.nbytes)  # 2, 2 and 1
    in_runs = dict(checkpoint.named_tensors(experts, producer, None, tp=2))
    whole = dict(write_experts(experts, producer, tp=2).tensors)
    assert in_runs.keys() == whole.keys()
    assert all(torch.equal(in_runs[name].double(), whole[name].double()) for name in whole)


def test_other_ranks_experts_get_input_scales_and_nothing_else():
    tensors = dict(checkpoint.named_tensors(weights("nvfp4", 2), "modelopt", None, tp=1, ep=2))
    remote = {name for name in tensors if name.startswith("3.")}
    assert remote == {f"3.{projection}_proj.input_scale" for projection in ("gate", "up", "down")}
    assert tensors["3.down_proj.input_scale"] == tensors["1.down_proj.input_scale"]


def gpt_oss(limit):
    return {"activation": Activation("swigluoai", limit, 1.702), "w2_bias": torch.zeros(4, 256)}


@pytest.mark.parametrize(
    ("format", "changes", "producer", "reason"),
    [
        ("mxfp8", gpt_oss(7.0), None, "not in mxfp8"),
        ("mxfp4", gpt_oss(7.0), "compressed-tensors", "not in mxfp4 from compressed-tensors"),
        ("bf16", gpt_oss(5.0), None, "limit of 7.0"),
        ("bf16", {"w2_bias": torch.zeros(4, 256)}, None, "biases only with"),
        ("bf16", {}, "gpt-oss", "set variant"),
        ("fp8-block", {}, "awq", "awq does not write fp8-block"),
    ],
)
def test_weights_that_it_cannot_hand_over_are_skipped(format, changes, producer, reason):
    experts = replace(weights(format), **changes)
    with pytest.raises(NotImplementedError, match=reason):
        checkpoint.producer_for("vLLM", experts, producer)
        activation_arguments(experts)
