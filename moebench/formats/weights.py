"""One layer's packed weights, as a kernel receives them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from moebench.formats import codecs
from moebench.formats.block import Block
from moebench.formats.facts import Format
from moebench.formats.variants import FORMULAS, SWIGLU, Activation

CHUNK_ELEMENTS = 2**26  # bounds the fp32 scratch memory of whatever works on several experts at once


@dataclass(frozen=True)
class Matrix:
    """One projection of every expert: logically [experts, rows N, columns K], stored N-first.

    P counts the projections in the rows: 2 for gate and up, 1 for down or for up alone. Every scale multiplies.

    bf16, fp16   data [E, N, K]
    fp8-tensor   data e4m3fn [E, N, K]; global_scales fp32 [E, P]
    fp8-channel  data e4m3fn [E, N, K]; scales fp32 [E, N, 1]
    fp8-block    data e4m3fn [E, N, K]; scales fp32 [E, N/128, K/128]
    int8         data int8 [E, N, K]; scales fp32 [E, N, 1]; int8-a16-gG: scales bf16 [E, N, K/G]
    int4-gG      data uint8 [E, N, K/2], even column in the low nibble; scales bf16 [E, N, K/G];
                 value = (nibble - zero) * scale, where zero is 8, or `zeros` uint8 [E, N, K/G] if asymmetric
    nvfp4        data uint8 [E, N, K/2] of e2m1; scales e4m3fn [E, N, K/16]; global_scales fp32 [E, P]
    mxfp4        data uint8 [E, N, K/2] of e2m1; scales uint8 [E, N, K/32], meaning 2^(byte - 127)
    mxfp6        data uint8 [E, N, 3K/4], element i of four at bit 6i of three bytes; scales as mxfp4
    mxfp8        data e4m3fn [E, N, K]; scales as mxfp4

    An -a16 format stores what its namesake does. From a checkpoint, the scales of integer groups keep their dtype
    (fp16 for AWQ and GPTQ), and act-order brings `groups` int32 [E, P, K]: each column's group, in place of k // G.
    """

    format: Format
    shape: tuple[int, int, int]
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    groups: Tensor | None = None

    @staticmethod
    def quantize(format: Format, values: Tensor, projections: int = 1) -> "Matrix":
        """From fp32 [E, N, K]."""
        experts, rows, columns = values.shape
        return Matrix(format, (experts, rows, columns), *codecs.encode(format, values, projections))

    @staticmethod
    def join(parts: Sequence["Matrix"], axis: int = 0) -> "Matrix":
        """More experts (axis 0), or gate and up (axis 1)."""
        first = parts[0]
        shape = tuple(sum(part.shape[at] for part in parts) if at == axis else first.shape[at] for at in range(3))
        tensors = {name: torch.cat([part.tensors()[name] for part in parts], axis) for name in first.tensors()}
        return _changed(first, shape=shape, **tensors)

    def dequantize(self, expert: int | None = None) -> Tensor:
        """fp32 [N, K] of one expert, or [E, N, K] of all."""
        return self.to_dense(torch.float32) if expert is None else self.decode(expert)

    def decode(self, experts: int | slice | Tensor) -> Tensor:
        """fp32 weights of the indexed experts, all at once."""
        parts = {name: _take(tensor, experts) for name, tensor in self.tensors().items()}
        return codecs.decode(self.format, codecs.Packed(**parts))

    def to_dense(self, dtype: torch.dtype) -> Tensor:
        """[E, N, K], decoded in fp32 and rounded once."""
        dense = torch.empty(self.shape, dtype=dtype, device=self.data.device)
        for chunk in chunks(self.shape):
            dense[chunk] = self.decode(chunk)
        return dense

    def halves(self) -> tuple["Matrix", "Matrix"]:
        """Gate and up, as views."""
        experts, rows, columns = self.shape
        split = {name: tensor.chunk(2, 1) for name, tensor in self.tensors().items()}
        gate, up = ({name: pair[at] for name, pair in split.items()} for at in (0, 1))
        shape = (experts, rows // 2, columns)
        return _changed(self, shape=shape, **gate), _changed(self, shape=shape, **up)

    def tensors(self) -> dict[str, Tensor]:
        return _tensor_fields(self)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        """With every tensor changed in a way that keeps its shape."""
        return _changed(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def clone(self) -> "Matrix":
        return self.map(torch.clone)


@dataclass(frozen=True)
class Experts:
    """The experts that one rank holds. A backend must handle all of their `extras`, or skip the case."""

    w1: Matrix  # [E, 2I, H], gate rows first; or [E, I, H] if the activation has no gate
    w2: Matrix  # [E, H, I]
    # Calibrated formats only: fp32 [E], the global scale of each expert's input to w1 and to w2. They multiply.
    a1_scales: Tensor | None = None
    a2_scales: Tensor | None = None
    w1_bias: Tensor | None = None  # [E, rows of w1] in the format's dtype
    w2_bias: Tensor | None = None  # [E, H]; added before the routing weight
    activation: Activation = SWIGLU.activation
    weight_on_input: bool = False  # Llama 4: the routing weight multiplies the input, both in the input's dtype
    block: Block | None = None  # with `scope: block`

    @property
    def format(self) -> Format:
        return self.w1.format

    @property
    def device(self) -> torch.device:
        return self.w1.data.device

    @property
    def swiglu_limit(self) -> float | None:
        """Only of `swigluoai`: kernels take a limit here to mean that formula."""
        return self.activation.limit if self.activation.name == "swigluoai" else None

    @property
    def swiglu_alpha(self) -> float:
        return self.activation.alpha or 1.702

    @property
    def has_biases(self) -> bool:
        return self.w1_bias is not None or self.w2_bias is not None

    @property
    def variant(self) -> str:
        """As a scenario names it."""
        if self.activation.name == "swigluoai" and self.has_biases:
            return "gpt-oss"
        return "llama4" if self.weight_on_input else self.activation.name

    @property
    def extras(self) -> tuple[str, ...]:
        """What sets these apart from plain SwiGLU experts of their format, in words."""
        name = self.activation.name
        present = {
            "biases": self.has_biases,
            "clamped SwiGLU" if name == "swigluoai" else f"the activation {name}": name != "swiglu",
            "input-side routing weights": self.weight_on_input,
            "act-order groups": self.w1.groups is not None or self.w2.groups is not None,
        }
        return tuple(name for name, there in present.items() if there)

    def activate(self, gate_up: Tensor) -> Tensor:
        """[..., rows of w1], bias included, to [..., I]."""
        return activate(self.activation, gate_up)

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, by names such as `w1.scales`, `a1_scales` and `block.router`."""
        parts = (("w1", self.w1), ("w2", self.w2), ("block", self.block))
        packed = {f"{key}.{name}": tensor for key, part in parts if part for name, tensor in part.tensors().items()}
        return packed | _tensor_fields(self)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Experts":
        """With every tensor changed that has a row for each expert. The block stays."""
        own: dict[str, Any] = {name: change(tensor) for name, tensor in _tensor_fields(self).items()}
        return replace(self, w1=self.w1.map(change), w2=self.w2.map(change), **own)

    def clone(self) -> "Experts":
        return replace(self.map(torch.clone), block=self.block and self.block.map(torch.clone))


