"""Draws that a server brings and the timed ones lack: outliers, extreme values, every expert, other routing.

Tokens are independent, so one small pool of them and its reference serve every batch size of a layer.

Quantized activations make these draws touchy: a right kernel may clamp a tiny scale, or take one over another batch.
So they are compared with the reference without that quantization, and the limit grows by the quantization's own error.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Draw, Layer
from moebench.formats.block import Block
from moebench.formats.calibration import LARGEST_INPUT
from moebench.formats.facts import error_limit
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec
from moebench.worker.check import TOKEN_FACTOR, WrongResult, activations_of, expected_outputs
from moebench.worker.diagnosis import token_scales
from moebench.worker.inputs import Draws, routed_by, seeded_draws

POOL_TOKENS = 16  # of each kind, unless it takes more to reach every expert
QUANTIZATION_FACTOR = 2.0  # times the quantization's error in the pool's worst token
SMALL_ROWS = {"bfloat16": 2**-7, "float16": 2**-5}  # an output goes with their square, which fp16 must still hold
SMALL_WEIGHTS = 2**-9
LARGE_ROWS = {"bfloat16": 8, "float16": 4}  # gates then pass 7 and 10, where some models clamp them
MINOR_WEIGHT = 0.1  # of a token's largest
_LAST_PROJECTIONS = ("shared_w2", "latent_out")


@dataclass(frozen=True)
class UntimedCall:
    what: str  # completes "wrong ...", in the reason
    draw: Draw
    expected: Tensor  # fp32 [M, H]
    scales: Tensor  # fp32 [M]: what a token's distance is divided by
    limit: float
    on_second_layer: bool = False

    def check(self, output: Tensor) -> None:
        """Raises WrongResult."""
        errors = ((output - self.expected).norm(dim=-1) / self.scales).nan_to_num(math.inf, math.inf)
        if (error := float(errors.max())) <= self.limit:
            return
        token = int(errors.argmax())
        fault = "is not finite" if error == math.inf else f"has a relative error of {error:.3g}, over {self.limit:.3g}"
        fault = fault if output[token].any() else "is all zeros"
        experts = ", ".join(str(expert) for expert in sorted(self.draw.topk_ids[token].tolist()) if expert >= 0)
        reason = f"{self.what}, token {token} of {len(output)} {fault}; it uses experts {experts}"
        raise WrongResult(reason, error if error < math.inf else None)


class UntimedDraws:
    def __init__(self, experts: Experts, layer: Layer, spec: TrialSpec) -> None:
        self._experts, self._layer = experts, layer
        self._generator = torch.Generator(experts.device).manual_seed(spec.seed)
        self._covering = math.ceil(spec.experts / spec.top_k)
        every = _on_every_expert(spec, max(POOL_TOKENS, self._covering), experts.device, layer.routes_itself)
        usual = _rows(every, torch.arange(POOL_TOKENS, device=experts.device))
        usual = replace(usual, topk_weights=_uneven(usual.topk_weights))
        small = SMALL_ROWS[experts.format.dtype]
        self._usual = self._pool("with every expert in use", every)
        self._uneven = self._pool("for uneven routing weights", usual)
        tokens = "similar tokens" if experts.block else "the same tokens"
        self._rerouted = self._pool(f"for {tokens} with other routing", _on_next_experts(usual, spec.experts))
        self._unusual = [self._pool("for tokens with an outlier", replace(usual, x=_with_outliers(usual.x, experts)))]
        # The second layer's expert e is the first one's e + 1.
        self._second = self._rerouted
        if experts.block:  # whose router sets the weights, and would find only near ties in a very small token
            second = replace(experts, block=_second_block(experts.block))
            self._second = self._expecting("", _on_next_experts(self._uneven.draw, spec.experts), second)
            return
        self._unusual.append(self._pool("for very small tokens", replace(usual, x=usual.x * small)))
        if not layer.routes_itself:
            weights = usual.topk_weights * (small if experts.weight_on_input else SMALL_WEIGHTS)
            self._unusual.insert(0, self._pool("for tiny routing weights", replace(usual, topk_weights=weights)))
            weights = _with_zero_rows(usual.topk_weights)
            self._unusual.append(self._pool("for routing weights of zero", replace(usual, topk_weights=weights)))
        # A static scale need not cover more than it was fitted to, and a user's activation may grow too fast.
        if not (experts.format.calibrated or experts.activation.function):
            large = usual.x * LARGE_ROWS[experts.format.dtype]
            self._unusual.append(self._pool("for large tokens", replace(usual, x=large)))
        self._unusual.append(self._pool("for tokens of zeros", replace(usual, x=_with_zero_rows(usual.x))))
        # A user's activation may have no value there, as when it divides by a norm.
        self._unusual = [pool for pool in self._unusual if pool.expected.isfinite().all()]

    def calls(self, tokens: int) -> Iterator[UntimedCall]:
        """Each of the first few differs from the one before in one thing, which finds what a kernel remembers."""
        rows = torch.arange(tokens, device=self._experts.device)
        first = rows % POOL_TOKENS
        usual, second = _batch(self._uneven, first), _batch(self._second, first)
        yield usual
        yield _batch(self._rerouted, first)
        yield replace(second, draw=usual.draw, what="in a second layer of this shape", on_second_layer=True)
        yield from (_batch(pool, first) for pool in self._unusual)
        yield replace(_batch(self._usual, rows * 0), what="with all tokens on the same experts")
        for start in range(0, self._covering, tokens):
            yield _batch(self._usual, (start + rows) % len(self._usual.expected))

    def after_larger(self, tokens: int, larger: int) -> UntimedCall:
        rows = torch.arange(tokens, device=self._experts.device) % POOL_TOKENS
        return replace(_batch(self._usual, rows), what=f"in a batch of {tokens} that follows one of {larger}")

    def _pool(self, what: str, draw: Draw) -> UntimedCall:
        if block := self._experts.block:
            local = self._experts.w1.shape[0]
            draw = routed_by(block, draw.x[None], draw.global_ids[None], local, self._generator).draw(0)
        return self._expecting(what, draw, self._experts)

    def _expecting(self, what: str, draw: Draw, experts: Experts) -> UntimedCall:
        draws = Draws(*(tensor[None] for tensor in vars(draw).values()))
        declaration = self._layer.declaration
        (expected,) = expected_outputs(experts, declaration, draws, None)
        activations, scales = activations_of(experts, declaration), token_scales(expected.norm(dim=-1))
        limit = TOKEN_FACTOR * error_limit(activations)
        if activations:
            (quantized,) = expected_outputs(experts, declaration, draws, activations)
            worst = float(((quantized - expected).norm(dim=-1) / scales).max())
            limit = max(limit, error_limit(activations) + QUANTIZATION_FACTOR * worst)
        return UntimedCall(what, draw, expected, scales, limit)


def second_layer_weights(experts: Experts) -> Experts:
    """Every expert moves down one place. To a kernel these are other weights, yet they need no new reference."""
    moved = experts.map(lambda tensor: torch.cat([tensor[1:], tensor[:1]]))
    return replace(moved, block=experts.block and _second_block(experts.block))


def _second_block(block: Block) -> Block:
    """The same router, so that the same tokens serve, with other weights after it."""
    negated: dict[str, Any] = {name: -own for name, own in block.tensors().items() if name in _LAST_PROJECTIONS}
    return replace(block.map(torch.clone), **negated)


def _on_every_expert(spec: TrialSpec, tokens: int, device: torch.device, normalized: bool) -> Draw:
    """With equal weights and tokens of one size, so that no fault hides in a small share of the output."""
    x = seeded_draws(replace(spec, tokens=tokens, draws=1, routing="last", seed=spec.seed + 1), device.type).x[0]
    x = (x / x.float().square().mean(1, keepdim=True).sqrt()).to(x.dtype)
    starts = torch.arange(tokens, device=device) * spec.top_k % spec.experts
    ids = ((starts[:, None] + torch.arange(spec.top_k, device=device)) % (spec.experts * spec.ep)).int()
    weights = torch.full(ids.shape, (1 if normalized else 1.5) / spec.top_k, device=device, dtype=torch.float32)
    return Draw(x, weights, ids.masked_fill(ids >= spec.experts, -1), ids)


def _uneven(weights: Tensor) -> Tensor:
    """With the same sums. Moving such a token's experts shows, even if it uses them all, and so does pruning some."""
    shares = torch.full_like(weights, MINOR_WEIGHT)
    shares[:, 0] = 1
    return shares * (weights.sum(1, keepdim=True) / shares.sum(1, keepdim=True))


