"""Each family whose router is read: its config.json and the block's reference, against transformers' own block."""

import json
import re
from dataclasses import replace

import pytest
import torch
from formats.draws import relative_error
from formats.test_architectures import (
    ARCHITECTURES,
    CANNOT_EXPRESS,
    COMPLETED,
    is_transposed,
    library_block,
    loaded,
    told_apart,
    written,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.ernie4_5_vl_moe.modeling_ernie4_5_vl_moe import Ernie4_5_VLMoeMoeBlock
from transformers.models.granitemoeshared.modeling_granitemoeshared import GraniteMoeSharedMLP

from moebench.backends.transformers_block import block_tensors
from moebench.formats.block_config import block_of
from moebench.formats.block_families import FAMILIES
from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.model_layer import layer_of
from moebench.specs import BlockConfig, TrialSpec
from moebench.worker.experts import experts_of
from moebench.worker.inputs import seeded_draws
from moebench.worker.reference import block_reference

NAMES = [name for pattern in FAMILIES for name in pattern.split("|")]
NOT_IN_TRANSFORMERS = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl"}  # with the code that they use
NOT_IN_TRANSFORMERS |= {"mimo_v2": "mimo_v2_flash", "bailing_moe": "bailing_hybrid"}
NOT_IN_TRANSFORMERS |= dict.fromkeys(("deepseek_v41", "deepseek_ref"), "deepseek_v4")
NOT_IN_TRANSFORMERS |= dict.fromkeys(("step3p7", "step5"), "step3p5")
NOT_IN_TRANSFORMERS |= {"xing4_0": "deepseek_v3", "unlimited-ocr": "unlimited_ocr", "interns2_mobius": "qwen3_5_moe"}
NOT_IN_TRANSFORMERS |= {"minicpm": "mixtral", "iquest_q1": "mixtral", "sdar_moe": "qwen3_moe"}
SIZES = {"hidden_size": 64, "moe_intermediate_size": 8, "num_experts": 12, "num_experts_per_tok": 3}
BIASED = {"scoring": "sigmoid", "router_bias": "scores"}
K2 = {"router_score_func": "sigmoid", "moe_gate_bias": True, "router_scaling_factor": 2.5, "norm_topk_prob": False}
PANGU = {"num_shared_experts": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
ONLY_IN_ENGINES = {  # a config's fields, and the block that the source of vLLM or SGLang builds from them
    "alice_ai": (
        {"router_score_function": "sigmoid", "router_bias_correction": True, "shared_expert_intermediate_size": 24},
        BlockConfig(**BIASED, shared_intermediate=24, shared_gate=True),
    ),
    "deepseek": (
        {"n_shared_experts": 2, "norm_topk_prob": False, "scoring_func": "softmax"},
        BlockConfig(renormalize=False, shared_intermediate=16),
    ),
    "interns1_pro": ({"norm_topk_prob": True, "router_n_groups": -1}, BlockConfig()),
    "k2_horizon": (
        K2 | {"num_shared_experts": 2},
        BlockConfig(**BIASED, renormalize=False, routed_scale=2.5, shared_intermediate=16),
    ),
    "llada2_moe": (
        PANGU | {"score_function": "sigmoid", "moe_router_enable_expert_bias": True, "n_group": 4, "topk_group": 2},
        BlockConfig(**BIASED, expert_groups=4, top_groups=2, routed_scale=2.5, shared_intermediate=16),
    ),
    "mistral_large3": (
        {"n_shared_experts": 1, "routed_scaling_factor": 2.0, "n_group": 1},
        BlockConfig(routed_scale=2.0, shared_intermediate=8),
    ),
    "pangu_pro_moe_v2": (
        PANGU | {"router_enable_expert_bias": True},
        BlockConfig(**BIASED, routed_scale=2.5, shared_intermediate=16),
    ),
    "pangu_ultra_moe": (PANGU, BlockConfig(scoring="sigmoid", routed_scale=2.5, shared_intermediate=16)),
    "step3": (
        {"share_expert_dim": 24, "norm_expert_weight": False},
        BlockConfig(renormalize=False, shared_intermediate=24),
    ),
    "xllm": (
        K2 | {"moe_gate_bias": False, "num_shared_experts": 0},
        BlockConfig(scoring="sigmoid", renormalize=False, routed_scale=2.5),
    ),
}
SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 12),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k"), 3),
    **dict.fromkeys(("n_group", "num_expert_group"), 4),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts"), 1),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 24),
    **{"shared_intermediate_size": 24, "intermediate_size": 16, "moe_intermediate_size": 8, "moe_latent_size": 32},
    **dict.fromkeys(("shared_experts_intermediate_size", "share_expert_dim"), 24),
    **dict.fromkeys(("routed_scaling_factor", "route_scale", "router_scaling_factor"), 1.7),
    **dict.fromkeys(("moe_routed_scaling_factor", "moe_router_scaling_factor"), 1.7),
    **dict.fromkeys(("swiglu_limits", "swiglu_limits_shared"), 1.5),
    **dict.fromkeys(("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"), 1.5),
    **{"topk_group": 2, "swiglu_limit": 1.5, "shared_expert_combination_strategy": "sum"},
    **{
        "ffn_config": {"moe_num_experts": 12, "moe_top_k": 3, "ffn_hidden_size": 8, "moe_normalize_expert_weights": 1.0}
    },
}
CHANGED = {"n_shared_experts": 2, "num_shared_experts": 2, "topk_method": "group_limited_greedy"}
CHANGED |= {"expert_selection_fn": "sigmoid", "use_expert_bias": False, "moe_num_shared_experts": 3}
EXPRESSIBLE = {  # where SMALL would be refused
    **{name: {"n_group": 1, "topk_group": 1} for name in ("mistral4", "mistral_large4")},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [8, 4]},
    "mimo_v2_flash": {"routed_scaling_factor": 1.0},
}
REFUSED = {  # by the start of model_type, with the cause that the refusal must give
    "axk1": "a norm after the sum",
    "bailing_hybrid": "its SwiGLU limit is none, and theirs is 1.5",
    "diffusion_gemma": "a learned scale",
    "gemma4": "a learned scale",
    "hy_v4": "a shared expert without the routed experts' SwiGLU limit",
    "inkling_": "weighs the shared experts",
    "jetmoe": "a bias on the experts' summed output",
    "kolibri1": "moves the choice but not the weights",
    "longcat_flash": "zero experts",
    "phimoe": "sparse mixer",
    "step3p": "its SwiGLU limit is none, and theirs is 1.5",
    "switch_transformers": "capacity",
    "zaya": "an MLP for a router",
}
LIBRARY_NAMES = {  # of the tensors that block_tensors does not know
    **dict.fromkeys(("router.gate.weight", "gate.wg.weight", "router.layer.weight"), "router"),
    "expert_bias": "score_bias",
}


