"""The ways in which producers say what the experts' format is, and which modules they leave out."""

import json

import pytest
from formats.test_detect import AWQ, INT4, compressed
from hypothesis import given
from hypothesis import strategies as st

from moebench.errors import InputError
from moebench.formats.detect import format_of, formats_by_layer

QWEN = {"model_type": "qwen3_moe", "num_experts": 8, "num_hidden_layers": 2}
WRAPPED = {"text_config": QWEN}
STEP, GRANITE, V4 = (QWEN | {"model_type": name} for name in ("step3p5", "granitemoe", "deepseek_v4"))
FP4_V4 = V4 | {"expert_dtype": "fp4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "data_type": "int"}
BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
GROUPS = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 128, "dynamic": True}
FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
INT8 = {"dtype": "int8", "qscheme": "per_channel", "symmetric": True}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}


def quark(weights, inputs, **rest):
    return {"quant_method": "quark", "global_quant_config": {"weight": weights, "input_tensors": inputs}, **rest}


def int4_beside_fp8(target):
    both = compressed(BLOCKS, GROUPS)
    both["config_groups"]["group_1"] = {"targets": [target], "weights": INT4}
    return both


def in_each_layer(*names):
    return [f"model.layers.{index}.{name}" for index in range(2) for name in names]


def rotated(location):
    steps = [{"targets": ["re:.*down_proj$"], "location": location}]
    return compressed(INT4, transform_config={"config_groups": {"R4": {"type": "hadamard", "apply": steps}}})


