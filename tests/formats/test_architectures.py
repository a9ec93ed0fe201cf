"""Every MoE architecture of the installed transformers: its config.json, as read, against the layer that it builds."""

import importlib
import json
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from formats.draws import draw, relative_error
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, CONFIG_MAPPING_NAMES, model_type_to_module_name

from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.facts import format_named
from moebench.formats.model_layer import layer_of
from moebench.formats.seeded import seeded_experts
from moebench.worker.reference import reference

MODELS = Path(transformers.__file__).parent / "models"
CANNOT_EXPRESS = {  # with the cause that the refusal must give
    "doge": "product keys",
    "ergo": "a norm after",
    "muse_spark": "a norm after",
    "nllb": "biases",
    "vitpose": "no router",
}
# Some defaults leave the experts out.
SWITCHED_ON = {"enable_moe_block": True, "top_k_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
SWITCHED_ON |= {"num_experts": 8, "n_routed_experts": 8, "n_shared_experts": 1, "moe_latent_size": 160}
# And some cannot be built as they are.
COMPLETED = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse"] * 32},
    "doge": {"is_moe": True},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
}
WIDTHS = re.compile(r"intermediate_size|ffn_hidden_size|moe_latent_size|d_ff")


def has_experts(model_type):
    folder = MODELS / model_type_to_module_name(model_type)
    return any(re.search(r"^    \w*experts\w*:", file.read_text(), re.M) for file in folder.glob("configuration_*.py"))


def mentions_experts(fields):
    return any(
        "experts" in name or (isinstance(value, dict) and mentions_experts(value)) for name, value in fields.items()
    )


@cache
def written(model_type):
    return CONFIG_MAPPING[model_type]().to_json_string(use_diff=False)


def told_apart(fields, step):
    """Gives each width and constant a value of its own, so that reading the wrong field shows."""
    changed = {}
    for name, value in (fields | COMPLETED.get(fields.get("model_type"), {})).items():
        if isinstance(value, dict):
            value = value if "vision" in name or "audio" in name else told_apart(value, step)
        elif value is None and name in SWITCHED_ON:
            value = SWITCHED_ON[name]
        elif name == "enable_moe_block":
            value = True
        elif WIDTHS.search(name) and type(value) is int:
            value += 32 * next(step)
        elif name in ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap") and value:
            value *= 0.5
        elif name in ("swiglu_limits", "expert_swiglu_limit_list"):
            value = [1.5] * fields["num_hidden_layers"]
        changed[name] = value
    return changed


class Built(Exception):
    pass


def loaded(fields, folder):
    (folder / "config.json").write_text(json.dumps(fields))
    return CONFIG_MAPPING[fields["model_type"]].from_pretrained(folder)


def library_block(whole):
    """The first MoE block of the language model, on the meta device. Building stops there."""
    config = whole.get_text_config()
    if type(config) in transformers.MODEL_MAPPING:
        model = transformers.MODEL_MAPPING[type(config)]
    else:
        source = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        whole_models = (each for name, each in vars(source).items() if re.search("(?<!Trained)Model$", name))
        model = next(each for each in whole_models if getattr(each, "config_class", None) is type(config))
    found = []

    def watch(parent, name, module):
        if type(module).__name__.endswith("Experts") and "shared" not in name and "MoA" not in type(parent).__name__:
            found.append((parent, module))
        elif found and module is found[0][0]:
            raise Built

    with register_module_module_registration_hook(watch), torch.device("meta"), pytest.raises(Built):
        model(config)
    return found[0]


def library_sizes(block, module):
    tensors = dict((block if "JetMoe" in type(block).__name__ else module).named_parameters())
    if "mlp.w2" in tensors:  # DBRX stacks all experts' rows
        count, hidden = module.num_experts, tensors["mlp.w2"].shape[1]
        width = len(tensors["mlp.w2"]) // count
    elif "expert_0.wo.weight" in tensors:
        count, (hidden, width) = len(module), tensors["expert_0.wo.weight"].shape
    else:
        count, hidden, width = tensors.get("down_proj", tensors.get("output_linear.weight")).shape
        hidden, width = (width, hidden) if is_transposed(module) else (hidden, width)
    choices = {getattr(part, name, None) for part in block.modules() for name in ("top_k", "moe_top_k")} - {None}
    choices = {block.router.config.top_k_experts} if "Gemma" in type(block).__name__ else choices
    (top_k,) = choices or ({1} if "Switch" in type(block).__name__ else ())
    return {"hidden": hidden, "intermediate": width, "experts": count, "top_k": top_k}


