"""One MoE layer: picks a path, repacks the weights for it, and runs a plan for each token count."""

import os
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from .hopper import layout
from .hopper import plans as hopper_plans
from .hopper.single import Single, takes_gemv
from .portable import layout as portable_layout
from .portable import plans as portable_plans
from .tables import plan_of
from .target import Target
from .weights import Plan, Weights

# Limits of one pass. They keep activations within 32-bit offsets, and tokens and tiles within a grid's 65,535.
MAX_TOKENS = 2**15
MAX_PAIRS = 2**20
MAX_ELEMENTS = 2**30


class FusedMoE:
    def __init__(self, up: Weights, down: Weights, top_k: int, target: Target) -> None:
        """Takes over the weights, which it may rearrange in place."""
        (experts, hidden, inner), projections = down.shape, up.activation.projections
        if tuple(up.shape) != (shape := (experts, projections * inner, hidden)):
            raise ValueError(f"with {up.activation.name}, expected up {list(shape)}, but got {list(up.shape)}")
        down = replace(down, activation=up.activation)
        forced = os.environ.get("MOEBENCH_PORTABLE", "0") not in ("", "0")
        accepted = "other" not in (up.kind, down.kind) and hopper_plans.accepts(down)
        if target.hopper and accepted and not forced and layout.holds(up, projections) and layout.holds(down, 1):
            self.path, (up, down) = "hopper", layout.repack(up, down)
        else:
            self.path, up, down = "portable", portable_layout.repack(up), portable_layout.repack(down)
        self.up, self.down, self.top_k, self.target = up, down, top_k, target
        self.use_table({})

    def use_table(self, table: dict[int, dict[str, Any] | None]) -> None:
        """Tuned entries by batch size. The nearest size wins, and None leaves it to the rule."""
        self._table = {
            size: None if table[size] is None else plan_of(table[size], self.path, self.target)
            for size in sorted(table)
        }
        self._plans: dict[int, Plan] = {}

    @property
    def emulated(self) -> bool:
        """Whether quantized activations are multiplied as 16-bit floats."""
        quantizer = self.down.quantizer
        if quantizer is None:
            return False
        native = self.path == "hopper" or (self.target.multiplies_e4m3 and self.down.element == "e4m3")
        return quantizer.microscaled or (quantizer.element == "e4m3" and not native)

    def tokens_per_pass(self, tokens: int) -> int:
        """All of them, or an even share of a batch that is too large for one pass."""
        if self.down.input_scaling == "tensor":  # One scale spans the batch, and the portable path takes any size.
            return max(1, tokens)
        pairs = min(MAX_PAIRS, MAX_ELEMENTS // max(self.down.shape[1:]))
        passes = triton.cdiv(tokens, max(1, min(MAX_TOKENS, pairs // self.top_k)))
        return int(triton.cdiv(tokens, passes)) if tokens else 1

    def plan(self, tokens: int) -> Plan:
        """What runs for a batch of that size."""
        if tokens not in self._plans:
            share = self.tokens_per_pass(tokens)
            if tuned := self._tuned(share):
                self._plans[tokens] = tuned
            elif self.path == "hopper":
                self._plans[tokens] = hopper_plans.choose(self.down, self.top_k, share, self.target)
            else:
                self._plans[tokens] = portable_plans.choose(self.up, self.down, self.top_k, share, self.target)
        return self._plans[tokens]

    def _tuned(self, tokens: int) -> Plan | None:
        plan: Any = self._table[min(self._table, key=lambda size: abs(size - tokens))] if self._table else None
        if isinstance(plan, Single) and not takes_gemv(self.down):
            return None  # it was tuned on a layer without biases
        if plan and not getattr(plan, "sort", True) and tokens > plan.tokens:
            plan = replace(plan, sort=True)  # only a batch that fits one tile can do without
        splits = getattr(getattr(plan, "down", plan), "splits", 1)
        if tokens * self.top_k * splits * self.down.shape[1] > 2 * MAX_ELEMENTS:
            return None  # its partial results would pass 32-bit offsets
        return plan  # type: ignore[no-any-return]

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor) -> Tensor:
        """[M, H] from x [M, H], gates [M, k] and ids [M, k]. A token's ids must differ, apart from -1."""
        tokens, hidden = len(x), self.down.shape[1]
        if x.shape != (tokens, hidden) or not gates.shape == ids.shape == (tokens, self.top_k):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, gates, ids))
            raise ValueError(f"expected x [M, {hidden}], and gates and ids [M, {self.top_k}], but got {shapes}")
        x, gates, ids = x.contiguous(), gates.float().contiguous(), ids.int().contiguous()
        out = torch.empty_like(x)
        plan, share = self.plan(tokens), self.tokens_per_pass(tokens)
        for first in range(0, tokens, share):
            part = slice(first, first + share)
            plan(x[part], gates[part], ids[part], self.up, self.down, out[part])
        return out
