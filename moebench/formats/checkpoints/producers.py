"""Which tool writes which format, and the `quantization_config` that it leaves. Needs no torch."""

from collections.abc import Callable
from typing import NamedTuple

from moebench.errors import InputError, suggest
from moebench.formats.detect import Config
from moebench.formats.facts import BITS, RULES, Format
from moebench.formats.schemes import MODELOPT_ALGORITHMS

SCALE_SHAPES = ("scalar", "vector")  # a per-tensor scale as 0-D, or with shape (1,)
_UNQUANTIZED = ["lm_head"]


class Producer(NamedTuple):
    quant_method: str
    scale_shape: str  # its own habit
    # The quantization_config, less its method, for a format and whether it is in act-order. None if it cannot write it.
    describe: Callable[[Format, bool], Config | None]


def producers_of(format: Format) -> list[str]:
    """Those that can write the format, the default first."""
    if format.bits == 16:
        return ["transformers", "gpt-oss"]
    able = [name for name, producer in PRODUCERS.items() if producer.describe(format, False) is not None]
    usual = {"block": "transformers", "nvfp4": "modelopt", "mx": "quark"}.get(
        format.scaling or "", "compressed-tensors"
    )
    return sorted(able, key=lambda name: name != usual)


def producer_misfit(format: Format, producer: str) -> str | None:
    """Why the producer cannot write the format, if it cannot. An unknown producer is an error."""
    if producer not in PRODUCERS:
        raise InputError(f"unknown producer '{producer}'. {suggest(producer, PRODUCERS)}")
    able = producers_of(format)
    if producer in able:
        return None
    return f"{producer} does not write {format.name}; its producers are: {', '.join(able) or 'none'}"


def quantization_config(format: Format, producer: str, act_order: bool = False) -> Config | None:
    """None for a 16-bit format."""
    if reason := producer_misfit(format, producer):
        raise InputError(f"{reason}. Change producer or format.")
    if format.bits == 16:
        return None
    return {"quant_method": PRODUCERS[producer].quant_method} | (PRODUCERS[producer].describe(format, act_order) or {})


def _transformers(format: Format, act_order: bool) -> Config | None:
    if format.name == "fp8-block":
        return {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    if format.name in ("fp8-tensor", "fp8-tensor-dynamic"):
        return {"activation_scheme": "static" if format.calibrated else "dynamic"}
    return None


def _compressed_tensors(format: Format, act_order: bool) -> Config | None:
    is_int = format.element.startswith("int")
    # Its config can name neither e3m2 nor a rule for MX scales.
    if format.element == "e3m2" or (format.scaling == "mx" and format.name == format.activations):
        return None
    strategy = {"nvfp4": "tensor_group", "mx": "group"}.get(format.scaling or "", format.scaling)
    shared: Config = {"num_bits": format.bits, "type": "int" if is_int else "float", "symmetric": not format.asymmetric}
    if format.scaling in ("nvfp4", "mx"):
        shared["scale_dtype"] = "torch.float8_e4m3fn" if format.scaling == "nvfp4" else "torch.uint8"
        packing = "mxfp8-quantized" if format.bits == 8 else f"{format.name[:5]}-pack-quantized"
    elif is_int:
        packing = "int-quantized" if format.activations and format.bits == 8 else "pack-quantized"
    else:
        packing = "float-quantized"
    weights = shared | {"strategy": strategy, "dynamic": False} | ({"actorder": "group"} if act_order else {})
    if format.block:
        weights |= {"block_structure": list(format.block)} if strategy == "block" else {"group_size": format.block[1]}
    inputs = None
    if format.activations:
        rule = RULES[format.activations]
        inputs = shared | {
            "num_bits": BITS[rule.element],
            "type": "int" if rule.element == "int8" else "float",
            "strategy": "token" if rule.scaling == "token" else "group" if strategy == "block" else strategy,
            "dynamic": "local" if rule.scaling == "nvfp4" else not rule.calibrated,
            **({"group_size": rule.group} if rule.group else {}),
        }
    group = {"targets": ["Linear"], "format": packing, "weights": weights, "input_activations": inputs}
    return {
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": _UNQUANTIZED,
    }


def _modelopt(format: Format, act_order: bool) -> Config | None:
    algorithm = MODELOPT_ALGORITHMS.get(format.name)
    if algorithm is None:
        return None
    group = {"group_size": 16} if format.scaling == "nvfp4" else {}
    return {"quant_algo": algorithm, "ignore": _UNQUANTIZED, "producer": {"name": "modelopt"}, **group}


def _quark(format: Format, act_order: bool) -> Config | None:
    rule = RULES[format.activations] if format.activations else None
    spec: Config
    if rule and rule.element != format.element:
        return None
    if format.scaling == "mx" and format.bits < 8:
        spec = {
            "dtype": "fp4" if format.bits == 4 else f"fp6_{format.element}",
            "qscheme": "per_group",
            "ch_axis": -1,
            "group_size": 32,
            "scale_format": "e8m0",
            "scale_calculation_mode": rule.scaling if rule else "even",
        }
    elif format.element == "e4m3" and format.scaling in ("tensor", "channel"):
        spec = {"dtype": "fp8_e4m3", "qscheme": f"per_{format.scaling}", "symmetric": True}
    else:
        return None
    inputs = spec | {"is_dynamic": not rule.calibrated} if rule else None
    scheme = {"weight": spec | {"is_dynamic": False}, "input_tensors": inputs, "output_tensors": None, "bias": None}
    return {
        "global_quant_config": scheme,
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": _UNQUANTIZED,
        "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
    }


def _awq(format: Format, act_order: bool) -> Config | None:
    if format.element != "int4" or format.block is None or format.activations:
        return None
    # AWQ's kernels always read zero points, so symmetric weights come with zero points of 8.
    return {"bits": 4, "group_size": format.block[1], "zero_point": True, "version": "gemm"}


def _gptq(format: Format, act_order: bool) -> Config | None:
    if format.element != "int4" or format.block is None or format.activations:
        return None
    shape = {"bits": 4, "group_size": format.block[1], "sym": not format.asymmetric}
    return shape | {"desc_act": act_order, "checkpoint_format": "gptq"}


def _gpt_oss(format: Format, act_order: bool) -> Config | None:
    return {"modules_to_not_convert": _UNQUANTIZED} if format.name == "mxfp4-a16" else None


def _deepseek(format: Format, act_order: bool) -> Config | None:
    others = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    return others | {"expert_dtype": "fp4"} if format.name == "mxfp4-mxfp8" else None


PRODUCERS = {
    "compressed-tensors": Producer("compressed-tensors", "vector", _compressed_tensors),
    "transformers": Producer("fp8", "scalar", _transformers),
    "modelopt": Producer("modelopt", "scalar", _modelopt),
    "quark": Producer("quark", "scalar", _quark),
    "awq": Producer("awq", "scalar", _awq),
    "gptq": Producer("gptq", "scalar", _gptq),
    "gpt-oss": Producer("mxfp4", "scalar", _gpt_oss),
    "deepseek": Producer("fp8", "scalar", _deepseek),
}
