"""What a model's config.json says about its routed experts. Needs no torch."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypedDict

from moebench.errors import InputError
from moebench.files import read_json
from moebench.formats.facts import Format, format_named

Config = dict[str, Any]
MODELOPT_ALGORITHMS = {
    "fp8-tensor": "FP8",
    "fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "nvfp4": "NVFP4",
    "nvfp4-a16": "W4A16_NVFP4",
    "mxfp8": "MXFP8",
}
SIZE_FIELDS = {  # our key to the config's fields, in order of preference
    "hidden": ("hidden_size",),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k"),
}


class Variant(TypedDict):
    """Keyword arguments of `seeded_experts`."""

    biases: bool
    swiglu_limit: float | None
    weight_on_input: bool


class _UnknownSchemeError(Exception):
    """Holds what was found in place of a known format."""


def format_of(config: Config, folder: Path | None = None, module: str | None = None) -> Format:
    """The routed experts' format. `module` names one expert's projection, where a config treats layers differently."""
    quantization = quantization_of(config, folder)
    try:
        name = _quantized_name(quantization, [module] if module else _likely_modules(config)) if quantization else None
        return format_named(name or _unquantized_name(config))
    except (_UnknownSchemeError, InputError) as error:
        found = str(error).partition(". ")[0].rstrip(".")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        found = f"a malformed quantization_config ({type(error).__name__}: {error})"
    raise InputError(f"cannot tell the experts' format from the model's config: found {found}. To choose, set format:")


def variant_of(config: Config) -> Variant:
    """Only the model type tells: gpt-oss's config says `silu`, and Llama 4's says nothing."""
    family = family_of(config)
    limit = float(text_config(config).get("swiglu_limit") or 7) if family == "gpt_oss" else None
    return {"biases": family == "gpt_oss", "swiglu_limit": limit, "weight_on_input": family == "llama4"}


def family_of(config: Config) -> str:
    return str(text_config(config).get("model_type", "")).removesuffix("_text")


def moe_layers_of(config: Config) -> tuple[int, ...]:
    """The layers with routed experts. Empty if the config does not say how many layers there are."""
    text = text_config(config)
    layers, first = text.get("num_hidden_layers") or 0, text.get("first_k_dense_replace") or 0
    step = text.get("decoder_sparse_step") or text.get("interleave_moe_layer_step") or 1
    dense = text.get("mlp_only_layers") or []
    if not (type(layers) is type(first) is type(step) is int and isinstance(dense, list)):
        raise InputError("the model's config.json does not count its layers in whole numbers. Mend the file.")
    return tuple(index for index in range(first, layers) if index not in dense and (index + 1) % step == 0)


def text_config(config: Config) -> Config:
    """The language model's keys, over those of a multimodal wrapper."""
    inner = config.get("text_config")
    return (
        config | {key: value for key, value in inner.items() if value is not None}
        if isinstance(inner, dict)
        else config
    )


def quantization_of(config: Config, folder: Path | None = None) -> Config:
    """The `quantization_config`, or what ModelOpt's own file says in its place. Empty for an unquantized model."""
    found = text_config(config).get("quantization_config") or {}
    if not isinstance(found, dict):
        raise InputError("the model's quantization_config is not an object. Repair config.json.")
    if not found and folder and (folder / "hf_quant_config.json").is_file():
        found = read_object(folder / "hf_quant_config.json")
    if isinstance(found.get("quantization"), dict):
        found = found["quantization"]
    return {"quant_method": "modelopt"} | found if "quant_algo" in found else found


def read_object(path: Path) -> Config:
    value = read_json(path, limit_mib=256)
    if not isinstance(value, dict):
        raise InputError(f"{path} holds no JSON object. Download or copy it again.")
    return value


def _unquantized_name(config: Config) -> str:
    text = text_config(config)
    dtype = text.get("dtype") or text.get("torch_dtype") or "bfloat16"
    if dtype not in ("bfloat16", "float16", "float32"):
        raise _UnknownSchemeError(f"the dtype {dtype} and no quantization of the experts")
    return "fp16" if dtype == "float16" else "bf16"  # engines serve fp32 models in bf16


def _likely_modules(config: Config) -> list[str]:
    """Names that an expert of a middle layer may have. The first and last layers are often dense or left alone."""
    layer = int(text_config(config).get("num_hidden_layers") or 1) // 2
    return [
        f"{root}.layers.{layer}.{block}"
        for root in ("model", "model.language_model", "language_model.model")
        for block in ("mlp.experts.0.gate_proj", "block_sparse_moe.experts.0.w1", "feed_forward.experts.0.gate_proj")
    ]


def _selects(patterns: Iterable[str] | None, modules: list[str]) -> bool:
    """Producers write a regular expression after `re:`, a glob, or a run of whole parts of the dotted name."""
    for pattern in patterns or ():
        if pattern.startswith("re:"):
            found = any(re.match(pattern[3:], module) for module in modules)
        elif "*" in pattern:
            found = any(fnmatchcase(f".{module}.", f"*.{pattern.strip('.')}.*") for module in modules)
        else:
            found = any(f".{pattern.strip('.')}." in f".{module}." for module in modules)
        if found:
            return True
    return False


def _quantized_name(quantization: Config, modules: list[str]) -> str | None:
    """None if the experts are left out."""
    exclusions = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
    if any(_selects(quantization.get(key), modules) for key in exclusions):
        return None
    method = quantization.get("quant_method")
    if method not in _READERS:
        raise _UnknownSchemeError(f"the quant_method {method!r}, not one of {', '.join(_READERS)}")
    return _READERS[method](quantization, modules)


