"""A model's config gives the layer that the model has, or a refusal that names the field and the key to set."""

import json
from contextlib import suppress

import pytest
from commands import moebench, write
from hypothesis import given
from hypothesis import strategies as st

from moebench.errors import InputError
from moebench.formats import model_layer
from moebench.formats.detect import moe_layers_of
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse
from moebench.scenario.source import Scenario

SIZES = ("hidden", "intermediate", "experts", "top_k")
PLAIN = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 2}
PLAIN |= {"num_hidden_layers": 4}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# As the publishers' papers, model cards and engines have them.
PUBLIC = {
    "DeepSeek-V3": ("deepseek-v3", 7168, 2048, 256, 8, "swiglu", "fp8-block"),
    "DeepSeek-V4-Flash": ("deepseek-v4-flash", 4096, 2048, 256, 6, "swiglu-clamp", "mxfp4-mxfp8"),
    "DeepSeek-V4-Flash-NVFP4": ("deepseek-v4-flash", 4096, 2048, 256, 6, "swiglu-clamp", "nvfp4"),
    "GLM-5.2-FP8": ("glm-5", 6144, 2048, 256, 8, "swiglu", "fp8-block"),
    "Kimi-K2-Instruct": ("kimi-k2", 7168, 2048, 384, 8, "swiglu", "fp8-block"),
    "Kimi-K2.5": ("kimi-k2.5", 7168, 2048, 384, 8, "swiglu", "int4-g32"),
    "Kimi-K3": ("kimi-k3", 3584, 3072, 896, 16, "situ", "mxfp4-a16"),
    "Llama-4-Scout-17B-16E-Instruct": ("llama-4-scout", 5120, 8192, 16, 1, "llama4", "bf16"),
    "MiniMax-M3": ("minimax-m3", 6144, 3072, 128, 4, "swigluoai", "bf16"),
    "Mixtral-8x7B-v0.1": ("mixtral-8x7b", 4096, 14336, 8, 2, "swiglu", "bf16"),
    "Nemotron-3-Nano-30B-A3B-BF16": ("nemotron-3-nano", 2688, 1856, 128, 6, "relu2", "bf16"),
    "Nemotron-3-Super-120B-A12B-NVFP4": ("nemotron-3-super", 1024, 2688, 512, 22, "relu2", "nvfp4"),
    "Qwen3-30B-A3B": ("qwen3-30b-a3b", 2048, 768, 128, 8, "swiglu", "bf16"),
    "Qwen3.5-35B-A3B": ("qwen3.5-35b-a3b", 2048, 512, 256, 8, "swiglu", "bf16"),
    "Qwen3.6-35B-A3B-NVFP4": ("qwen3.6-35b-a3b", 2048, 512, 256, 8, "swiglu", "nvfp4-a16"),
    "gemma-4-26B-A4B": ("gemma-4-26b-a4b", 2816, 704, 128, 8, "geglu-tanh", "bf16"),
    "gpt-oss-20b": ("gpt-oss-20b", 2880, 2880, 32, 4, "gpt-oss", "mxfp4-a16"),
}


def spec_of(folder, **keys):
    (case,) = plan_cases([Scenario("s", "", parse(json.dumps(keys), "s.yaml", folder))], {}, {}, {"run": {}}, False)
    return case.sides["run"].spec


def read(folder, config, **keys):
    name = f"m{len(list(folder.iterdir()))}.json"  # a model is read once for each name
    (folder / name).write_text(json.dumps(config))
    return spec_of(folder, model=name, **keys)


def sizes(spec):
    return tuple(getattr(spec, key) for key in SIZES)