def _on_next_experts(draw: Draw, experts: int) -> Draw:
    local, following = draw.topk_ids >= 0, (draw.topk_ids + 1) % experts
    return Draw(draw.x, draw.topk_weights, following.where(local, -1), following.where(local, draw.global_ids))


def _with_outliers(x: Tensor, experts: Experts) -> Tensor:
    """One column a token holds most of its energy. A static scale need not cover more than it was fitted to."""
    tokens, hidden = x.shape
    size = LARGEST_INPUT if experts.format.calibrated else max(32.0, 2 * math.sqrt(hidden))
    rows, outliers = torch.arange(tokens, device=x.device), x.clone()
    outliers[rows, (rows * 97 + 5) % hidden] = (size * (1 - 2 * (rows % 2))).to(x.dtype)
    return outliers


def _with_zero_rows(values: Tensor) -> Tensor:
    """As in padding. The first row stays, since one scale may be taken over the whole batch."""
    values = values.clone()
    values[1::2] = 0
    return values


def _rows(draw: Draw, rows: Tensor) -> Draw:
    return Draw(*(tensor[rows] for tensor in vars(draw).values()))


def _batch(pool: UntimedCall, rows: Tensor) -> UntimedCall:
    return replace(pool, draw=_rows(pool.draw, rows), expected=pool.expected[rows], scales=pool.scales[rows])