def _compressed_tensors(quantization: Config, modules: list[str]) -> str | None:
    groups = list(quantization["config_groups"].values())
    chosen = [group for group in groups if _selects(group["targets"], modules)]
    chosen = chosen or [group for group in groups if "Linear" in group["targets"]]
    if not chosen:
        raise _UnknownSchemeError("no config group that targets the experts")
    weights, inputs = chosen[0]["weights"], chosen[0].get("input_activations")
    kind, strategy, group = f"{weights['type']}{weights['num_bits']}", weights["strategy"], weights.get("group_size")
    symmetric = weights.get("symmetric", True)
    if kind == "int4" and strategy == "group" and not inputs:
        return f"int4-g{group}" + ("" if symmetric else "-asym")
    if kind == "int8" and strategy == "group" and symmetric and not inputs:
        return f"int8-a16-g{group}"
    size = group if "group" in strategy else tuple(weights["block_structure"]) if strategy == "block" else None
    # The format, and the strategy of activations that goes with it.
    name, input_strategy = {
        ("float8", "tensor", None): ("fp8-tensor", "tensor"),
        ("float8", "channel", None): ("fp8-channel", "token"),
        ("float8", "block", (128, 128)): ("fp8-block", "group"),
        ("int8", "channel", None): ("int8", "token"),
        ("float4", "tensor_group", 16): ("nvfp4", "tensor_group"),
        ("float4", "group", 32): ("mxfp4", "group"),
        ("float6", "group", 32): ("mxfp6-e2m3", "group"),
        ("float8", "group", 32): ("mxfp8", "group"),
    }.get((kind, strategy, size), (None, None))
    described = f"{'' if symmetric else 'asymmetric '}{kind} weights per {strategy}{f' of {size}' if size else ''}"
    input_kind = f"{inputs['type']}{inputs['num_bits']}" if inputs else None
    described += f" with {input_kind} activations per {inputs['strategy']}" if inputs else ""
    if name is None or not symmetric:
        raise _UnknownSchemeError(described)
    if not inputs:
        return f"{name}-a16"
    if input_kind != kind or inputs["strategy"] != input_strategy or not inputs.get("symmetric", True):
        raise _UnknownSchemeError(described)
    return "fp8-tensor-dynamic" if name == "fp8-tensor" and inputs.get("dynamic") else name


def _modelopt(quantization: Config, modules: list[str]) -> str | None:
    algorithm = quantization.get("quant_algo")
    if algorithm == "MIXED_PRECISION":  # its config_groups can disagree; engines follow quantized_layers
        layers = quantization["quantized_layers"]
        algorithm = next((entry["quant_algo"] for key, entry in layers.items() if _selects([key], modules)), None)
    if algorithm is None:
        return None
    names = {written: name for name, written in MODELOPT_ALGORITHMS.items()}
    if algorithm not in names:
        raise _UnknownSchemeError(f"ModelOpt's quant_algo {algorithm}")
    return names[algorithm]


def _quark(quantization: Config, modules: list[str]) -> str:
    overrides = (quantization.get("layer_quant_config") or {}).items()
    scheme = next((entry for key, entry in overrides if _selects([key], modules)), None)
    scheme = scheme or quantization["global_quant_config"]
    weights, inputs = scheme["weight"], scheme.get("input_tensors")
    name = {
        ("fp4", "per_group", 32): "mxfp4",
        ("fp6_e2m3", "per_group", 32): "mxfp6-e2m3",
        ("fp6_e3m2", "per_group", 32): "mxfp6-e3m2",
        ("fp8_e4m3", "per_tensor", None): "fp8-tensor",
        ("fp8_e4m3", "per_channel", None): "fp8-channel",
    }.get((weights["dtype"], weights["qscheme"], weights.get("group_size")))
    described = f"Quark's {weights['dtype']} weights {weights['qscheme']}"
    if name is None:
        raise _UnknownSchemeError(described)
    if not inputs:
        return f"{name}-a16"
    if (inputs["dtype"], inputs["qscheme"]) != (weights["dtype"], weights["qscheme"]):
        raise _UnknownSchemeError(f"{described} with {inputs['dtype']} activations {inputs['qscheme']}")
    if name.startswith("mx"):
        return f"{name}-{inputs.get('scale_calculation_mode') or 'even'}"
    return "fp8-tensor-dynamic" if name == "fp8-tensor" and inputs.get("is_dynamic") else name


def _fp8(quantization: Config, modules: list[str]) -> str:
    block = quantization.get("weight_block_size")
    if block and list(block) != [128, 128]:
        raise _UnknownSchemeError(f"FP8 blocks of {block}")
    if block:
        return "fp8-block"
    return "fp8-tensor" if quantization.get("activation_scheme") == "static" else "fp8-tensor-dynamic"


def _awq_or_gptq(quantization: Config, modules: list[str]) -> str:
    bits, group = quantization["bits"], quantization["group_size"]
    if bits != 4 or group < 1:
        raise _UnknownSchemeError(f"{quantization['quant_method']} with {bits} bits and a group_size of {group}")
    is_awq = quantization["quant_method"] == "awq"
    asymmetric = quantization.get("zero_point", True) if is_awq else not quantization.get("sym", True)
    return f"int4-g{group}" + ("-asym" if asymmetric else "")


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _fp8,
    "mxfp4": lambda quantization, modules: "mxfp4-a16",
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
}