READ = [
    (QWEN, compressed(INT4, ignore=in_each_layer(*(f"mlp.experts.{each}" for each in range(8)))), "int4-g32"),
    (QWEN, compressed(INT4, ignore=in_each_layer("mlp.experts")), "bf16"),
    (QWEN, compressed(INT4, targets=["re:.*self_attn.*"]), "bf16"),
    (QWEN, {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, "bf16"),
    (QWEN, compressed(INT4 | {"num_bits": 4.0, "group_size": 32.0}), "int4-g32"),
    (QWEN, int4_beside_fp8("RoutedExperts"), "int4-g32"),
    (QWEN, rotated("weight_input"), "int4-g32"),
    (QWEN, compressed(INT4, sparsity_config={"format": "dense"}), "int4-g32"),
    (WRAPPED, int4_beside_fp8(r"re:.*language_model.*mlp\.experts.*"), "int4-g32"),
    (WRAPPED, compressed(INT4, ignore=["re:.*language_model.*experts.*"]), "bf16"),
    (GRANITE, compressed(INT4, ignore=["re:.*input_linear", "re:.*output_linear"]), "bf16"),
    (STEP, FP8 | {"modules_to_not_convert": in_each_layer("moe.gate_proj", "moe.up_proj", "moe.down_proj")}, "bf16"),
    (STEP, FP8 | {"modules_to_not_convert": ["*.moe.gate*", "*.mlp.*"]}, "fp8-block"),
    (QWEN, FP8 | {"modules_to_not_convert": [r"model\.layers\.\d+\.mlp\.experts"]}, "bf16"),
    (QWEN, FP8 | {"modules_to_not_convert": [r"model\.layers\.\d+\.mlp\.expert"]}, "fp8-block"),
    (QWEN, FP8 | {"modules_to_not_convert": ["*.experts.*_proj.weight"]}, "bf16"),
    (QWEN, FP8 | {"ignored_layers": "mlp.experts"}, "bf16"),
    (QWEN, FP8 | {"store_dtype": "mxfp4"}, "mxfp4-a16"),
    (QWEN, {"quant_method": "w4afp8"}, "int4-g128-fp8"),
    (QWEN, {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}, "fp8-tensor"),
    (QWEN, AWQ | {"quant_method": "AWQ"}, "int4-g64-asym"),
    (QWEN, GPTQ | {"bits": 8}, "int8-a16-g128"),
    (QWEN, GPTQ | {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}}, "int4-g128"),
    (QWEN, GPTQ | {"dynamic": {"-:.*experts.*": {}}}, "bf16"),
    (QWEN, GPTQ | {"dynamic": {"+:.*experts.*": {"group_size": 32}}}, "int4-g32"),
    (QWEN, AUTO_ROUND | {"extra_config": {"model.layers.0.mlp.gate": {"bits": 16}}}, "int4-g128"),
    (QWEN, AUTO_ROUND | {"extra_config": {".*experts.*": {"bits": 16, "data_type": "float"}}}, "bf16"),
    (QWEN, AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False}, "int4-g128-asym"),
    (QWEN, {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, "nvfp4"),
    (QWEN, {"quant_algo": "fp8_pb_wo"}, "fp8-block"),
    (QWEN, {"quant_algo": "NVFP4", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}}, "nvfp4-a16"),
    (QWEN, quark(INT8, INT8), "int8"),
    (
        QWEN,
        quark(
            QUARK_FP8 | {"qscheme": "per_block", "block_size": [128, 128]},
            QUARK_FP8 | {"qscheme": "per_group", "group_size": 128},
        ),
        "fp8-block",
    ),
    (QWEN, quark(QUARK_FP8, None, layer_type_quant_config={"Linear": {"weight": FP4}}), "mxfp4-a16"),
    (FP4_V4, quark(FP4, FP4), "mxfp4"),
    (FP4_V4, FP8 | {"moe_quant_algo": "NVFP4", "ignore": ["*.ffn.experts"]}, "mxfp4-mxfp8"),
]
REFUSED = [
    (QWEN, compressed(INT4, ignore=[r"re:.*experts\.7\..*"]), "int4-g32 in the first expert, but bf16 in another"),
    (QWEN, FP8 | {"ignored_layers": in_each_layer("mlp.experts.0")}, "bf16 in the first expert, but fp8-block"),
    (QWEN, compressed(INT4, ignore=["re:.*experts.*w3$"]), "bf16 in gate or up, but int4-g32 in down"),
    (QWEN, compressed(INT4, targets=["Qwen3MoeMLP"]), "no config group"),
    (QWEN, compressed(BLOCKS, GROUPS | {"group_size": 64}), "activations per group of 64"),
    (QWEN, compressed(GROUPS | {"group_size": 32, "scale_dtype": "torch.bfloat16"}), "not powers of two"),
    (QWEN, rotated("input"), "a hadamard transform"),
    (QWEN, compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    (QWEN, FP8 | {"fmt": "e5m2"}, "e5m2"),
    (QWEN, GPTQ | {"bits": 8, "sym": False}, "asymmetric gptq with 8 bits"),
    (QWEN, AUTO_ROUND | {"act_bits": 8}, "activations in 8 bits"),
    (QWEN, AUTO_ROUND | {"packing_format": "auto_round"}, "'auto-round'"),
    (QWEN, {"quant_method": "modelopt"}, "no quant_algo"),
    (QWEN, {"quant_algo": "NVFP4", "group_size": 32}, "group_size of 32"),
    (QWEN, quark([QUARK_FP8, INT8], QUARK_FP8), "two stages"),
    (QWEN, quark(INT8, INT8 | {"symmetric": False}), "int8 weights"),
    (QWEN, quark(FP4, FP4, algo_config=[{"name": "rotation", "r4": True}]), "rotation"),
    (V4, FP8, "no expert_dtype"),
    (FP4_V4, quark(FP4, FP4, exclude=["*.ffn.experts.*"]), "expert_dtype fp4, and experts that"),
]


@pytest.mark.parametrize(("model", "quantization", "name"), READ)
def test_the_format_is_that_of_the_routed_experts(model, quantization, name):
    assert format_of(model | {"quantization_config": quantization}).name == name


@pytest.mark.parametrize(("model", "quantization", "cause"), REFUSED)
def test_a_scheme_that_no_format_has_is_refused_with_its_cause(model, quantization, cause):
    with pytest.raises(InputError, match=f"{cause}.*set format:"):
        format_of(model | {"quantization_config": quantization})


@given(st.sampled_from(READ + REFUSED), st.data())
def test_any_value_of_a_setting_gives_a_format_or_a_cause(example, data):
    model, quantization, _ = example
    key = data.draw(st.sampled_from(sorted(quantization)))
    value = data.draw(st.sampled_from([None, True, 0, 1.5, "", "(|", ["x"], [1], [[]], {"a": 1}, {"a": {"b": []}}]))
    assert list(formats_by_layer(model | {"quantization_config": quantization | {key: value}}, None)) == [0, 1]


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64, "sym": True}, "int4-g64"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}, "int4-g32-asym"),
    ],
)
def test_a_file_beside_the_config_counts_where_the_config_is_silent(tmp_path, file, content, name):
    (tmp_path / file).write_text(json.dumps(content))
    assert format_of(QWEN, folder=tmp_path).name == name
    assert format_of(QWEN | {"quantization_config": FP8}, folder=tmp_path).name == "fp8-block"


def test_ascends_ways_to_name_a_format_are_refused(tmp_path):
    with pytest.raises(InputError, match="w8a8_dynamic"):
        format_of(QWEN | {"quantize": "w8a8_dynamic"})
    (tmp_path / "quant_model_description.json").write_text('{"model_quant_type": "W8A8"}')
    with pytest.raises(InputError, match="ascend"):
        format_of(QWEN, folder=tmp_path)
