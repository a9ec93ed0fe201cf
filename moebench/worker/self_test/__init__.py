"""The kernel that `moebench doctor --self-test` measures. This module needs no torch."""

from dataclasses import dataclass
from typing import Literal

# JSON: the fields of a Behaviour, by the layer's hidden size. One backend then serves all cases, in one set of workers.
BEHAVIOURS = "MOEBENCH_SELF_TEST"
SPIN = "spin"  # part of a delay's name in a profile


@dataclass(frozen=True)
class Behaviour:
    """What a call does besides computing the layer."""

    spins: int = 0
    spin_length: float = 0  # of each: in cycles on a GPU, and in seconds on a CPU
    walks: Literal["own", "shared"] | None = None  # through its own weights, or through a buffer that all calls read
    drops_an_expert: bool = False  # of the last token
