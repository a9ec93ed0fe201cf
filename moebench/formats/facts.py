"""What each format stores, how it treats activations, and how far a right kernel may be from the reference."""

import re
from dataclasses import dataclass, replace

from moebench.errors import InputError, suggest

BITS = {"bf16": 16, "fp16": 16, "e4m3": 8, "int8": 8, "e2m3": 6, "e3m2": 6, "e2m1": 4, "int4": 4}


@dataclass(frozen=True)
class Rule:
    """How activations are quantized."""

    element: str
    # static: one calibrated scale an expert. tensor, token, group: from the largest magnitude there.
    # nvfp4: per group, under a calibrated scale. floor, even, rceil, ct: the ways to pick MX's power of two.
    scaling: str
    group: int | None = None  # columns that share a scale
    integer_steps: float = 127  # an integer's scale is the largest magnitude over this

    @property
    def calibrated(self) -> bool:
        return self.scaling in ("static", "nvfp4")


@dataclass(frozen=True)
class FnuzRule(Rule):
    """A rule as AMD's gfx942 applies it. Its FP8 has half of each e4m3 value, and reaches 240."""

    largest: int = 240  # what a dynamic scale maps the largest magnitude to, and where a static one saturates


FP8_MAX, FNUZ_MAXES = 448, (240, 224)
_MX_ELEMENTS = {"mxfp4": "e2m1", "mxfp6-e2m3": "e2m3", "mxfp6-e3m2": "e3m2", "mxfp8": "e4m3"}
RULES = {
    "fp8-static": Rule("e4m3", "static"),
    "fp8-tensor": Rule("e4m3", "tensor"),
    "fp8-token": Rule("e4m3", "token"),
    "fp8-group128": Rule("e4m3", "group", 128),
    "fp8-group128-e8m0": Rule("e4m3", "rceil", 128),  # vLLM's, where DeepGEMM is installed
    "int8-token": Rule("int8", "token"),
    "int8-ct": Rule("int8", "token", integer_steps=127.5),  # as compressed-tensors simulates it
    "nvfp4": Rule("e2m1", "nvfp4", 16),
    "mxfp8-ct": Rule("e4m3", "ct", 32),
    **{
        f"{family}-{scaling}": Rule(element, scaling, 32)
        for family, element in _MX_ELEMENTS.items()
        for scaling in ("floor", "even", "rceil")
    },
}


FNUZ_RULES = {  # of no format: a kernel declares them
    f"{name}-fnuz{largest}": FnuzRule("e4m3fnuz", RULES[name].scaling, RULES[name].group, largest=largest)
    for name in ("fp8-static", "fp8-tensor", "fp8-token", "fp8-group128")
    for largest in FNUZ_MAXES
}


def rule_named(name: str) -> Rule:
    return FNUZ_RULES.get(name) or RULES[name]