def is_transposed(module):
    return getattr(module, "is_transposed", False) or "Llama4" in type(module).__name__


def library_result(block, module, experts, x, weights, ids):
    """With the library's own code, on a small layer's weights."""
    w1, w2, name = experts.w1.dequantize(), experts.w2.dequantize(), type(module).__name__
    if hasattr(module, "_apply_gate"):  # transformers' common experts module
        plain = {"gate_up_proj" if module.has_gate else "up_proj": w1, "down_proj": w2}
        plain = {key: tensor.mT if is_transposed(module) else tensor for key, tensor in plain.items()}
        if module.has_bias:
            plain |= {"gate_up_proj_bias": experts.w1_bias, "down_proj_bias": experts.w2_bias}
        for key, tensor in (plain if module.is_concatenated else gpt_oss_tensors(experts)).items():
            setattr(module, key, torch.nn.Parameter(tensor.float()))
        module.num_experts, module.config._experts_implementation = len(w1), "eager"
        return module(x, ids.long(), weights)
    rows = (x[:, None] * weights[..., None] if "Llama4" in name else x[:, None].expand(-1, ids.shape[1], -1))[..., None]
    inner = (w1[ids] @ rows)[..., 0]
    if "Switch" in name:
        inner = module["expert_0"].act(inner)
    else:
        function = (
            module.act_fn if "Llama4" in name else module.mlp.activation_fn if "Dbrx" in name else block.activation
        )
        inner = function(inner.chunk(2, -1)[0]) * inner.chunk(2, -1)[1]
    return ((w2[ids] @ inner[..., None])[..., 0] * (1 if "Llama4" in name else weights[..., None])).sum(1)


def is_language_model(model_type):
    return not re.search("vision|talker|encoder", model_type) and mentions_experts(json.loads(written(model_type)))


def wraps_experts(model_type):
    """A multimodal model whose default language model is another family's."""
    folder = MODELS / model_type_to_module_name(model_type)
    named = re.findall(r'CONFIG_MAPPING\["(\w+)"\]', "".join(f.read_text() for f in folder.glob("configuration_*.py")))
    return any(name in CONFIG_MAPPING_NAMES and has_experts(name) for name in named)


ARCHITECTURES = [
    name for name in CONFIG_MAPPING_NAMES if (has_experts(name) or wraps_experts(name)) and is_language_model(name)
]


def test_the_search_finds_every_family_that_has_an_experts_module():
    with_module = {
        file.parent.name
        for file in MODELS.glob("*/modeling_*.py")
        if re.search(r"^class \w+Experts\(", file.read_text(), re.M)
    }
    assert len(with_module) > 70
    assert with_module <= set(map(model_type_to_module_name, ARCHITECTURES))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_config_gives_the_layer_that_transformers_builds(model_type, tmp_path):
    config = loaded(told_apart(json.loads(written(model_type)), iter(range(1, 99))), tmp_path)
    fields = json.loads(config.to_json_string())  # as save_pretrained writes it
    layer = layer_of(fields)
    if cause := next((cause for start, cause in CANNOT_EXPRESS.items() if model_type.startswith(start)), None):
        assert cause in next(iter(layer.doubts.values()))
        return
    block, module = library_block(config)
    assert (layer.doubts, layer.sizes) == ({}, library_sizes(block, module))
    experts = seeded_experts(format_named("bf16"), 3, 32, 16, 0, "cpu", layer.variant)
    x, weights, ids = draw(experts, 8, 2)
    with torch.no_grad():
        actual = library_result(block, module, experts, x.float(), weights, ids)
    assert relative_error(actual, reference(experts, x.float(), weights, ids, None)) < 1e-5

    # The library has a default for a field that a file leaves out. Reading another field in its place would be wrong.
    for name in ("moe_intermediate_size", "expert_ffn_hidden_size", "hidden_activation", "mlp_hidden_act"):
        fewer = {key: value for key, value in fields.items() if key != name}
        if (lacking := layer_of(fewer)) != layer and not lacking.doubts:
            assert (lacking.sizes, lacking.variant) == (
                library_sizes(*library_block(loaded(fewer, tmp_path))),
                layer.variant,
            )