def modelopt(**rest):
    return {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", **rest}}


def mixed(*names):
    return modelopt(quant_algo="MIXED_PRECISION", quantized_layers={name: {"quant_algo": "FP8"} for name in names})


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_config_and_its_preset_give_the_models_layer(shared_data, tmp_path, name):
    preset, *layer = PUBLIC[name]
    own = spec_of(tmp_path, model=str(shared_data / "configs" / name))
    assert [*sizes(own), own.variant, own.format] == layer
    assert vars(spec_of(tmp_path, model=preset, format=own.format)) == vars(own) | {"model": preset}


def test_no_public_config_is_left_out(shared_data):
    assert {file.parent.name for file in shared_data.glob("configs/*/config.json")} <= set(PUBLIC)


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_size": 512, "moe_intermediate_size": [256] * 2, "num_experts": 8, "moe_topk": [2, 2]},
        {"hidden_size": 512, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 256, "num_experts": 8, "moe_topk": 2},
        {"d_model": 512, "ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 8, "moe_top_k": 2}},
        {"dim": 512, "hidden_dim": 64, "moe": {"num_experts": 8, "num_experts_per_tok": 2, "expert_hidden_dim": 256}},
        {"hidden_size": 64, "language_config": PLAIN},
        {"thinker_config": {"text_config": PLAIN}, "talker_config": {"text_config": PLAIN | {"num_experts": 4}}},
        PLAIN | {"use_mixed_mlp_moe": True, "num_shared_expert": [1] * 4, "moe_gate": "topk", "moe_grouped_gemm": True},
        PLAIN | {"hidden_size": 2048.0, "moe_latent_size": 512.0, "num_hidden_layers": 4.0},
        PLAIN | {"model_type": "ernie4_5_vl_moe", "moe_intermediate_size": [256, 64], "num_experts": [8, 4]},
        PLAIN | {"model_type": "inkling", "moe_intermediate_size": 8, "intermediate_size": 256}
        | {"dense_intermediate_size": 1024},
        PLAIN | {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 1, "num_expert_groups_per_tok": 1},
        PLAIN | {"num_experts_per_tok": [0, 2, 2, 2], "first_k_dense_replace": 1},
    ],
)  # fmt: skip
def test_other_names_sections_and_lists(tmp_path, config):
    spec = read(tmp_path, config)
    assert (sizes(spec), spec.variant) == ((512, 256, 8, 2), "swiglu")
    assert "differ" not in (spec.layer_note or "")


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ({"hidden_act": "gelu"}, {"variant": "geglu"}),
        ({"model_type": "deepseek_v4", "swiglu_limit": 7}, {"variant": "swiglu-clamp", "swiglu_limit": 7}),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, {"variant": "gpt-oss", "swiglu_limit": 5}),
        ({"model_type": "git", "architectures": ["Grok1ForCausalLM"]}, {"variant": "geglu"}),
        ({"model_type": "gigachat4", "swiglu_limit": 5}, {"variant": "swiglu-step", "swiglu_limit": 5}),
        ({"hidden_act": "situ"}, {"variant": "situ", "situ_beta": 1, "situ_linear_beta": 0}),
        ({"moe_apply_router_weight_on_input": True}, {"variant": "llama4"}),
        ({"expert_dtype": "fp4", "quantization_config": FP8}, {"format": "mxfp4-mxfp8"}),
        ({"quantization_config": FP8 | {"expert_dtype": "fp4"}}, {"format": "mxfp4-mxfp8"}),
        ({"expert_dtype": "fp8", "quantization_config": FP8}, {"format": "fp8-block"}),
        ({"model_type": "gemma4_text", "hidden_activation": "silu"} | modelopt(ignore=["*.mlp*"]), {"format": "nvfp4"}),
        ({"model_type": "qwen3_moe", "hidden_act": "silu"} | modelopt(ignore=["*.mlp*"]), {}),
        (mixed(*(f"net.layers.{index}.odd.experts" for index in range(4))), {"format": "fp8-tensor"}),
    ],
)
def test_a_field_changes_its_key_and_no_other(tmp_path, fields, changed):
    plain, spec = read(tmp_path, PLAIN), read(tmp_path, PLAIN | fields)
    assert vars(spec) == vars(plain) | changed | {"model": spec.model}


@pytest.mark.parametrize(
    ("fields", "cause", "remedy"),
    [
        ({"hidden_act": "xielu"}, "hidden_act: 'xielu'", {"variant": "swiglu"}),
        ({"hidden_act": "relu2"}, "'relu2'.* with a gate", {"variant": "relu2"}),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "without a gate", {"variant": "relu2"}),
        ({"hidden_act": "gelu", "swiglu_limit": 7}, "swiglu_limit, which", {"variant": "geglu"}),
        ({"swiglu_alpha": 1.7}, "swiglu_alpha", {"variant": "swigluoai"}),
        ({"swiglu_limit": "high"}, "swiglu_limit is 'high'", {"variant": "swiglu-clamp"}),
        ({"mlp_bias": True}, "mlp_bias", {"variant": "gpt-oss"}),
        ({"moe_use_glu": False}, "moe_use_glu", {"variant": "relu2"}),
        ({"moe_bottleneck_dim": 64}, "moe_bottleneck_dim", {"hidden": 64}),
        ({"expert_weight_bits": 3}, "expert_weight_bits", {"format": "int4-g32"}),
        ({"n_routed_experts": 16}, "num_experts: 8, but n_routed_experts: 16", {"experts": 16}),
        ({"num_experts_per_tok": [2, 4]}, "not one value for each layer", {"top_k": 2}),
        ({"enable_moe_block": False}, "no routed experts", {"experts": 8}),
        (
            {"model_type": "qwen3_moe", "moe_intermediate_size": None, "intermediate_size": 64},
            "no moe_intermediate_size",
            {"intermediate": 256},
        ),
        ({"expert_dtype": "fp4"}, "expert_dtype", {"format": "bf16"}),
        ({"expert_dtype": "fp6", "quantization_config": FP8}, "fp6", {"format": "bf16"}),
        ({"quantization_config": FP8 | {"store_dtype": "nf4"}}, "store_dtype nf4", {"format": "mxfp4"}),
        ({"model_type": "nomic_bert", "hidden_act": "gelu"}, "without a gate", {"variant": "relu"}),
        ({"model_type": "moondream3"}, r"gelu\(gate\)", {"variant": "geglu"}),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quant_method None", {"format": "int4-g64"}),
        (modelopt(ignore=["*.mlp*"]), "may or may not hold the experts", {"format": "nvfp4"}),
        (modelopt(ignore=["*.down_proj", "*.experts.*.w2"]), "cannot tell", {"format": "nvfp4"}),
        (mixed("model.layers.1.odd.up_proj"), "no entry of quantized_layers", {"format": "fp8-tensor"}),
    ],
)
def test_what_is_not_understood_is_refused_until_its_key_is_set(tmp_path, fields, cause, remedy):
    ((key, value),) = remedy.items()
    with pytest.raises(InputError, match=f"{cause}.* set {key}"):
        read(tmp_path, PLAIN | fields)
    assert getattr(read(tmp_path, PLAIN | fields, **remedy), key) == value