def small_config(name, changed):
    fields = json.loads(written(f"{name}_text" if f"{name}_text" in CONFIG_MAPPING_NAMES else name))
    fields |= COMPLETED.get(fields["model_type"], {})
    for key, value in (SMALL | EXPRESSIBLE.get(name, {}) | changed).items():
        if key in fields:
            fields[key] = [value] * fields["num_hidden_layers"] if re.search("limits|limit_list", key) else value
    if "mlp_layer_types" in fields and name == "deepseek_v4":
        fields["mlp_layer_types"] = ["moe"] * fields["num_hidden_layers"]
    return fields


def library_output(config, experts, x):
    block, module = library_block(config)
    plain = {"gate_up_proj" if experts.activation.gated else "up_proj": experts.w1.data, "down_proj": experts.w2.data}
    plain = {key: tensor.mT if is_transposed(module) else tensor for key, tensor in plain.items()}
    if config.model_type == "dbrx":  # it stacks all experts' rows
        parts = (*experts.w1.data.chunk(2, 1), experts.w2.data.mT)
        plain = {f"mlp.{key}": part.flatten(0, 1) for key, part in zip(("w1", "v1", "w2"), parts, strict=True)}
    if experts.has_biases:
        biases = {"gate_up_proj_bias": experts.w1_bias, "down_proj_bias": experts.w2_bias}
        plain = plain | biases if module.is_concatenated else gpt_oss_tensors(experts)
    tensors = {f"experts.{key}": own for key, own in plain.items()}
    tensors |= block_tensors(experts.block, list(block.state_dict()))
    tensors |= {key: getattr(experts.block, own) for key, own in LIBRARY_NAMES.items() if key in block.state_dict()}
    if (key := "gate.moe_statics.e_score_correction_bias") in tensors:
        tensors[key] = tensors[key][None]
    block.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
    if hasattr(module, "config"):
        module.config._experts_implementation = "eager"
    with torch.no_grad():
        output = block.eval()(x[None])
        if config.model_type in (
            "granitemoeshared",
            "granitemoehybrid",
            "granitemoe_swa",
        ):  # their decoder layer adds this
            shared = GraniteMoeSharedMLP(config)
            own = {"input_linear.weight": experts.block.shared_w1, "output_linear.weight": experts.block.shared_w2}
            shared.load_state_dict(own)
            output += shared(x)
        if config.model_type == "ernie4_5_vl_moe_text":  # the block around each modality's experts adds this
            shared = Ernie4_5_VLMoeMoeBlock(config).shared_experts
            shared.load_state_dict(block_tensors(experts.block, list(shared.state_dict())))
            output = output[0] + shared(x).flatten()
    return (output[0] if isinstance(output, tuple) else output).view(x.shape)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NOT_IN_TRANSFORMERS | ONLY_IN_ENGINES])
