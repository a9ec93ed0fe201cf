"""The router, shared expert and latent projections, made of vLLM's own layers as its models make them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

from moebench.formats.block import NORM_EPSILON, Block
from moebench.formats.variants import Activation


class BlockParts(torch.nn.Module):
    """vLLM's runner calls these, and decides what overlaps. Make it where the layer is made."""

    def __init__(self, block: Block, activation: Activation, prefix: str) -> None:
        super().__init__()
        self.config, (experts, width) = block.config, block.router.shape
        out_dtype = None if block.score_bias is None else torch.float32
        has_bias = block.logit_bias is not None
        self.gate = _filled(GateLinear(width, experts, has_bias, out_dtype, prefix=f"{prefix}.gate"), block.router)
        if block.logit_bias is not None:
            self.gate.bias.data.copy_(block.logit_bias)
        self.score_bias = None if block.score_bias is None else torch.nn.Parameter(block.score_bias, False)
        self.shared = _shared_expert(block, activation, f"{prefix}.shared_experts")
        self.latent_in = _linear(block.latent_in, f"{prefix}.latent_in")
        self.latent_out = _linear(block.latent_out, f"{prefix}.latent_out")
        if block.latent_norm is not None and self.latent_out:
            norm = _filled(RMSNorm(len(block.latent_norm), NORM_EPSILON), block.latent_norm)
            self.latent_out = torch.nn.Sequential(norm, self.latent_out)
        # The runner would give its gate the latent state, or one that it has padded, as it does for gpt-oss.
        self._gate_in_runner = self.latent_in is None and not has_bias

    def arguments(self, factory: Callable[..., Any]) -> dict[str, Any]:
        """Of vLLM's layer."""
        config = self.config
        arguments = {
            "renormalize": config.renormalize,
            "scoring_func": config.scoring,
            "e_score_correction_bias": self.score_bias,
            "router_logits_dtype": self.gate.out_dtype,
            "gate": self.gate if self._gate_in_runner else None,
            "shared_experts": self.shared,
            "routed_input_transform": self.latent_in,
            "routed_output_transform": self.latent_out,
            "routed_scaling_factor": config.routed_scale,
        }
        if config.scoring == "sqrtsoftplus":  # DeepSeek V4's, whose router applies the scale
            if config.expert_groups > 1 or self.score_bias is None:
                raise NotImplementedError("vLLM's sqrtsoftplus router has a bias on its scores, and no groups")
            return arguments
        if config.expert_groups > 1 or self.score_bias is not None:
            groups = {"num_expert_group": config.expert_groups, "topk_group": config.top_groups}
            arguments |= {"use_grouped_topk": True, **groups}
        if "routed_scale_mode" in inspect.signature(factory).parameters:
            return arguments | {"routed_scale_mode": factories.RoutedScaleMode.OUTPUT}
        if self.shared and config.routed_scale != 1 and torch.get_default_dtype() == torch.float16:
            raise NotImplementedError("in fp16, this vLLM leaves routed_scale to the layer after the block")
        return arguments | {"apply_routed_scale_to_output": True}

    def logits(self, x: Tensor) -> Tensor:
        """What the runner takes as router_logits, which it ignores if it has the gate."""
        return x if self._gate_in_runner else self.gate(x)[0]


class _UngatedExpert(torch.nn.Module):
    """As Nemotron's, whose file has no fixed place among vLLM's versions."""

    def __init__(self, w1: Tensor, w2: Tensor, prefix: str) -> None:
        super().__init__()
        self.up_proj, self.down_proj = _linear(w1, f"{prefix}.up_proj"), _linear(w2, f"{prefix}.down_proj")
        self.act_fn = activations.ReLUSquaredActivation()

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.act_fn(self.up_proj(x)[0]))[0]


def _shared_expert(block: Block, activation: Activation, prefix: str) -> Any:
    """In 16 bits, and at one rank's width."""
    if block.shared_w1 is None or block.shared_w2 is None:
        return None
    gate = _linear(block.shared_gate, f"{prefix}_gate")
    if not activation.gated:
        if gate:
            raise NotImplementedError(f"vLLM has no shared expert with both shared_gate and {activation.name}")
        return _UngatedExpert(block.shared_w1, block.shared_w2, prefix)
    expert = Qwen3MoeMLP(*block.shared_w2.shape, "silu", reduce_results=False, expert_gate=gate, prefix=prefix)
    expert.act_fn = _activation(activation) or expert.act_fn
    _filled(expert.gate_up_proj, block.shared_w1)
    _filled(expert.down_proj, block.shared_w2)
    return expert


def _activation(activation: Activation) -> Any:
    """None for plain SwiGLU."""
    name, limit = activation.name, activation.limit
    if name in ("geglu", "geglu-tanh"):
        return activations.GeluAndMul("tanh" if name == "geglu-tanh" else "none")
    if name == "swiglu-clamp":
        return activations.SiluAndMulWithClamp(limit)
    if name == "swigluoai":
        return activations.SiluAndMulWithClamp(limit, activation.alpha, 1.0)
    if name == "swiglu-step":
        return activations.SwigluStepAndMul(limit)
    return activations.SituAndMul(activation.beta, activation.linear_beta or None) if name == "situ" else None


def _linear(weight: Tensor | None, prefix: str) -> Any:
    if weight is None:
        return None
    return _filled(ReplicatedLinear(weight.shape[1], weight.shape[0], bias=False, prefix=prefix), weight)


def _filled(layer: Any, weight: Tensor) -> Any:
    layer.weight.data.copy_(weight)
    return layer
