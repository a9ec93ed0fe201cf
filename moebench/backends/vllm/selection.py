"""Which MoE backend vLLM chose, and whether that is the one asked for."""

import importlib.util
import re
import sys
from enum import Enum
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.platforms import current_platform

from moebench.backends.engines.checkpoint import in_act_order, is_gpt_oss
from moebench.formats.weights import Experts

# These have no backend to select: they call the functional `fused_experts`.
TRITON_METHODS = ("MoeWNA16Method", "CompressedTensorsWNA16MoEMethod")


def route(experts: Experts, requested: str, producer: str | None) -> tuple[str | None, str | None]:
    """The checkpoint producer and the `--quantization` that lead to the requested backend."""
    format = experts.format
    # Without FP4 hardware, Quark's MXFP4 can only be emulated, while compressed-tensors' runs on Marlin.
    if format.name == "mxfp4" and requested != "emulation" and current_platform.is_cuda() and not is_gpt_oss(experts):
        return producer or "compressed-tensors", None
    selects_int4 = hasattr(int_wna16, "map_wna16_backend")
    suits_wna16 = format.element == "int4" and producer != "compressed-tensors" and not in_act_order(experts)
    if requested == "triton" and suits_wna16 and not selects_int4:
        return producer or ("awq" if format.asymmetric else "gptq"), "moe_wna16"
    return producer, None


def backend_name(method: Any) -> str:
    if backend := _backend(method):
        return backend.name.lower()
    return "triton" if type(method).__name__ in TRITON_METHODS else type(method).__name__


def require(requested: str, method: Any) -> None:
    if requested != "auto" and not _is_requested(requested, method):
        chosen = f"{backend_name(method)} ({type(method).__name__})"
        raise NotImplementedError(f"vLLM ignored the request for the MoE backend {requested} and chose {chosen}")
    # vLLM may notice this only in the first call, as an ImportError.
    emulates_mx = getattr(getattr(method, "experts_cls", None), "__name__", "").startswith("OCP_MX")
    if emulates_mx and getattr(importlib.util.find_spec("quark"), "origin", None) is None:
        raise NotImplementedError("vLLM's MX emulation needs amd-quark, which is not installed for this interpreter")


def _backend(method: Any) -> Enum | None:
    """Each quantization method keeps its oracle's answer under a name of its own, such as `fp8_backend`."""
    answers = (value for name, value in vars(method).items() if name.endswith("backend") and isinstance(value, Enum))
    return next(answers, None)


def _is_requested(requested: str, method: Any) -> bool:
    if requested.replace("_", "") == backend_name(method).replace("_", ""):
        return True
    from_plugin = current_platform.get_moe_backends() if hasattr(type(current_platform), "get_moe_backends") else {}
    if requested in from_plugin:
        return from_plugin[requested] is getattr(method, "experts_cls", None)
    backend = _backend(method)
    oracle = vars(sys.modules[type(backend).__module__]) if backend else {}
    for name, meaning_of in oracle.items():
        if re.fullmatch(r"map_\w+_backend", name):
            try:
                meant = meaning_of(requested)
            except ValueError:
                return False
            return backend in (meant if isinstance(meant, list) else [meant])
    return False