def test_the_reference_is_the_block_that_transformers_builds(name, tmp_path):
    """As the library writes the config, and again with each switch the other way, where that is not refused."""
    usual = small_config(name, {})
    flipped = {key: not usual[key] for key in ("norm_topk_prob", "moe_renormalize") if key in usual}
    compared = []
    for fields in (usual, small_config(name, flipped), small_config(name, CHANGED)):
        if compared and fields == usual:
            continue
        config = loaded(fields, tmp_path)
        layer = layer_of(json.loads(config.to_json_string()))
        found = block_of(layer)
        if compared and found.doubts:
            assert re.search("|".join([*flipped, *CHANGED]), str(found.doubts))
            continue
        assert not found.doubts
        variant = {"variant": layer.variant.name, **layer.variant.keys}
        spec = TrialSpec(**layer.sizes | variant | vars(found.config), format="bf16", tokens=8, scope="block")
        experts = experts_of(spec, "cpu")
        # Planted tokens, and plain ones, which meet the router's rules by chance.
        x = torch.cat([seeded_draws(spec, "cpu", block=block).x[0].float() for block in (experts.block, None)])
        expected = block_reference(experts, x, *experts.block.route(x), None)
        assert relative_error(library_output(config, experts, x), expected) < 1e-4
        compared.append(found.config)
    assert compared


@pytest.mark.parametrize(("name", "like"), NOT_IN_TRANSFORMERS.items())
def test_a_family_that_transformers_lacks_is_read_as_the_one_whose_code_it_uses(name, like):
    ling = {"score_function": "sigmoid", "moe_router_enable_expert_bias": True} if name == "bailing_moe" else {}
    layer = layer_of({key: value for key, value in small_config(like, {}).items() if "limit_list" not in key} | ling)
    assert not block_of(layer).doubts
    assert block_of(replace(layer, fields=layer.fields | {"model_type": name})) == block_of(layer)


@pytest.mark.parametrize("name", ONLY_IN_ENGINES)
def test_a_family_that_only_the_engines_have(name):
    fields, expected = ONLY_IN_ENGINES[name]
    found = block_of(layer_of(SIZES | fields | {"model_type": name}))
    assert (found.config, found.doubts) == (expected, {})


def test_mistrals_params_json_has_no_model_type():
    moe = {"num_experts": 12, "num_experts_per_tok": 3, "expert_hidden_dim": 8, "num_shared_experts": 2}
    moe |= {"num_expert_groups": 1, "num_expert_groups_per_tok": 1, "routed_scale": 2.0, "route_every_n": 1}
    layer = layer_of({"dim": 64, "hidden_dim": 128, "n_layers": 4, "moe": moe})
    assert (list(layer.sizes.values()), layer.doubts, layer.notes) == ([64, 8, 12, 3], {}, ())
    assert (block_of(layer).config, block_of(layer).doubts) == (BlockConfig(routed_scale=2, shared_intermediate=16), {})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["LongcatFlashForCausalLM"]}, "zero experts"),
        ({"architectures": ["Grok1ForCausalLM"], "model_type": "git"}, "soft cap"),
        ({"model_type": "hy_v4_flash_text"}, "without the routed experts' SwiGLU limit"),
        ({"model_type": "interns1_pro_text", "router_n_groups": 3}, "equally many experts from each group"),
        ({"model_type": "llada2_moe", "expert_capacity": 4}, "expert_capacity: 4"),
        ({"model_type": "mistral_large3", "use_load_balancing_bias": True}, "use_load_balancing_bias: True"),
    ],
)
def test_an_engines_block_that_no_keys_describe_is_refused_with_its_cause(fields, cause):
    assert cause in block_of(layer_of(SIZES | fields)).doubts["scoring"]


@pytest.mark.parametrize("model_type", [name for name in ARCHITECTURES if not name.startswith(tuple(CANNOT_EXPRESS))])
def test_every_architecture_is_of_a_compared_family_or_is_refused_with_its_cause(model_type):
    layer = layer_of(told_apart(json.loads(written(model_type)), iter(range(1, 99))))
    doubts = block_of(layer).doubts
    if cause := next((cause for start, cause in REFUSED.items() if model_type.startswith(start)), None):
        assert cause in doubts["shared_intermediate"]
    else:
        assert not doubts
        assert layer.fields["model_type"].removesuffix("_text") in NAMES


