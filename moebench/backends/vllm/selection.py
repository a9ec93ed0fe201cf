"""Which MoE backend vLLM chose, whether that is the one asked for, and what it computes."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any

from pydantic import ValidationError
from vllm.model_executor.layers.fused_moe.oracle import int_wna16
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moebench.backends.base import Declaration
from moebench.formats import codecs
from moebench.formats.facts import Format
from moebench.formats.weights import Experts, Matrix

# These have no backend to select: they call the functional `fused_experts`.
TRITON_METHODS = ("MoeWNA16Method", "CompressedTensorsWNA16MoEMethod")
POWER_OF_TWO_RULE = "fp8-group128-e8m0"  # of no format: only vLLM applies it
_REFUSAL = re.compile(
    r"\bnot support|\bunsupported\b|\bonly\b.*\bsupport|disabled for this configuration|unknown moe_backend", re.I
)


@contextmanager
def refusals_skip() -> Iterator[None]:
    """vLLM has no exception type for a configuration that it declines, so its words decide. For selection only."""
    try:
        yield
    except NotImplementedError as error:
        if not str(error):  # a method that someone forgot to write
            raise RuntimeError("vLLM raised NotImplementedError without a reason") from error
        raise
    except (ValueError, AssertionError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        if _REFUSAL.search(reason):
            raise NotImplementedError(f"vLLM refuses this: {reason.removeprefix('Value error, ')}") from error
        raise


def route(format: Format, requested: str, producer: str | None) -> tuple[str | None, str | None]:
    """The checkpoint producer and the `--quantization` that lead to the requested backend."""
    selects_int4 = hasattr(int_wna16, "map_wna16_backend")
    if format.element == "int4" and requested == "triton" and not selects_int4 and producer != "compressed-tensors":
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


def declaration(format: Format, method: Any) -> Declaration | None:
    if format.activations is None:
        return None
    if method.moe_quant_config.quant_dtype is None:
        return Declaration("activations stay in 16 bits", None)
    # With DeepGEMM installed, vLLM's shared quantizer rounds scales up, whichever kernel follows it.
    quantizes_itself = method.moe_kernel.fused_experts.expects_unquantized_inputs
    if format.name != "fp8-block" or quantizes_itself or not is_deep_gemm_e8m0_used():
        return None
    if backend_name(method) == "deepgemm":
        return Declaration("weight and activation scales are powers of two", POWER_OF_TWO_RULE, requantized)
    return Declaration("activation scales are powers of two", POWER_OF_TWO_RULE)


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


def requantized(experts: Experts) -> Experts:
    """FP8 blocks encoded again, with each scale rounded up to a power of two."""

    def rounded(matrix: Matrix) -> Matrix:
        result = matrix.clone()
        assert result.scales is not None
        for expert in range(matrix.shape[0]):
            blocks = matrix.dequantize(expert).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = (blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-4) / codecs.E4M3_MAX).log2().ceil().exp2()
            result.data[expert] = (blocks / scales).reshape(matrix.shape[1:]).to(matrix.data.dtype)
            result.scales[expert] = scales[:, 0, :, 0]
        return result

    return replace(experts, w1=rounded(experts.w1), w2=rounded(experts.w2))
