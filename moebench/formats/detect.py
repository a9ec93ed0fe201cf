"""Which layers of a model have routed experts, and in what format, from its config.json. Needs no torch."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moebench.errors import InputError
from moebench.files import read_json
from moebench.formats.facts import Format, format_named
from moebench.formats.families import family_named
from moebench.formats.module_names import Place, place_of, selecting

Config = dict[str, Any]
MODELOPT_ALGORITHMS = {
    "fp8-tensor": "FP8",
    "fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "nvfp4": "NVFP4",
    "nvfp4-a16": "W4A16_NVFP4",
    "mxfp8": "MXFP8",
}
DENSE_WIDTH_FIELDS = ("intermediate_size", "ffn_hidden_size", "hidden_dim", "d_ff")  # in some families, the experts'
LATENT_FIELDS = ("moe_latent_size", "routed_expert_hidden_size")  # the width that experts see, if not the model's
SIZE_FIELDS = {  # our key to the config's fields, in order of preference
    "hidden": ("hidden_size", "d_model", "dim"),
    "intermediate": (
        *("moe_intermediate_size", "expert_ffn_hidden_size", "expert_intermediate_size", "expert_hidden_dim"),
        *("moe_ffn_hidden_size", "moe_inter_dim", *DENSE_WIDTH_FIELDS),
    ),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "num_routed_experts"),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k"),
        *("moe_topk", "moe_k", "moe_router_topk", "n_activated_experts", "num_selected_experts"),
    ),
}
MOST_LAYERS = 4096
_LANGUAGE_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config", "vlm_config")
_EXPERT_SECTIONS = ("ffn_config", "moe_config", "moe")
_EXCLUSIONS = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")


class _UnknownSchemeError(Exception):
    """Holds what was found in place of a known format."""


def format_of(config: Config, folder: Path | None = None, modules: list[str] | None = None) -> Format:
    """The routed experts' usual format, or that of the expert whose first and second projection `modules` names."""
    if modules:
        return known_format(_format_or_cause(config, quantization_of(config, folder), [[name] for name in modules]))
    formats = formats_by_layer(config, folder)
    return known_format(formats[usual_layers(formats)[0]])


def formats_by_layer(config: Config, folder: Path | None) -> dict[int, Format | str]:
    """Of each layer with experts: its format, or what was found in place of one."""
    quantization, layers = quantization_of(config, folder), moe_layers_of(config) or (0,)
    place = place_of(_texts_in(quantization), family_named(family_of(config)).module)
    return {
        index: _format_or_cause(config, quantization, place.projections(index), None if place.sure else (place, index))
        for index in layers
    }


def usual_layers(formats: dict[int, Format | str]) -> list[int]:
    """Those with the commonest format. A layer that a quantizer left out may be a dense one, so it counts last."""
    quantized = [found for found in formats.values() if isinstance(found, str) or found.bits < 16]
    usual = Counter(quantized or formats.values()).most_common(1)[0][0]
    return [index for index, found in formats.items() if found == usual]


def known_format(found: Format | str) -> Format:
    if isinstance(found, str):
        raise InputError(
            f"cannot tell the experts' format from the model's config: found {found}. To choose, set format:"
        )
    return found


def family_of(config: Config) -> str:
    return str(text_config(config).get("model_type", "")).removesuffix("_text")