def block_with(name, fields, index=None):
    """Null removes a field."""
    return block_of(layer_of(small_config(name, {}) | fields, index), index)


LING = {"model_type": "bailing_moe", "expert_swiglu_limit_list": None, "share_expert_swiglu_limit_list": None}
UNGROUPED = {"num_expert_group": None, "topk_group": None, "routed_scaling_factor": None}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("afmoe", {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "num_limited_groups": 1}),
        ("bailing_hybrid", {"score_function": "sigmoid", "moe_shared_expert_intermediate_size": 8}),
        ("flint", {"router_score_function": "sigmoid"}),
        ("hunyuan_v1_moe", {"num_shared_expert": [1, 1], "use_mixed_mlp_moe": True, "moe_intermediate_size": [16]}),
        ("hy_v3", {"moe_router_use_sigmoid": True, "moe_router_enable_expert_bias": True, "route_norm": True}),
        ("minimax_m2", {"shared_intermediate_size": 0, "shared_moe_mode": "sigmoid"}),
        ("sarvam_moe", {"score_function": "sigmoid", "moe_router_enable_expert_bias": True}),
        ("step3p5", {"moe_router_activation": "sigmoid", "use_moe_router_bias": True, "norm_expert_weight": True}),
    ],
)
def test_a_publishers_field_that_transformers_lacks_may_agree_with_it(name, fields):
    assert block_with(name, fields) == block_with(name, {})


def test_the_first_ling_has_a_plain_softmax_and_a_width_for_each_shared_expert():
    """As vLLM's bailing_moe.py builds it."""
    found = block_with("bailing_hybrid", LING | UNGROUPED | {"num_shared_experts": 2})
    assert (found.config, found.doubts) == (BlockConfig(shared_intermediate=16), {})
    found = block_with("bailing_hybrid", LING | {"num_shared_experts": 2, "moe_shared_expert_intermediate_size": 20})
    assert (found.config.shared_intermediate, found.doubts) == (40, {})


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("afmoe", {"route_norm": False}, "route_norm: False, which not every"),
        ("afmoe", {"route_scale": None, "routed_scaling_factor": 2}, "routed_scaling_factor: 2, which not every"),
        ("bailing_hybrid", LING | {"topk_group": None}, "no topk_group"),
        ("cohere2_moe", {"shared_expert_combination_strategy": "average"}, "averages"),
        ("dbrx", {"ffn_config": SMALL["ffn_config"] | {"moe_normalize_expert_weights": 2}}, "no norm but their sum"),
        ("dbrx", {"ffn_config": SMALL["ffn_config"] | {"moe_normalize_expert_weights": None}}, "no moe_normalize"),
        ("deepseek_v3", {"route_scale": 2}, "route_scale: 2, which is about the block"),
        ("hunyuan_v1_moe", {"num_shared_expert": [1, 2]}, "num_shared_expert: [1, 2]"),
        ("hunyuan_v1_moe", {"use_mixed_mlp_moe": False}, "use_mixed_mlp_moe: False"),
        ("hunyuan_v1_moe", {"moe_intermediate_size": 8}, "moe_intermediate_size: 8"),
        ("hy_v3", {"moe_router_use_sigmoid": False}, "moe_router_use_sigmoid: False"),
        ("hy_v3", {"router_scaling_factor": None, "routed_scaling_factor": 2}, "no router_scaling_factor"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "caps its router's logits"),
        ("mimo_v2_flash", {"routed_scaling_factor": 2}, "routed_scaling_factor: 2, which not every"),
        ("mistral4", {"n_group": 4}, "its best two experts"),
        ("step3p5", {"swiglu_limits_shared": [1.5]}, "not one value for each layer"),
    ],
)
def test_a_field_that_leads_away_from_the_familys_block_is_the_cause(name, fields, cause):
    assert cause in str(block_with(name, fields).doubts.values())


def test_only_the_layers_whose_shared_expert_has_its_own_limit_are_refused():
    layers = {"num_hidden_layers": 4, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
    layers |= {"swiglu_limits": [0, 0, 7, 7], "swiglu_limits_shared": [3, None, 7, 16]}
    assert [list(block_with("step3p5", layers, index).doubts) for index in (None, 1, 2)] == [[], [], []]
    assert "limit is 16, and theirs is 7.0" in block_with("step3p5", layers, 3).doubts["shared_intermediate"]
    assert block_with("step3p5", layers).notes == ("the shared expert has another limit in 2 layers",)
