"""The weights that the kernels take, and the form of a plan that multiplies by them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor

_UNQUANTIZED_INPUT = {  # kinds by element and group
    ("bf16", 128): "dense",
    ("fp16", 128): "dense",
    ("int4", 128): "int4",
    ("e2m1", 32): "mxfp4",
    ("e2m1", 16): "nvfp4",
}


@dataclass(frozen=True)
class Quantizer:
    """How a projection's input is quantized."""

    element: str  # e4m3, int8, e2m1, e2m3 or e3m2
    # static: one calibrated scale an expert. tensor, token, group: from the largest magnitude there.
    # nvfp4: per group, under a calibrated scale. floor, even, rceil, ct: the ways to pick MX's power of two.
    scaling: str
    group: int | None = None  # columns that share a scale; None for all
    integer_steps: float = 127  # an integer's scale is the largest magnitude over this

    @property
    def microscaled(self) -> bool:
        """NVFP4 or MX."""
        return self.scaling not in ("static", "tensor", "token", "group")


@dataclass(frozen=True)
class Weights:
    """One projection of every expert: logically [experts E, rows N, columns K], with gate rows before up rows.

    A weight is (element - zero) * scale * row scale, with whichever of those exist. All tensors are contiguous.

    bf16, fp16, e4m3, int8   data [E, N, K] of that type
    int4, e2m1               data uint8 [E, N, K/2], even column in the low nibble
    e2m3, e3m2               data uint8 [E, N, 3K/4], a little-endian stream of 6 bits each
    """

    element: str
    shape: tuple[int, int, int]
    data: Tensor
    scales: Tensor | None = None  # [E, N or N/128, K/group], floats; uint8 means 2^(byte - 127)
    zeros: Tensor | None = None  # int4 only: uint8 like the scales, or None for 8
    group: int = 128  # columns that share a scale
    row_scales: Tensor | None = None  # fp32 [E, N], or [E, P] for the P projections in the rows
    groups: Tensor | None = None  # act-order: int32 [E, P, K], each column's group in place of column // group
    quantizer: Quantizer | None = None  # None leaves the input in 16 bits
    input_scales: Tensor | None = None  # fp32 [E], for a calibrated quantizer
    bias: Tensor | None = None  # [E, N]
    # These two describe the layer, so both of its projections have the same.
    clamped_swiglu: tuple[float, float] | None = None  # limit and alpha
    weight_on_input: bool = False  # the routing weight multiplies the expert's input, not its output

    @cached_property
    def kind(self) -> str:
        """Which of the Hopper path's formats this is, or "other". None of them has extras."""
        if self.bias is not None or self.groups is not None or self.clamped_swiglu or self.weight_on_input:
            return "other"
        if self.quantizer == Quantizer("e4m3", "group", 128):
            return "fp8-block"
        if self.quantizer == Quantizer("e4m3", "token") and self.element == "e4m3" and self.scales is None:
            by_row = self.row_scales is not None and self.row_scales.shape[1] == self.shape[1]
            return "fp8-channel" if by_row else "other"
        if self.quantizer or self.zeros is not None:
            return "other"
        return _UNQUANTIZED_INPUT.get((self.element, self.group), "other")

    @property
    def input_group(self) -> int:
        """Columns of the quantized input that share a scale."""
        return (self.quantizer and self.quantizer.group) or self.shape[2]

    @property
    def input_scaling(self) -> str | None:
        return self.quantizer.scaling if self.quantizer else None


class Plan(Protocol):
    """A design with its tile sizes, as a frozen dataclass.

    A "pair" is one (token, expert) choice, numbered token * top_k + choice.
    """

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        """Writes `out` [M, H] from x [M, H], fp32 gates [M, k] and int32 ids [M, k]; all are contiguous."""
