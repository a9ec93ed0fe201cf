"""One layer's packed weights, as a kernel receives them."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from moebench.formats import codecs
from moebench.formats.facts import Format


@dataclass(frozen=True)
class Matrix:
    """One projection of every expert: logically [experts, rows N, columns K], stored N-first.

    bf16, fp16  data [E, N, K]
    fp8-block   data e4m3fn [E, N, K]; scales fp32 [E, N/128, K/128]; value = data * scale
    int4-gG     data uint8 [E, N, K/2], even column in the low nibble; scales bf16 [E, N, K/G];
                value = (nibble - zero) * scale, where zero is 8, or `zeros` uint8 [E, N, K/G] if asymmetric
    """

    format: Format
    shape: tuple[int, int, int]
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None

    def dequantize(self, expert: int | None = None) -> Tensor:
        """fp32 [N, K] of one expert, or [E, N, K] of all."""
        if expert is None:
            return torch.stack([self.dequantize(one) for one in range(self.shape[0])])
        scales, zeros = (None if part is None else part[expert] for part in (self.scales, self.zeros))
        return codecs.decode(self.format, self.data[expert], scales, zeros)

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def clone(self) -> "Matrix":
        return replace(self, **{name: tensor.clone() for name, tensor in self.tensors().items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Experts:
    """The experts that one rank holds."""

    w1: Matrix  # [E, 2I, H], gate rows first
    w2: Matrix  # [E, H, I]

    @property
    def format(self) -> Format:
        return self.w1.format

    @property
    def device(self) -> torch.device:
        return self.w1.data.device

    def clone(self) -> "Experts":
        return replace(self, w1=self.w1.clone(), w2=self.w2.clone())