@dataclass(frozen=True)
class Format:
    name: str
    element: str  # of the weights: a key of BITS
    bits: int
    block: tuple[int, int] | None = None  # rows and columns that share one scale, if that is a fixed number
    scale_bytes: float = 0  # per scale, zero point included
    activations: str | None = None  # the key in RULES that quantizes them; None leaves them in 16 bits
    asymmetric: bool = False
    scaling: str | None = None  # of the weights: tensor, channel, block, group, nvfp4 or mx

    @property
    def dtype(self) -> str:
        """The torch dtype of a layer's input and output."""
        return "float16" if self.element == "fp16" else "bfloat16"

    @property
    def calibrated(self) -> bool:
        """Whether activation scales are stored with the weights."""
        return self.activations is not None and RULES[self.activations].calibrated

    @property
    def has_global_scales(self) -> bool:
        return self.scaling in ("tensor", "nvfp4")

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int] | None:
        """The shape of one matrix's scales, the global one aside."""
        if self.block:
            return -(-rows // self.block[0]), -(-columns // self.block[1])
        return (rows, 1) if self.scaling == "channel" else None

    def weight_bytes(self, rows: int, columns: int) -> float:
        scale_rows, scale_columns = self.scale_shape(rows, columns) or (0, 0)
        scales = scale_rows * scale_columns * self.scale_bytes + 4 * self.has_global_scales
        return rows * columns * self.bits / 8 + scales

    def stores_like(self, other: "Format") -> bool:
        """Whether the two differ at most in their activations."""
        return replace(self, name=other.name, activations=other.activations) == other

    def misfit(self, hidden: int, intermediate: int) -> str | None:
        """Why a layer of this size cannot be stored in the format, if it cannot."""
        step = self.block[1] if self.block else 1
        for key, size in (("hidden", hidden), ("intermediate", intermediate)):
            if size % step:
                return f"{self.name} needs {key} to be a multiple of {step}, and it is {size}"
        return None


def _format(name: str, element: str, scaling: str, activations: str, block: tuple[int, int] | None = None) -> Format:
    scale_bytes = {"tensor": 0, "nvfp4": 1, "mx": 1}.get(scaling, 4)
    return Format(name, element, BITS[element], block, scale_bytes, activations, scaling=scaling)


_QUANTIZED = (
    _format("fp8-tensor", "e4m3", "tensor", "fp8-static"),
    _format("fp8-channel", "e4m3", "channel", "fp8-token"),
    _format("fp8-block", "e4m3", "block", "fp8-group128", (128, 128)),
    _format("int8", "int8", "channel", "int8-token"),
    _format("nvfp4", "e2m1", "nvfp4", "nvfp4", (1, 16)),
    _format("mxfp4", "e2m1", "mx", "mxfp4-even", (1, 32)),
    _format("mxfp6-e2m3", "e2m3", "mx", "mxfp6-e2m3-even", (1, 32)),
    _format("mxfp6-e3m2", "e3m2", "mx", "mxfp6-e3m2-even", (1, 32)),
    _format("mxfp8", "e4m3", "mx", "mxfp8-rceil", (1, 32)),
)
_FIXED = {
    format.name: format
    for format in (
        Format("bf16", "bf16", 16),
        Format("fp16", "fp16", 16),
        *_QUANTIZED,
        *(replace(format, name=f"{format.name}-a16", activations=None) for format in _QUANTIZED),
        _format("fp8-tensor-dynamic", "e4m3", "tensor", "fp8-tensor"),
        _format("mxfp4-mxfp8", "e2m1", "mx", "mxfp8-rceil", (1, 32)),
    )
}
_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "fp8": "fp8-tensor",
    "fp8_w8a8": "fp8-tensor",
    "fp8_w8a16": "fp8-tensor-a16",
    "int8_w8a8": "int8",
    "int8_w8a16": "int8-a16",
    "int4": "int4-g128",
    "int4_w4a16": "int4-g128",
    "w4a16": "int4-g128",
    "w4a8": "int4-g128-fp8",
    "nvfp4_w4a4": "nvfp4",
    "nvfp4_w4a16": "nvfp4-a16",
    "mxfp4_w4a4": "mxfp4",
    "mxfp4_w4a16": "mxfp4-a16",
    "mxfp4_w4a8": "mxfp4-mxfp8",
    "w_mxfp4": "mxfp4-a16",
    "w_mxfp4_a_mxfp4": "mxfp4",
    "mxfp6_e2m3": "mxfp6-e2m3",
    "mxfp6_e3m2": "mxfp6-e3m2",
    "w_mxfp6_e2m3_a_mxfp6_e2m3": "mxfp6-e2m3",
    "w_mxfp6_e3m2_a_mxfp6_e3m2": "mxfp6-e3m2",
}
_GROUPED = re.compile(r"int4-g(?P<int4>[1-9]\d*)((?P<asymmetric>-asym)|(?P<fp8>-fp8))?|int8-a16-g(?P<int8>[1-9]\d*)")

# The formats to list and to sweep. `format_named` also knows their variations, which checkpoints bring.
NAMES = (
    *("bf16", "fp16", "fp8-tensor", "fp8-channel", "fp8-block", "int8", "int8-a16"),
    *("int4-g32", "int4-g64", "int4-g128", "int4-g32-asym", "int4-g128-asym", "int4-g128-fp8"),
    *("nvfp4", "nvfp4-a16", "mxfp4", "mxfp4-a16", "mxfp4-mxfp8", "mxfp6-e2m3", "mxfp6-e3m2", "mxfp8"),
)


def format_named(name: str) -> Format:
    spelling = name.strip().lower()
    spelling = _ALIASES.get(spelling, spelling)
    if spelling in _FIXED:
        return _FIXED[spelling]
    if spelling in RULES and (family := spelling.rpartition("-")[0]) in _MX_ELEMENTS:
        usual = _FIXED[family]
        return usual if usual.activations == spelling else replace(usual, name=spelling, activations=spelling)
    if match := _GROUPED.fullmatch(spelling):
        element = "int4" if match["int4"] else "int8"
        group, asymmetric = int(match[element]), bool(match["asymmetric"])
        if group % 8:
            raise InputError(f"the group size of '{name}' must be a multiple of 8, such as 32 or 128.")
        rule = "fp8-token" if match["fp8"] else None
        return Format(spelling, element, BITS[element], (1, group), 2.5 if asymmetric else 2, rule, asymmetric, "group")
    raise InputError(f"unknown format '{name}'. {suggest(spelling, NAMES)}")


def error_limit(activations: str | None) -> float:
    """The largest relative L2 error of a right kernel. Rounding flips codes in a quantizer, so those get more."""
    if activations is None:
        return 0.01
    return 0.06 if BITS.get(rule_named(activations).element) == 4 else 0.03