def activate(activation: Activation, gate_up: Tensor, rounded: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """[..., 2I], or [..., I] without a gate, to [..., I]. `rounded` changes the gate's factor before the product."""
    functional = torch.nn.functional
    if activation.function:
        return activation.function(*gate_up.chunk(2, -1))
    of_gate, of_up, _ = FORMULAS[activation.name]
    if of_gate is None:
        return of_up(functional, gate_up, activation)
    gate, up = gate_up.chunk(2, -1)
    gate = of_gate(functional, gate, activation)
    return (rounded(gate) if rounded else gate) * of_up(functional, up, activation)


def chunks(shape: tuple[int, int, int]) -> Iterable[slice]:
    """Runs of experts that are few enough to decode at once."""
    experts, rows, columns = shape
    step = max(1, CHUNK_ELEMENTS // (rows * columns))
    return (slice(first, min(first + step, experts)) for first in range(0, experts, step))


def _take(tensor: Tensor, index: int | slice | Tensor) -> Tensor:
    if isinstance(index, Tensor) and tensor.dtype == torch.float8_e4m3fn:  # not every device gathers FP8
        return tensor.view(torch.uint8)[index].view(tensor.dtype)
    return tensor[index]


def _tensor_fields(holder: Matrix | Experts) -> dict[str, Tensor]:
    values = {field.name: getattr(holder, field.name) for field in fields(holder)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _changed(matrix: Matrix, **changes: Any) -> Matrix:
    return replace(matrix, **changes)
