"""Which layers of a model have routed experts, and in what format, from its config.json. Needs no torch."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moebench.errors import InputError
from moebench.files import read_json
from moebench.formats.facts import Format, format_named
from moebench.formats.families import FAMILY_OF_ARCHITECTURE, family_named
from moebench.formats.module_names import Place, place_of
from moebench.formats.schemes import UnknownSchemeError, normalized, quantized_name

Config = dict[str, Any]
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
# Files beside config.json in which some models name their format, and what each one's name implies.
QUANTIZATION_FILES: dict[str, Config] = {
    "hf_quant_config.json": {},
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
    "quant_model_description.json": {"quant_method": "ascend"},
}
_LANGUAGE_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config", "vlm_config")
_EXPERT_SECTIONS = ("ffn_config", "moe_config", "moe")


def format_of(config: Config, folder: Path | None = None, modules: list[str] | None = None) -> Format:
    """The routed experts' usual format, or that of the expert whose first and second projection `modules` names."""
    if modules:
        return known_format(_format_or_cause(config, quantization_of(config, folder), [[name] for name in modules]))
    formats = formats_by_layer(config, folder)
    return known_format(formats[usual_layers(formats)[0]])


def formats_by_layer(config: Config, folder: Path | None) -> dict[int, Format | str]:
    """Of each layer with experts: its format, or what was found in place of one."""
    quantization, layers = quantization_of(config, folder), moe_layers_of(config) or (0,)
    text, wrapped = text_config(config), any(name in config for name in _LANGUAGE_SECTIONS)
    place = place_of(_texts_in(quantization), family_named(family_of(config)).modules, wrapped)
    count = next((text[name] for name in SIZE_FIELDS["experts"] if type(text.get(name)) is int), 1)
    return {
        index: _format_or_cause(
            config, quantization, place.projections(index, count), None if place.sure else (place, index)
        )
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
    text = text_config(config)
    if own := next((name for each, name in FAMILY_OF_ARCHITECTURE.items() if text.get("architectures") == [each]), ""):
        return own
    if "model_type" not in text and "dim" in text and isinstance(text.get("moe"), dict):  # Mistral's params.json
        return "mistral_large3" if text.get("expert_hidden_dim") else "mixtral"
    return str(text.get("model_type", "")).removesuffix("_text")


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
    step = first_of("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    period, dense = text.get("expert_layer_period") or 1, text.get("mlp_only_layers") or []
    every = 1 if by_layer else first_of("moe_layer_freq", "route_every_n") or 1
    if not (all(type(each) is int for each in (count, first, step, period, every)) and isinstance(dense, list)):
        raise InputError("the model's config.json does not count its layers in whole numbers. Mend the file.")
    if count > MOST_LAYERS:
        raise InputError(f"the model's config.json has {count} layers, and at most {MOST_LAYERS} are read. Mend it.")
    if isinstance(listed, list):
        return tuple(index for index in range(count) if index in listed)
    if by_layer:
        return tuple(index for index, kind in enumerate(by_layer[:count]) if kind == 1 or _is_sparse(kind))
    periodic = (index for index in range(first, count, period) if (index + 1) % step == index % every == 0)
    return tuple(index for index in periodic if index not in dense)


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
    """The `quantization_config`, with what a producer's own file adds. Empty for an unquantized model."""
    text = text_config(config)
    found = text.get("quantization_config") or text.get("compression_config") or text.get("quantization") or {}
    if not isinstance(found, dict):
        raise InputError("the model's quantization_config is not an object. Repair config.json.")
    silent = not found or (found.get("quant_method") in ("fp8", "modelopt") and "quant_algo" not in found)
    for name, implied in QUANTIZATION_FILES.items():
        if folder and (folder / name).is_file() and (not found or (silent and not implied)):
            found = implied | read_object(folder / name) | found
    if not found and isinstance(text.get("quantize"), str) and text["quantize"]:  # Ascend's
        found = {"quant_method": text["quantize"]}
    if isinstance(found.get("quantization"), dict):
        found = {key: value for key, value in found.items() if key != "quantization"} | found["quantization"]
    if text.get("expert_dtype"):
        found = {"expert_dtype": text["expert_dtype"]} | found
    return normalized(found)


def read_object(path: Path) -> Config:
    value = read_json(path, limit_mib=256)
    if not isinstance(value, dict):
        raise InputError(f"{path} holds no JSON object. Download or copy it again.")
    return value


def _unquantized_name(config: Config) -> str:
    text = text_config(config)
    dtype = text.get("dtype") or text.get("torch_dtype") or "bfloat16"
    if dtype not in ("bfloat16", "float16", "float32"):
        raise UnknownSchemeError(f"the dtype {dtype} and no quantization of the experts")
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
        names = [quantized_name(quantization, modules, guess) if quantization else None for modules in projections]
        first, second, *others = (name or _unquantized_name(config) for name in names)
        if first != second:
            return f"{first} in gate or up, but {second} in down"
        if other := next((name for name in others if name != first), None):
            return f"{first} in the first expert, but {other} in another"
        if first == "fp8-block" and family_of(config).startswith("deepseek_v4") and _lacks_expert_dtype(quantization):
            return "no expert_dtype, without which vLLM takes the experts for MXFP4, and transformers for FP8"
        return format_named(first)
    except (UnknownSchemeError, InputError) as error:
        return str(error).partition(". ")[0].rstrip(".")
    except (AttributeError, KeyError, TypeError, re.error) as error:
        return f"a malformed quantization_config ({type(error).__name__}: {error})"


def _lacks_expert_dtype(quantization: Config) -> bool:
    return quantization["quant_method"] == "fp8" and "expert_dtype" not in quantization
