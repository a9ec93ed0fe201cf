"""The activation between the two projections, which every design applies in the epilogue of the first."""

import triton
import triton.language as tl

from .hopper.registers import tanh


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Without a gate, `gate` is None."""
    LIMIT: tl.constexpr = ACTIVATION.limit
    if ACTIVATION.name == "swiglu":
        result = _swish(gate, None, HOPPER) * up
    elif ACTIVATION.name == "geglu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.5**0.5)) * up
    elif ACTIVATION.name == "geglu-tanh":
        result = _swish(gate, 1.5957691216 + 0.0713548163 * gate * gate, HOPPER) * up  # 2 sqrt(2/pi) (1 + 0.044715 g^2)
    elif ACTIVATION.name == "relu":
        result = tl.maximum(up, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION.name == "relu2":
        result = tl.maximum(up, 0.0, tl.PropagateNan.ALL) * up
    elif ACTIVATION.name == "swiglu-clamp":
        result = _swish(tl.minimum(gate, LIMIT, tl.PropagateNan.ALL), None, HOPPER) * _clamped(up, LIMIT)
    elif ACTIVATION.name == "swiglu-step":
        result = tl.minimum(_swish(gate, None, HOPPER), LIMIT, tl.PropagateNan.ALL) * _clamped(up, LIMIT)
    elif ACTIVATION.name == "swigluoai" and HOPPER:  # `_swish`, with the clamp ahead of its slow instruction
        half, up = 0.5 * tl.minimum(gate, LIMIT, tl.PropagateNan.ALL), _clamped(up, LIMIT) + 1
        result = (half + half * tanh(ACTIVATION.alpha * half)) * up
    elif ACTIVATION.name == "swigluoai":
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        result = _swish(gate, ACTIVATION.alpha, HOPPER) * (_clamped(up, LIMIT) + 1)
    else:
        tl.static_assert(ACTIVATION.name == "situ", "unknown activation")
        share = 0.5 + 0.5 * _tanh(0.5 * gate, HOPPER)
        result = _capped(gate, ACTIVATION.beta, HOPPER) * share * _capped(up, ACTIVATION.linear_beta, HOPPER)
    return result


@triton.jit
def _swish(gate: tl.tensor, slope: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    """g * sigmoid(a * g) = g/2 * (1 + tanh(a * g/2)): one special instruction, where exp and divide take ten."""
    if HOPPER:
        half = 0.5 * gate
        result = half + half * tanh(half if slope is None else slope * half)
    else:
        result = gate * tl.sigmoid(gate if slope is None else slope * gate)
    return result


@triton.jit
def _tanh(values: tl.tensor, HOPPER: tl.constexpr) -> tl.tensor:
    return tanh(values) if HOPPER else 2 * tl.sigmoid(2 * values) - 1


@triton.jit
def _clamped(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.clamp(values, -LIMIT, LIMIT, tl.PropagateNan.ALL)


@triton.jit
def _capped(values: tl.tensor, CAP: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    if CAP > 0:
        values = CAP * _tanh(values * (1 / CAP), HOPPER)
    return values
