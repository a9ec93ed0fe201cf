"""The weights that the kernels take, and the form of a plan that multiplies by them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from torch import Tensor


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
class Activation:
    """Kernels take it as a constant. activation.py has the formulas."""

    name: str = "swiglu"
    limit: float = 0.0  # of the clamps
    alpha: float = 0.0  # swigluoai's factor inside the sigmoid
    beta: float = 0.0  # situ's soft cap of the gate, where 0 is no cap
    linear_beta: float = 0.0  # and of up

    @property
    def projections(self) -> int:
        """In the rows of the first matrix: gate and up, or up alone."""
        return 1 if self.name in _UNGATED else 2


_UNGATED = ("relu", "relu2")
_LINEAR_IN_UP = ("swiglu", "geglu", "geglu-tanh")
ACTIVATIONS = (*_LINEAR_IN_UP, *_UNGATED, "swiglu-clamp", "swiglu-step", "swigluoai", "situ")
_BY_GROUP = {  # kinds by element and group, where the input stays in 16 bits
    ("bf16", 128): "dense",
    ("fp16", 128): "dense",
    **{("int4", group): "int4" for group in (32, 64, 128)},
    ("e2m1", 32): "mxfp4",
    ("e2m1", 16): "nvfp4",
}
_BY_ROW = {  # kinds by element and quantizer, where no scale varies along a row
    ("e4m3", Quantizer("e4m3", "token")): "fp8-channel",
    ("e4m3", Quantizer("e4m3", "static")): "fp8-tensor",
    ("int8", Quantizer("int8", "token")): "int8",
    ("int8", None): "int8-a16",
}


@dataclass(frozen=True)
class Packing:
    """How hopper/layout.py stored weights that are decoded in registers. Kernels take it as a constant."""

    kind: str
    group: int
    zeros: bool = False  # int4: each group has a whole word, which also holds its zero point
    fp16: bool = False  # int4: and the three bits of an fp16 scale that bf16 lacks

    @property
    def planes(self) -> int:
        """Words of codes for 8 weights."""
        return 2 if self.kind == "int8-a16" else 1

    @property
    def scale_words(self) -> int:
        """For one row's 128 columns. Where that is none, two rows share a word, or there are only row scales."""
        bits = {"int4": 32 if self.zeros else 16, "mxfp4": 8, "nvfp4": 8, "int8-a16": 0, "int4-fp8": 32}[self.kind]
        return 128 // self.group * bits // 32


@dataclass(frozen=True)
class Weights:
    """One projection of every expert: logically [experts E, rows N, columns K], with any gate rows first.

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
    # These two describe the layer, so both of its projections have the same. The layer takes up's activation.
    activation: Activation = Activation()
    weight_on_input: bool = False  # the routing weight multiplies the expert's input, not its output
    # Repacking for the Hopper path sets these two.
    packing: Packing | None = None
    factors: Tensor | None = None  # fp32 [E, 2], for the results of gate and of up

    @cached_property
    def kind(self) -> str:
        """Which of the Hopper path's formats this is, or "other"."""
        if self.groups is not None or self.weight_on_input:
            return "other"
        if self.quantizer == Quantizer("e4m3", "group", 128):
            return "fp8-block"
        if (self.element, self.group, self.quantizer) == ("int4", 128, Quantizer("e4m3", "token")):
            return "int4-fp8" if self.zeros is None else "other"
        if self.scales is None and self.row_scales is not None:
            return _BY_ROW.get((self.element, self.quantizer), "other")
        return "other" if self.quantizer else _BY_GROUP.get((self.element, self.group), "other")

    @property
    def plain(self) -> bool:
        """Whether a factor on up's rows passes through to the result: no bias, no clamp and no square."""
        return self.bias is None and self.activation.name in _LINEAR_IN_UP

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