@pytest.mark.parametrize(
    ("fields", "key", "usual", "rare"),
    [
        ({"num_experts_per_tok": [4, 2, 2, 2]}, "top_k", 2, 4),
        ({"per_layer_config": {"0": {"moe_intermediate_size": 128}}}, "intermediate", 256, 128),
        ({"model_type": "step3p5", "swiglu_limits": [7, 0, 0, 0, 0]}, "variant", "swiglu", "swiglu-step"),
        (modelopt(ignore=["model.layers.0*"]), "format", "nvfp4", "bf16"),
    ],
)
def test_layers_that_differ_are_noted_and_can_be_picked(tmp_path, fields, key, usual, rare):
    spec = read(tmp_path, PLAIN | fields)
    assert getattr(spec, key) == usual
    assert "this is layer 1, like 3 of 4" in spec.layer_note
    assert getattr(read(tmp_path, PLAIN | fields, layer=0), key) == rare
    with pytest.raises(InputError, match=r"layer 4 of m\d has no experts"):
        read(tmp_path, PLAIN | fields, layer=4)


@pytest.mark.parametrize(
    ("fields", "layers"),
    [({"moe_layer_freq": 2, "first_k_dense_replace": 1}, (2,)), ({"moe_layer_interval": 2}, (1, 3))],
)
def test_experts_in_every_other_layer(fields, layers):
    assert moe_layers_of(PLAIN | fields) == layers


VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 1.5, 1e300, "", "silu", "E", "re:("]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["0", "name", "ignore"]), inner),
    max_leaves=4,
)
FIELDS = [*sorted(model_layer._READ), "num_hidden_layers", "first_k_dense_replace", "moe_layer_freq", "moe_layers"]
FIELDS += ["text_config", "per_layer_config", "block_configs", "quantization_config", "model_type", "dtype"]


@given(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3))
def test_any_config_gives_a_layer_or_a_message(tmp_path_factory, fields):
    with suppress(InputError):
        assert min(sizes(read(tmp_path_factory.mktemp("config"), PLAIN | fields))) >= 1


def test_constants_come_from_the_model_unless_the_variant_is_another(tmp_path):
    config = PLAIN | {"swiglu_limit": 5}
    assert read(tmp_path, config, variant="swiglu-clamp").swiglu_limit == 5
    assert read(tmp_path, config, swiglu_limit=10).swiglu_limit is None  # the variant's own
    assert read(tmp_path, config, variant="swigluoai").swiglu_limit is None
    with pytest.raises(InputError, match=r"geglu has no swiglu_limit.* swiglu-clamp or"):
        read(tmp_path, config, variant="geglu", swiglu_limit=5)
    with pytest.raises(InputError, match="Did you mean 'relu2'"):
        read(tmp_path, config, variant="relu22")
    with pytest.raises(InputError, match=r"'gone\.py' does not exist"):
        read(tmp_path, config, variant="gone.py:f")


def test_a_dry_run_prints_the_layer_that_was_understood(tmp_path):
    write(tmp_path, {"s.yaml": "model: [nemotron-3-super, deepseek-v4-flash]\nformat: [bf16, nvfp4]\ntp: 2\nep: 2"})
    layers = [
        "nemotron-3-super: top 22 of 512 experts, hidden 1024, intermediate 2688, relu2 (no gate), bf16 or nvfp4; "
        "the experts are latent, in a model 4096 wide",
        "deepseek-v4-flash: top 6 of 256 experts, hidden 4096, intermediate 2048, swiglu-clamp (swiglu_limit 10), "
        "bf16 or nvfp4",
    ]
    assert moebench(tmp_path, "run", "s.yaml", "--dry-run", "--to", "json").json["layers"] == layers
    assert f"Layer: {layers[0]}" in " ".join(moebench(tmp_path, "run", "s.yaml", "--dry-run").stdout.split())
