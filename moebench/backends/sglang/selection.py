"""What to ask of SGLang for a layer, and which runner it then chose."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.utils import is_flashinfer_available

from moebench.backends.engines.checkpoint import in_act_order, is_gpt_oss
from moebench.formats.weights import Experts

DEEPSEEK_LIMIT = 10  # the only `swiglu_limit` that its Triton and DeepGEMM runners take


class Route(NamedTuple):
    """The checkpoint and the flags with which a server gets to a runner."""

    producer: str | None
    quantization: str | None
    runner: str


def route(experts: Experts, requested: str, producer: str | None) -> Route:
    format = experts.format
    if format.name == "int8":  # its own reader of compressed-tensors has int8 only for NPUs
        return Route(producer, "w8a8_int8", requested)
    if format.scaling == "mx" and format.bits == 4 and not (torch.version.hip or is_gpt_oss(experts)):
        return Route(producer or "compressed-tensors", None, requested)  # Quark's needs AITER
    if format.asymmetric and not in_act_order(experts):
        producer = producer or "awq"
    if producer in ("awq", "gptq") and requested in ("triton", "marlin"):  # their Marlin methods take no request
        return Route(producer, "moe_wna16" if requested == "triton" else None, "auto")
    return Route(producer, None, requested)


@contextmanager
def weights_alone_may_skip(experts: Experts) -> Iterator[None]:
    """Having found no scheme for weights alone, SGLang goes on to ask for the bits of activations that are None."""
    try:
        yield
    except AttributeError as error:
        if experts.format.activations or error.name != "num_bits" or error.obj is not None:
            raise
        raise NotImplementedError(f"SGLang has no MoE scheme for {experts.format.name}") from error


def activation_arguments(experts: Experts) -> dict[str, Any]:
    """Of SGLang's layer, as its own models pass them. Raises NotImplementedError for an activation that it lacks."""
    activation = experts.activation
    limit = float(activation.limit)
    known: dict[str, dict[str, Any]] = {
        "swiglu": {},
        "geglu": {"activation": "gelu"},
        "geglu-tanh": {"activation": "gelu_tanh"},
        "relu2": {"activation": "relu2", "is_gated": False},
        "swiglu-clamp": {"swiglu_limit": limit},
        "swiglu-step": {"gemm1_clamp_limit": limit},
        "swigluoai": {"gemm1_alpha": activation.alpha, "gemm1_clamp_limit": limit},
        "situ": {
            "activation": "situ",
            "gemm1_alpha": activation.beta,
            "gemm1_clamp_limit": activation.linear_beta or None,
        },
    }
    if activation.name not in known or (activation.name == "situ" and not activation.beta):
        raise NotImplementedError(f"SGLang's MoE layer lacks the activation {activation.name}")
    # Its default is gpt-oss's order of rows, which only some activations and MXFP4's conversions look at.
    looks_at_order = "gemm1_alpha" in known[activation.name] or experts.format.scaling == "mx"
    return known[activation.name] | {"gate_up_interleaved": is_gpt_oss(experts) or not looks_at_order}


def method_of(moe: Any) -> Any:
    """compressed-tensors has one method, which hands everything to a scheme."""
    return getattr(moe, "scheme", None) or moe.quant_method


def runner_of(moe: Any) -> str | None:
    """As `--moe-runner-backend` names it. None if the method has no kernel for the one that was asked for."""
    method = method_of(moe)
    for owner in (method, getattr(method, "kernel", None)):
        if runner := getattr(owner, "_aiter_runner", None) or getattr(owner, "runner", None):
            return str(runner.runner_backend.value)
    asked, name = get_moe_runner_backend().value, type(method).__name__
    if "w4afp8" in name.lower():  # these call their kernels without a runner
        return "cutlass"
    return asked if (asked, name) == ("cutlass", "Fp8MoEMethod") or asked.startswith("flashinfer") else None


def require(requested: str, moe: Any) -> str:
    """The layer's runner. Raises NotImplementedError unless it is the one requested."""
    runner, method = runner_of(moe), type(method_of(moe)).__name__
    if runner is None:
        raise NotImplementedError(f"SGLang's {method} has no kernel for the MoE runner {requested}")
    if requested not in ("auto", runner):
        raise NotImplementedError(
            f"SGLang ignored the request for the MoE runner {requested} and chose {runner} ({method})"
        )
    if library := _missing_library(runner):
        raise NotImplementedError(f"SGLang's MoE runner {runner} needs {library}, which is missing or turned off")
    limit = moe.moe_runner_config.swiglu_limit
    if runner in ("triton", "deep_gemm") and limit not in (None, DEEPSEEK_LIMIT):
        raise NotImplementedError(
            f"SGLang's MoE runner {runner} has swiglu-clamp only with a limit of {DEEPSEEK_LIMIT}"
        )
    return runner


def _missing_library(runner: str) -> str | None:
    """As pip names it. SGLang would notice only in the first call."""
    if runner == "deep_gemm" and not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        return "sgl-deep-gemm"
    if runner.startswith("flashinfer") and not is_flashinfer_available():
        return "flashinfer-python"
    return "humming-kernels" if runner == "humming" and not importlib.util.find_spec("humming") else None
