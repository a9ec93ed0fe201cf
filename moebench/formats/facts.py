"""What each format stores, how it treats activations, and how far a right kernel may be from the reference."""

import re
from dataclasses import dataclass

from moebench.errors import InputError, suggest


@dataclass(frozen=True)
class Format:
    name: str
    element: str  # of the weights: bf16, fp16, e4m3, int4
    bits: int
    block: tuple[int, int] | None = None  # rows and columns that share one scale
    scale_bytes: float = 0  # per block, zero point included
    activations: str | None = None  # the rule that quantizes them; None leaves them in 16 bits
    asymmetric: bool = False

    @property
    def dtype(self) -> str:
        """The torch dtype of a layer's input and output."""
        return "float16" if self.element == "fp16" else "bfloat16"

    def weight_bytes(self, rows: int, columns: int) -> float:
        blocks = rows * columns / (self.block[0] * self.block[1]) if self.block else 0
        return rows * columns * self.bits / 8 + blocks * self.scale_bytes

    def misfit(self, hidden: int, intermediate: int) -> str | None:
        """Why a layer of this size cannot be stored in the format, if it cannot."""
        step = self.block[1] if self.block else 1
        for key, size in (("hidden", hidden), ("intermediate", intermediate)):
            if size % step:
                return f"{self.name} needs {key} to be a multiple of {step}, and it is {size}"
        return None


_FIXED = {
    format.name: format
    for format in (
        Format("bf16", "bf16", 16),
        Format("fp16", "fp16", 16),
        Format("fp8-block", "e4m3", 8, (128, 128), 4, "fp8-group128"),
    )
}
_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "int4_w4a16": "int4-g128"}
_INT4 = re.compile(r"int4-g([1-9]\d*)(-asym)?")
NAMES = (*_FIXED, "int4-g32", "int4-g64", "int4-g128", "int4-g32-asym", "int4-g128-asym")


def format_named(name: str) -> Format:
    spelling = name.strip().lower()
    spelling = _ALIASES.get(spelling, spelling)
    if spelling in _FIXED:
        return _FIXED[spelling]
    if match := _INT4.fullmatch(spelling):
        group, asymmetric = int(match[1]), bool(match[2])
        if group % 8:
            raise InputError(f"the group size of '{name}' must be a multiple of 8, such as 32 or 128.")
        return Format(spelling, "int4", 4, (1, group), 2.5 if asymmetric else 2, None, asymmetric)
    raise InputError(f"unknown format '{name}'. {suggest(spelling, NAMES)}")


def error_limit(activations: str | None) -> float:
    """The largest relative L2 error of a right kernel. Rounding flips codes in a quantizer, so those get more."""
    return 0.01 if activations is None else 0.03
