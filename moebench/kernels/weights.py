"""The weights that the kernels take, and the form of a plan that multiplies by them."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Weights:
    """One projection of every expert: logically [experts E, rows N, columns K], with gate rows before up rows.

    dense      data bf16 or fp16 [E, N, K]
    fp8-block  data e4m3 [E, N, K]; scales fp32 [E, N/128, K/128]
    int4       data uint8 [E, N, K/2], even column in the low nibble; scales [E, N, K/group];
               zeros uint8 like the scales, or None for 8
    """

    kind: str
    shape: tuple[int, int, int]
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    group: int = 128  # columns that share a scale


class Plan(Protocol):
    """A design with its tile sizes, as a frozen dataclass.

    A "pair" is one (token, expert) choice, numbered token * top_k + choice.
    """

    def __call__(self, x: Tensor, gates: Tensor, ids: Tensor, up: Weights, down: Weights, out: Tensor) -> None:
        """Writes `out` [M, H] from x [M, H], fp32 gates [M, k] and int32 ids [M, k]; all are contiguous."""
