"""Folders that the real libraries wrote, against those libraries' answers."""

import json
from dataclasses import replace

import pytest
import torch
from formats.draws import relative_error
from safetensors.torch import load_file

from moebench.formats.checkpoints.load import load_experts
from moebench.formats.checkpoints.locate import open_checkpoint
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.facts import format_named
from moebench.formats.weights import Matrix
from moebench.worker.reference import reference

FOLDERS = {
    "awq_int4_g128": "int4-g128-asym",
    "bf16_fused3d": "bf16",
    "bf16_mixtral": "bf16",
    "bf16_qwen3moe": "bf16",
    "ct_fp8_block": "fp8-block",
    "ct_fp8_channel": "fp8-channel",
    "ct_fp8_tensor": "fp8-tensor",
    "ct_int4_asym_g128": "int4-g128-asym",
    "ct_int4_asym_g32": "int4-g32-asym",
    "ct_int4_sym_g128": "int4-g128",
    "ct_int4_sym_g32": "int4-g32",
    "ct_int8_w8a16_channel": "int8-a16",
    "ct_int8_w8a16_g32": "int8-a16-g32",
    "ct_int8_w8a8": "int8",
    "ct_mxfp4": "mxfp4",
    "ct_mxfp6_e2m3": "mxfp6-e2m3-a16",
    "ct_mxfp8": "mxfp8",
    "ct_nvfp4_w4a16": "nvfp4-a16",
    "ct_nvfp4_w4a16_split": "nvfp4-a16",
    "ct_nvfp4_w4a4": "nvfp4",
    "gptoss_mxfp4": "mxfp4-a16",
    "gptq_int4_asym_g32_actorder": "int4-g32-asym",
    "gptq_int4_sym_g128": "int4-g128",
    "hf_fp8_block": "fp8-block",
    "modelopt_fp8_tensor": "fp8-tensor",
    "modelopt_nvfp4_w4a16": "nvfp4-a16",
    "modelopt_nvfp4_w4a4": "nvfp4",
    "quark_mxfp4_even": "mxfp4",
    "quark_mxfp4_floor": "mxfp4-floor",
    "quark_mxfp6_e2m3": "mxfp6-e2m3",
    "quark_mxfp6_e3m2": "mxfp6-e3m2",
}


@pytest.fixture
def checkpoints(shared_data):
    return shared_data / "checkpoints"


def test_no_folder_is_left_out(checkpoints):
    assert {path.parent.name for path in checkpoints.glob("*/config.json")} == set(FOLDERS)


@pytest.mark.parametrize("name", FOLDERS)
def test_weights_and_outputs(checkpoints, name):
    experts, expected = load_experts(checkpoints / name), load_file(checkpoints / name / "expected.safetensors")
    assert experts.format == format_named(FOLDERS[name])
    assert all(tensor.is_contiguous() for tensor in experts.tensors().values())
    assert ("act-order groups" in experts.extras) == name.endswith("actorder")
    for projection, matrix in zip(
        ("gate_proj", "up_proj", "down_proj"), (*experts.w1.halves(), experts.w2), strict=True
    ):
        rows = expected[f"rows.{projection}"]
        decoded = matrix.dequantize().to(rows.dtype)
        assert torch.equal(decoded[:, [0, -1]], rows)
        if not name.startswith("bf16"):
            assert torch.equal(decoded[-1], expected[f"experts.{len(decoded) - 1}.{projection}"])

    # The libraries computed on weights rounded to 16 bits.
    half = format_named("bf16" if rows.dtype == torch.bfloat16 else "fp16")
    rounded = replace(
        experts, w1=Matrix.quantize(half, experts.w1.dequantize()), w2=Matrix.quantize(half, experts.w2.dequantize())
    )
    inputs = expected["moe.input"], expected["moe.topk_weights"], expected["moe.topk_ids"]
    assert relative_error(reference(experts, *inputs, None), expected["moe.output"]) < 0.004
    assert relative_error(reference(rounded, *inputs, None), expected["moe.output"]) < 1e-5
    if "moe.output_act_quant" in expected:
        rule = {"ct_mxfp8": "mxfp8-ct", "ct_int8_w8a8": "int8-ct"}.get(name, experts.format.activations)
        limit = 0.02 if name == "modelopt_fp8_tensor" else 1e-5  # see the README beside the folders
        assert relative_error(reference(rounded, *inputs, rule), expected["moe.output_act_quant"]) < limit


@pytest.mark.parametrize("name", ["ct_mxfp4", "quark_mxfp4_even", "quark_mxfp6_e2m3", "quark_mxfp6_e3m2"])
def test_requantizing_the_source_gives_the_librarys_weights(checkpoints, name):
    theirs = load_experts(checkpoints / name)
    ours = load_experts(checkpoints / "bf16_qwen3moe", format=theirs.format)
    assert torch.equal(ours.w1.dequantize(), theirs.w1.dequantize())
    assert torch.equal(ours.w2.scales, theirs.w2.scales)


def assert_contained(ours, theirs):
    for key, value in ours.items():
        if isinstance(value, dict):
            assert_contained(value, theirs[key])
        elif isinstance(value, list):
            assert set(value) <= set(theirs[key]), key
        else:
            assert value == theirs[key], key


@pytest.mark.parametrize("name", [name for name in FOLDERS if name not in ("bf16_fused3d", "bf16_mixtral")])
def test_writing_gives_the_producers_own_tensors_and_config(checkpoints, name):
    checkpoint = open_checkpoint(checkpoints / name)
    written = write_experts(load_experts(checkpoints / name), checkpoint.producer)
    stored = load_file(checkpoints / name / "model.safetensors")
    ours = {checkpoint.prefix + key: tensor for key, tensor in written.tensors}
    assert ours.keys() == checkpoint.files.keys()
    for key, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (stored[key].dtype, stored[key].shape), key
        last_bit = 2**-23 if key.endswith("global_scale") else 0  # the reciprocal of a reciprocal
        torch.testing.assert_close(tensor.double(), stored[key].double(), rtol=last_bit, atol=0)
    theirs = json.loads((checkpoints / name / "config.json").read_text()).get("quantization_config")
    assert (written.quantization_config is None) == (theirs is None)
    assert_contained(written.quantization_config or {}, theirs)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_shard_is_the_first_experts_and_the_start_of_their_width(checkpoints, name):
    checkpoint, whole = open_checkpoint(checkpoints / name), load_experts(checkpoints / name)
    count, _, intermediate = checkpoint.sizes
    tp, ep = 1 if checkpoint.misfit(2, 1) else 2, 3 if count == 3 else 2
    shard, count, width = load_experts(checkpoints / name, tp=tp, ep=ep), count // ep, intermediate // tp
    assert all(len(tensor) == count and tensor.is_contiguous() for tensor in shard.tensors().values())
    rows = [*range(width), *range(intermediate, intermediate + width)]
    assert torch.equal(shard.w1.dequantize(), whole.w1.dequantize()[:count, rows])
    assert torch.equal(shard.w2.dequantize(), whole.w2.dequantize()[:count, :, :width])
    if whole.w1_bias is not None:
        assert torch.equal(shard.w1_bias, whole.w1_bias[:count, rows])
        assert torch.equal(shard.w2_bias, whole.w2_bias[:count])