def moe_layers_of(config: Config) -> tuple[int, ...]:
    """The layers with routed experts. Empty if the config does not say how many layers there are."""
    text = text_config(config)
    listed = text.get("moe_layers_enum") or text.get("moe_layers")
    listed = [int(index) for index in re.findall(r"\d{1,9}", listed)] if isinstance(listed, str) else listed
    kinds = [text.get(name) for name in ("mlp_layer_types", "moe_layer_freq", "hybrid_override_pattern")]
    kinds += [text.get("layers_block_type")] * family_of(config).startswith("nemotron")
    by_layer = next((each for each in kinds if each and isinstance(each, list | str)), None)

    def first_of(*names: str) -> Any:
        value = next((text[name] for name in names if text.get(name)), None)
        return int(value) if isinstance(value, float) and value.is_integer() else value

    count = first_of("num_hidden_layers", "num_layers", "n_layers") or len(by_layer or ())
    first = first_of("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "expert_layer_offset") or 0
    first = first[0] if isinstance(first, list) else first  # ERNIE's vision models have one for each modality
    step, dense = first_of("decoder_sparse_step", "interleave_moe_layer_step") or 1, text.get("mlp_only_layers") or []
    period = text.get("expert_layer_period") or 1
    if not (type(count) is type(first) is type(step) is type(period) is int and isinstance(dense, list)):
        raise InputError("the model's config.json does not count its layers in whole numbers. Mend the file.")
    if count > MOST_LAYERS:
        raise InputError(f"the model's config.json has {count} layers, and at most {MOST_LAYERS} are read. Mend it.")
    if isinstance(listed, list):
        return tuple(index for index in range(count) if index in listed)
    if by_layer:
        return tuple(index for index, kind in enumerate(by_layer[:count]) if kind == 1 or _is_sparse(kind))
    return tuple(index for index in range(first, count, period) if index not in dense and (index + 1) % step == 0)


def _is_sparse(kind: object) -> bool:
    return isinstance(kind, str) and (kind in ("E", "sparse") or "moe" in kind)


def text_config(config: Config) -> Config:
    """The language model's fields, over those of any multimodal wrapper, and with its experts' own section."""
    for name in _LANGUAGE_SECTIONS:
        if isinstance(inner := config.get(name), dict):
            outer = {key: value for key, value in config.items() if key not in _LANGUAGE_SECTIONS}
            return text_config(outer | {key: value for key, value in inner.items() if value is not None})
    for name in _EXPERT_SECTIONS:
        if isinstance(inner := config.get(name), dict):
            own = {key: value for key, value in inner.items() if key not in ("model_type", "hidden_size", "dtype")}
            config = config | {key: value for key, value in own.items() if value is not None}
    return config


def quantization_of(config: Config, folder: Path | None = None) -> Config:
    """The `quantization_config`, with what ModelOpt's own file adds. Empty for an unquantized model."""
    text = text_config(config)
    found = text.get("quantization_config") or text.get("compression_config") or text.get("quantization") or {}
    if not isinstance(found, dict):
        raise InputError("the model's quantization_config is not an object. Repair config.json.")
    silent = not found or (found.get("quant_method") in ("fp8", "modelopt") and "quant_algo" not in found)
    if silent and folder and (folder / "hf_quant_config.json").is_file():
        found = read_object(folder / "hf_quant_config.json") | found
    if isinstance(found.get("quantization"), dict):
        found = {key: value for key, value in found.items() if key != "quantization"} | found["quantization"]
    if text.get("expert_dtype"):
        found = {"expert_dtype": text["expert_dtype"]} | found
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


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _format_or_cause(
    config: Config, quantization: Config, projections: list[list[str]], guess: tuple[Place, int] | None = None
) -> Format | str:
    """`projections` has the possible names of each. With `guess`, the experts of that layer may have others."""
    try:
        names = [_quantized_name(quantization, modules, guess) if quantization else None for modules in projections]
        first, second = (name or _unquantized_name(config) for name in names)
        return format_named(first) if first == second else f"{first} in gate and up, but {second} in down"
    except (_UnknownSchemeError, InputError) as error:
        return str(error).partition(". ")[0].rstrip(".")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        return f"a malformed quantization_config ({type(error).__name__}: {error})"


def _quantized_name(quantization: Config, modules: list[str], guess: tuple[Place, int] | None) -> str | None:
    """None if the experts are left out."""
    overrides = quantization.get("dynamic") or quantization.get("extra_config")  # GPTQModel's and AutoRound's
    if overrides and (own := selecting((f"re:{key.lstrip('+-:')}" for key in overrides), modules)):
        raise _UnknownSchemeError(f"settings of their own for {own[3:]}")
    for key in _EXCLUSIONS:
        if pattern := selecting(quantization.get(key), modules):
            if guess and "expert" not in pattern and not selecting([pattern], guess[0].layers(guess[1])):
                raise _UnknownSchemeError(f"an entry of {key} for a module that may or may not hold the experts")
            return None
    method = quantization.get("quant_method")
    read = ("expert_dtype", "moe_quant_algo") if method in ("fp8", "modelopt") else ()
    for key, value in quantization.items():
        if value and key not in read and re.search("expert|moe|store_dtype", key):
            raise _UnknownSchemeError(f"{key}: {value!r:.60} with the quant_method {method}")
    if method not in _READERS:
        raise _UnknownSchemeError(f"the quant_method {method!r}, not one of {', '.join(_READERS)}")
    name = _READERS[method](quantization, modules)
    if name is None and guess and quantization.get("quantized_layers"):
        raise _UnknownSchemeError("no entry of quantized_layers that is known to be the experts'")
    return name


def _compressed_tensors(quantization: Config, modules: list[str]) -> str | None:
    groups = list(quantization["config_groups"].values())
    chosen = [group for group in groups if selecting(group["targets"], modules)]
    chosen = chosen or [group for group in groups if "Linear" in group["targets"]]
    if not chosen:
        raise _UnknownSchemeError("no config group that targets the experts")
    weights, inputs = chosen[0]["weights"], chosen[0].get("input_activations")
    kind, strategy, group = f"{weights['type']}{weights['num_bits']}", weights["strategy"], weights.get("group_size")
    symmetric = weights.get("symmetric", True)
    if kind == "int4" and strategy == "group" and not inputs:
        return f"int4-g{group}" + ("" if symmetric else "-asym")
    input_kind = f"{inputs['type']}{inputs['num_bits']}" if inputs else None
    if symmetric and strategy == "group" and input_kind == "float8" and inputs.get("dynamic") is True:
        if kind == "int4" and inputs["strategy"] == "token":
            return f"int4-g{group}-fp8"
        if (kind, group, inputs["strategy"], inputs.get("group_size")) == ("float4", 32, "group", 32):
            return "mxfp4-mxfp8"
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
        algorithm = layers[key]["quant_algo"] if (key := selecting(layers, modules)) else None
    if algorithm is None:
        return None
    names = {written: name for name, written in MODELOPT_ALGORITHMS.items()}
    if algorithm not in names:
        raise _UnknownSchemeError(f"ModelOpt's quant_algo {algorithm}")
    return names[algorithm]


def _quark(quantization: Config, modules: list[str]) -> str:
    overrides = quantization.get("layer_quant_config") or {}
    scheme = overrides[key] if (key := selecting(overrides, modules)) else quantization["global_quant_config"]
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
    if (name, inputs["dtype"], inputs["qscheme"], inputs.get("group_size")) == ("mxfp4", "fp8_e4m3", "per_group", 32):
        return "mxfp4-mxfp8"
    if (inputs["dtype"], inputs["qscheme"]) != (weights["dtype"], weights["qscheme"]):
        raise _UnknownSchemeError(f"{described} with {inputs['dtype']} activations {inputs['qscheme']}")
    if name.startswith("mx"):
        return f"{name}-{inputs.get('scale_calculation_mode') or 'even'}"
    return "fp8-tensor-dynamic" if name == "fp8-tensor" and inputs.get("is_dynamic") else name


def _fp8(quantization: Config, modules: list[str]) -> str:
    """DeepSeek V4 names this method for its other layers, and says apart what its experts are."""
    algorithm = {"quant_algo": quantization.get("moe_quant_algo")}
    if name := _modelopt(quantization if quantization.get("quant_algo") else algorithm, modules):
        return name
    if (dtype := quantization.get("expert_dtype") or "fp8") != "fp8":
        if dtype != "fp4":
            raise _UnknownSchemeError(f"the expert_dtype {dtype}")
        return "mxfp4-mxfp8"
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
    "mxfp8": lambda quantization, modules: "mxfp8",
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
}
