"""What surrounds the routed experts with `scope: block`, as a kernel receives it, and its plain torch twin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moebench.specs import BlockConfig

NORM_EPSILON = 1e-5
SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Block:
    """D is the width of the hidden states, and H that of the experts. Tensors are in the format's 16-bit dtype."""

    config: BlockConfig
    top_k: int
    router: Tensor  # [the experts of all ranks, D]
    logit_bias: Tensor | None = None  # [all experts]
    score_bias: Tensor | None = None  # fp32 [all experts]: it moves the choice, and not the routing weights
    shared_w1: Tensor | None = None  # [2S, D], gate rows first; or [S, D] if the activation has no gate
    shared_w2: Tensor | None = None  # [D, S]
    shared_gate: Tensor | None = None  # [1, D]: its sigmoid multiplies the shared expert's output
    latent_in: Tensor | None = None  # [H, D]
    latent_norm: Tensor | None = None  # [H]: the weight of an RMS norm of the routed experts' sum
    latent_out: Tensor | None = None  # [D, H]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights in at least fp32, and int32 ids among all ranks' experts: each [M, k]."""
        config, logits = self.config, _linear(x, self.router, self.logit_bias)
        scores = SCORES[config.scoring](logits.to(torch.promote_types(x.dtype, torch.float32)))
        ranked = scores if self.score_bias is None else scores + self.score_bias
        if config.top_groups < config.expert_groups:
            grouped = ranked.unflatten(-1, (config.expert_groups, -1))
            of_group = grouped.topk(config.scoring_members).values.sum(-1)
            closed = torch.ones_like(of_group, dtype=torch.bool)
            closed.scatter_(-1, of_group.topk(config.top_groups).indices, False)
            ranked = grouped.masked_fill(closed[..., None], -torch.inf).flatten(-2)
        ids = ranked.topk(self.top_k).indices
        weights = scores.gather(-1, ids)
        if config.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights if config.routed_scale == 1 else weights * config.routed_scale, ids.int()

    def experts_input(self, x: Tensor) -> Tensor:
        """[M, D] to [M, H]."""
        return x if self.latent_in is None else _linear(x, self.latent_in)

    def output(self, x: Tensor, routed: Tensor, activate: Callable[[Tensor], Tensor]) -> Tensor:
        """[M, D], from the hidden states and the routed experts' sum [M, H]."""
        if self.latent_norm is not None:
            routed = functional.rms_norm(routed, routed.shape[-1:], self.latent_norm.to(routed.dtype), NORM_EPSILON)
        if self.latent_out is not None:
            routed = _linear(routed, self.latent_out)
        if self.shared_w1 is None or self.shared_w2 is None:
            return routed
        shared = _linear(activate(_linear(x, self.shared_w1)), self.shared_w2)
        return routed + (shared if self.shared_gate is None else _linear(x, self.shared_gate).sigmoid() * shared)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Block":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return replace(self, **changed)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In x's dtype, so that the reference can be more exact than a kernel."""
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
