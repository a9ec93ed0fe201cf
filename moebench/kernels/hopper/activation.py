"""The activation between the two projections, which every design applies in the epilogue of gate-up."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..weights import Weights
from .registers import tanh


@dataclass(frozen=True)
class Activation:
    """Kernels take it as a constant."""

    name: str = "swiglu"  # or swigluoai, which is gpt-oss's and has the two numbers
    limit: float | None = None
    alpha: float | None = None


def activation_of(weights: Weights) -> Activation:
    return Activation("swigluoai", *weights.clamped_swiglu) if weights.clamped_swiglu else Activation()


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """g * sigmoid(a * g) = g/2 * (1 + tanh(a * g/2)): one special instruction, where exp and divide take ten."""
    if ACTIVATION.name == "swigluoai":
        half = 0.5 * tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -ACTIVATION.limit, ACTIVATION.limit, tl.PropagateNan.ALL) + 1
        result = (half + half * tanh(ACTIVATION.alpha * half)) * up
    else:
        half = 0.5 * gate
        result = (half + half * tanh(half)) * up
    return result
