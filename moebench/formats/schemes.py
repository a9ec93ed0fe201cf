"""The name of the format that a `quantization_config` gives a module, for each producer's way to say it."""

import json
import re
from collections.abc import Callable
from typing import Any

from moebench.formats.module_names import Place, selecting

Settings = dict[str, Any]
MODELOPT_ALGORITHMS = {  # those whose checkpoints are read and written
    "fp8-tensor": "FP8",
    "fp8-channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "nvfp4": "NVFP4",
    "nvfp4-a16": "W4A16_NVFP4",
    "mxfp8": "MXFP8",
}
_MODELOPT_NAMES = {written: name for name, written in MODELOPT_ALGORITHMS.items()} | {
    "FP8_PB_WO": "fp8-block",  # in spite of the name, engines quantize its activations
    "FP8_BLOCK_SCALES": "fp8-block",
    "W8A16_FP8": "fp8-tensor-a16",
}
_EXCLUSIONS = ("ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert")
_OVERRIDES = ("dynamic", "extra_config")  # GPTQModel's and AutoRound's settings by module
_METHOD_ALIASES = {
    **dict.fromkeys(("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
    "compressed_tensors": "compressed-tensors",
    "deepseek_v4_fp8": "fp8",
    "gpt_oss_mxfp4": "mxfp4",
}
_AUTO_ROUND_PACKINGS = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}
_AWQ_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_EXPERT = re.compile(r"[\w.]*experts\.\d+")
_EXPERT_CLASSES = ("RoutedExperts", "FusedMoE", "Linear")  # as targets, the most specific first
_NOT_EXPERTS = re.compile(
    "(?!.*(mlp|ffn|moe|expert|feed_forward|mixer)).*(attn|attention|embed|lm_head)", re.IGNORECASE
)


class UnknownSchemeError(Exception):
    """Holds what was found in place of a known format."""


def normalized(quantization: Settings) -> Settings:
    """A copy in which each thing that producers spell in several ways has one spelling."""
    quantization = dict(json.loads(json.dumps(quantization), parse_float=_number))
    method = str(quantization.get("quant_method") or "modelopt" * ("quant_algo" in quantization)).lower()
    method = _METHOD_ALIASES.get(method, method)
    if method == "auto-round":
        method = _AUTO_ROUND_PACKINGS.get(str(quantization.get("packing_format")), method)
    if method == "awq":
        quantization = {_AWQ_KEYS.get(key, key): value for key, value in quantization.items()}
    for key in _OVERRIDES:
        if isinstance(entries := quantization.get(key), dict):
            quantization[key] = {
                _override_pattern(name): {"bits": 16} if name.startswith("-:") else own for name, own in entries.items()
            }
    if method == "compressed-tensors" and isinstance(ignored := quantization.get("ignore"), list):
        # Some versions list the module around each expert's projections, and still quantize those.
        quantization["ignore"] = [each for each in ignored if not _EXPERT.fullmatch(str(each))]
    if not method and quantization.get("qformat_weight") == "fp8_e4m3":
        dynamic = quantization.get("qscheme_act") in ("NO_SCALES", "BLOCK")
        block = [quantization.get("block_size_out"), quantization.get("block_size_in")]
        blocks = {"weight_block_size": block} if quantization.get("qscheme_weight") == "BLOCK" else {}
        return {"quant_method": "fp8", "activation_scheme": "dynamic" if dynamic else "static", **blocks}
    return quantization | {"quant_method": method} if method else quantization


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def quantized_name(quantization: Settings, modules: list[str], guess: tuple[Place, int] | None) -> str | None:
    """None if the module is left out. It has one of the names `modules`, or with `guess` perhaps another."""
    name = _name_by_method(quantization, modules, guess)
    dtype = quantization.get("expert_dtype")
    if name is None and dtype:  # left as they were, which need not be in 16 bits
        if dtype == "fp4" and quantization["quant_method"] == "fp8" and quantization.get("moe_quant_algo"):
            return "mxfp4-mxfp8"
        raise UnknownSchemeError(f"the expert_dtype {dtype}, and experts that the quantization_config leaves out")
    return name


def _name_by_method(quantization: Settings, modules: list[str], guess: tuple[Place, int] | None) -> str | None:
    method = quantization.get("quant_method", "")

    def check_meant(key: str, pattern: str) -> None:
        if guess and "expert" not in pattern and not selecting([pattern], guess[0].layers(guess[1])):
            raise UnknownSchemeError(f"an entry of {key} for a module that may or may not hold the experts")

    for key in _OVERRIDES:
        if pattern := selecting(quantization.get(key), modules):
            check_meant(key, pattern)
            quantization = quantization | quantization[key][pattern]
            if quantization.get("bits") in (16, 32):
                return None
    for key in _EXCLUSIONS:
        if pattern := selecting(quantization.get(key), modules):
            check_meant(key, pattern)
            return None
    read = (
        "expert_dtype",
        *{"fp8": ("moe_quant_algo", "store_dtype"), "modelopt": ("moe_quant_algo",)}.get(method, ()),
    )
    for key, value in quantization.items():
        if value and (key not in read or not method) and re.search("expert|moe|store_dtype", key):
            raise UnknownSchemeError(f"{key}: {value!r:.60} with the quant_method {method or None}")
    if method not in _READERS:
        raise UnknownSchemeError(f"the quant_method {method or None!r}, not one of {', '.join(_READERS)}")
    name = _READERS[method](quantization, modules)
    if name is None and guess and quantization.get("quantized_layers"):
        raise UnknownSchemeError("no entry of quantized_layers that is known to be the experts'")
    return name


def _override_pattern(key: str) -> str:
    """A plain name stays one, since a config may list every projection of every expert."""
    key = key.removeprefix("+:").removeprefix("-:")
    return key if re.fullmatch(r"[\w.]+", key) else f"re:{key}"


def _includes_experts(targets: list[str], modules: list[str]) -> bool:
    return any(name in targets for name in _EXPERT_CLASSES) or bool(selecting(targets, modules))


def _check_plain_matrices(quantization: Settings, modules: list[str]) -> None:
    """compressed-tensors can also prune weights, and rotate activations while the model runs."""
    sparsity = quantization.get("sparsity_config") or {}
    steps = [
        (f"a {group.get('type')} transform of the experts' activations", step)
        for group in ((quantization.get("transform_config") or {}).get("config_groups") or {}).values()
        for step in group["apply"]
        if step["location"] in ("input", "output")
    ]
    steps += (
        [(f"weights stored as {sparsity['format']}", sparsity)] if sparsity.get("format", "dense") != "dense" else []
    )
    for what, step in steps:
        if _includes_experts(step.get("targets") or ["Linear"], modules) and not selecting(step.get("ignore"), modules):
            raise UnknownSchemeError(what)


def _compressed_tensors(quantization: Settings, modules: list[str]) -> str | None:
    _check_plain_matrices(quantization, modules)
    groups = list((quantization.get("config_groups") or {}).values())
    chosen = [group for group in groups if selecting(group["targets"], modules)]
    chosen += [group for name in _EXPERT_CLASSES for group in groups if name in group["targets"]]
    if not chosen:
        if not all(_NOT_EXPERTS.match(target) for group in groups for target in group["targets"]):
            raise UnknownSchemeError("no config group that targets the experts")
        return None
    weights, inputs = chosen[0]["weights"], chosen[0].get("input_activations")
    kind, strategy, group = f"{weights['type']}{weights['num_bits']}", weights["strategy"], weights.get("group_size")
    symmetric = weights.get("symmetric", True)
    if kind == "int4" and strategy == "group" and not inputs:
        return f"int4-g{group}" + ("" if symmetric else "-asym")
    scales = str(weights.get("scale_dtype") or "uint8")
    if kind.startswith("float") and strategy == "group" and not re.search("uint8|e8m0", scales):
        raise UnknownSchemeError(f"{kind} weights in groups whose scales are {scales}, and not powers of two")
    input_kind = f"{inputs['type']}{inputs['num_bits']}" if inputs else None
    if symmetric and strategy == "group" and input_kind == "float8" and inputs.get("dynamic") is True:
        if kind == "int4" and inputs["strategy"] == "token":
            return f"int4-g{group}-fp8"
        if (kind, group, inputs["strategy"], inputs.get("group_size")) == ("float4", 32, "group", 32):
            return "mxfp4-mxfp8"
    if kind == "int8" and strategy == "group" and symmetric and not inputs:
        return f"int8-a16-g{group}"
    size = group if "group" in strategy else tuple(weights["block_structure"]) if strategy == "block" else None
    # The format, and the strategy and group size of the activations that go with it.
    name, *input_layout = {
        ("float8", "tensor", None): ("fp8-tensor", "tensor", None),
        ("float8", "channel", None): ("fp8-channel", "token", None),
        ("float8", "block", (128, 128)): ("fp8-block", "group", 128),
        ("int8", "channel", None): ("int8", "token", None),
        ("float4", "tensor_group", 16): ("nvfp4", "tensor_group", 16),
        ("float4", "group", 32): ("mxfp4", "group", 32),
        ("float6", "group", 32): ("mxfp6-e2m3", "group", 32),
        ("float8", "group", 32): ("mxfp8", "group", 32),
    }.get((kind, strategy, size), (None, None, None))
    input_size = inputs.get("group_size") if inputs and "group" in inputs["strategy"] else None
    described = f"{'' if symmetric else 'asymmetric '}{kind} weights per {strategy}{f' of {size}' if size else ''}"
    described += f" with {input_kind} activations per {inputs['strategy']}" if inputs else ""
    described += f" of {input_size}" if input_size else ""
    if name is None or not symmetric:
        raise UnknownSchemeError(described)
    if not inputs:
        return f"{name}-a16"
    if input_kind != kind or [inputs["strategy"], input_size] != input_layout or not inputs.get("symmetric", True):
        raise UnknownSchemeError(described)
    return "fp8-tensor-dynamic" if name == "fp8-tensor" and inputs.get("dynamic") else name


def _modelopt(quantization: Settings, modules: list[str]) -> str | None:
    if "quant_algo" not in quantization:
        raise UnknownSchemeError("the quant_method modelopt, and no quant_algo there or in hf_quant_config.json")
    own = quantization
    if own["quant_algo"] == "MIXED_PRECISION":  # its config_groups can disagree; engines follow quantized_layers
        layers = quantization["quantized_layers"]
        own = layers[key] if (key := selecting(layers, modules)) else {"quant_algo": None}
    if own["quant_algo"] is None:
        return None
    name = _MODELOPT_NAMES.get(own["quant_algo"].upper())
    if name is None:
        raise UnknownSchemeError(f"ModelOpt's quant_algo {own['quant_algo']}")
    if name.startswith("nvfp4") and own.get("group_size") not in (None, 16):
        raise UnknownSchemeError(f"{own['quant_algo']} with a group_size of {own['group_size']}")
    groups = (own.get("config_groups") or {}).values()
    return "nvfp4-a16" if name == "nvfp4" and groups and not any(g.get("input_activations") for g in groups) else name


def _quark(quantization: Settings, modules: list[str]) -> str:
    for step in quantization.get("algo_config") or ():
        if step.get("name") == "rotation" and (step.get("online_r1_rotation") or step.get("r4")):
            raise UnknownSchemeError("Quark's rotation of activations while the model runs")
    by_name, by_type = (quantization.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    key = selecting(by_name, modules)
    scheme = by_name[key] if key else by_type.get("Linear") or quantization["global_quant_config"]
    weights, inputs = scheme["weight"], scheme.get("input_tensors")
    if isinstance(weights, list) or isinstance(inputs, list):
        raise UnknownSchemeError("Quark's quantization in two stages")
    layout = _quark_layout(weights)
    name = {
        ("fp4", "per_group", 32): "mxfp4",
        ("fp6_e2m3", "per_group", 32): "mxfp6-e2m3",
        ("fp6_e3m2", "per_group", 32): "mxfp6-e3m2",
        ("fp8_e4m3", "per_tensor", None): "fp8-tensor",
        ("fp8_e4m3", "per_channel", None): "fp8-channel",
        ("fp8_e4m3", "per_block", (128, 128)): "fp8-block",
        ("int8", "per_channel", None): "int8",
    }.get(layout)
    described = f"Quark's {weights['dtype']} weights {weights['qscheme']}"
    if name is None or (name == "int8" and not all(part.get("symmetric") for part in (weights, inputs) if part)):
        raise UnknownSchemeError(described)
    if not inputs:
        return f"{name}-a16"
    if (name, _quark_layout(inputs)) == ("mxfp4", ("fp8_e4m3", "per_group", 32)):
        return "mxfp4-mxfp8"
    if _quark_layout(inputs) != (("fp8_e4m3", "per_group", 128) if name == "fp8-block" else layout):
        raise UnknownSchemeError(f"{described} with {inputs['dtype']} activations {inputs['qscheme']}")
    if name.startswith("mx"):
        return f"{name}-{inputs.get('scale_calculation_mode') or 'even'}"
    return "fp8-tensor-dynamic" if name == "fp8-tensor" and inputs.get("is_dynamic") else name


def _quark_layout(part: Settings) -> tuple[str, str, Any]:
    size = tuple(part["block_size"]) if part["qscheme"] == "per_block" else part.get("group_size")
    return part["dtype"], part["qscheme"], size


def _fp8(quantization: Settings, modules: list[str]) -> str:
    """DeepSeek V4 and MiMo name this method for their other layers, and say apart what their experts are."""
    algorithm = {"quant_algo": quantization.get("moe_quant_algo")}
    if name := _modelopt(quantization if quantization.get("quant_algo") else algorithm, modules):
        return name
    for key, word, name in (("store_dtype", "mxfp4", "mxfp4-a16"), ("expert_dtype", "fp4", "mxfp4-mxfp8")):
        if (dtype := quantization.get(key) or "fp8") != "fp8":
            if dtype != word:
                raise UnknownSchemeError(f"the {key} {dtype}")
            return name
    if "e4m3" not in (quantization.get("fmt") or "e4m3"):
        raise UnknownSchemeError(f"FP8 with the fmt {quantization['fmt']}")
    block = quantization.get("weight_block_size")
    if block and list(block) != [128, 128]:
        raise UnknownSchemeError(f"FP8 blocks of {block}")
    if block:
        return "fp8-block"
    return "fp8-tensor" if quantization.get("activation_scheme") == "static" else "fp8-tensor-dynamic"


def _awq_or_gptq(quantization: Settings, modules: list[str]) -> str:
    bits, group = quantization["bits"], quantization["group_size"]
    kind, input_bits = quantization.get("data_type") or "int", quantization.get("act_bits") or 16  # AutoRound's
    if not kind.startswith("int") or input_bits < 16:
        raise UnknownSchemeError(f"the data_type {kind} with activations in {input_bits} bits")
    is_awq = quantization["quant_method"] == "awq"
    asymmetric = not quantization.get("sym", not is_awq)
    asymmetric = bool(quantization.get("zero_point", asymmetric)) if is_awq else asymmetric
    if bits == 4 and group > 0:
        return f"int4-g{group}" + ("-asym" if asymmetric else "")
    if bits == 8 and not asymmetric:
        return f"int8-a16-g{group}" if group > 0 else "int8-a16"
    method = f"{'asymmetric ' * asymmetric}{quantization['quant_method']}"
    raise UnknownSchemeError(f"{method} with {bits} bits and a group_size of {group}")


_READERS: dict[str, Callable[[Settings, list[str]], str | None]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _fp8,
    "w4afp8": lambda quantization, modules: f"int4-g{quantization.get('group_size', 128)}-fp8",
    "mxfp4": lambda quantization, modules: "mxfp4-a16",
    "mxfp8": lambda quantization, modules: "mxfp8",
    "awq": _awq_or_gptq,
    "gptq": _awq_or_gptq,
}
