"""An activation as the arguments of vLLM's layer. This module needs no vLLM."""

from typing import Any

from moebench.backends.engines.checkpoint import is_gpt_oss
from moebench.formats.weights import Experts

GPT_OSS_SWIGLU = (7.0, 1.702)  # the limit and alpha that vLLM's `swigluoai` has built in
STEP_LIMIT = 7.0  # and the limit of its `swiglustep`


def activation_arguments(experts: Experts) -> dict[str, Any]:
    """Of vLLM's layer, as its own models pass them. Raises NotImplementedError for an activation that it lacks."""
    activation = experts.activation
    limit = {"swiglu_limit": float(activation.limit)}
    caps = {"activation_situ_beta": activation.beta, "activation_situ_linear_beta": activation.linear_beta or None}
    known: dict[str, dict[str, Any]] = {
        "swiglu": {"activation": "silu"},
        "geglu": {"activation": "gelu"},
        "geglu-tanh": {"activation": "gelu_tanh"},
        "relu2": {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
        "swiglu-clamp": {"activation": "silu", **limit},
        "swiglu-step": {"activation": "swiglustep", **({} if activation.limit == STEP_LIMIT else limit)},
        "swigluoai": {"activation": "swigluoai_uninterleave", "swiglu_alpha": activation.alpha, "swiglu_beta": 1.0}
        | limit,
        **({"situ": {"activation": "situ", **caps}} if activation.beta else {}),
    }
    if activation.name not in known:
        raise NotImplementedError(f"vLLM's MoE layer lacks the activation {activation.name}")
    if is_gpt_oss(experts) and (experts.swiglu_limit, experts.swiglu_alpha) != GPT_OSS_SWIGLU:
        raise NotImplementedError("vLLM's gpt-oss has a SwiGLU limit of {} and an alpha of {}".format(*GPT_OSS_SWIGLU))
    return {"activation": "swigluoai"} if is_gpt_oss(experts) else known[activation.name]
