"""Each family whose router is read: its config.json and the block's reference, against transformers' own block."""

import json
import re
from dataclasses import replace

import pytest
import torch
from formats.draws import relative_error
from formats.test_architectures import is_transposed, library_block, loaded, written
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.granitemoeshared.modeling_granitemoeshared import GraniteMoeSharedMLP

from moebench.backends.transformers_block import block_tensors
from moebench.formats import block_config
from moebench.formats.block_config import block_of
from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.model_layer import layer_of
from moebench.specs import TrialSpec
from moebench.worker.experts import experts_of
from moebench.worker.inputs import seeded_draws
from moebench.worker.reference import block_reference

NAMES = [name for pattern in block_config._FAMILIES for name in pattern.split("|")]
NOT_IN_TRANSFORMERS = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl"}  # with the code that they use
SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 12),
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token"), 3),
    **dict.fromkeys(("n_group", "num_expert_group"), 4),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts"), 1),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 24),
    **{"shared_intermediate_size": 24, "intermediate_size": 16, "moe_intermediate_size": 8, "moe_latent_size": 32},
    **{"topk_group": 2, "routed_scaling_factor": 1.7, "swiglu_limit": 1.5},
}
CHANGED = {"n_shared_experts": 2, "num_shared_experts": 2, "topk_method": "group_limited_greedy"}


def small_config(name, changed):
    fields = json.loads(written(f"{name}_text" if f"{name}_text" in CONFIG_MAPPING_NAMES else name))
    fields |= {key: value for key, value in (SMALL | changed).items() if key in fields}
    if "mlp_layer_types" in fields and name == "deepseek_v4":
        fields["mlp_layer_types"] = ["moe"] * fields["num_hidden_layers"]
    return fields


def library_output(config, experts, x):
    block, module = library_block(config)
    plain = {"gate_up_proj" if experts.activation.gated else "up_proj": experts.w1.data, "down_proj": experts.w2.data}
    plain = {key: tensor.mT if is_transposed(module) else tensor for key, tensor in plain.items()}
    tensors = {
        f"experts.{key}": own for key, own in (gpt_oss_tensors(experts) if experts.has_biases else plain).items()
    }
    tensors |= block_tensors(experts.block, list(block.state_dict()))
    block.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
    if hasattr(module, "config"):
        module.config._experts_implementation = "eager"
    with torch.no_grad():
        output = block.eval()(x[None])
        if config.model_type in ("granitemoeshared", "granitemoehybrid"):  # their decoder layer adds this
            shared = GraniteMoeSharedMLP(config)
            own = {"input_linear.weight": experts.block.shared_w1, "output_linear.weight": experts.block.shared_w2}
            shared.load_state_dict(own)
            output += shared(x)
    return (output[0] if isinstance(output, tuple) else output).view(x.shape)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NOT_IN_TRANSFORMERS])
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
    layer = layer_of(small_config(like, {}))
    assert block_of(replace(layer, fields=layer.fields | {"model_type": name})) == block_of(layer)
