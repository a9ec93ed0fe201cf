"""Every format, producer, scale shape, extra and backend that the stand-in can reach, and vLLM's faults among them."""

import re
from typing import NamedTuple

from moebench.formats.checkpoints.producers import SCALE_SHAPES, producers_of
from moebench.formats.facts import NAMES, format_named

OLD, NEW = "0.24.0", "0.36.0"
CT = "compressed-tensors"

# The versions, a pattern for the case's name, and one for its outcome. docs/backends.md explains each.
FAULTS = (
    ([OLD], r"(auto|emulation) mxfp6\S+( quark| .p=2| llama4| gpt-oss)?$", "wrong: .* without activation quantization"),
    ([OLD], rf"\w+ int8-a16 ({CT}|llama4)", "crashed: AssertionError"),
    ([OLD], r"emulation mxfp4-a16( quark| .p=2| llama4)$", "crashed: AttributeError.*_quant_dtype"),
    ([OLD], r"auto mxfp4(-mxfp8)? ep=2", "crashed: AssertionError"),
    ([OLD], r"\w+ mxfp8 modelopt", "crashed: ValidationError.*mxfp8 is an override"),
    ([NEW], r"emulation int4-g\d+ gptq", "wrong: relative error [1-9]"),
    ([NEW], r"emulation mxfp4-mxfp8( c\S+| .p=2| llama4)$", "wrong: .* without activation quantization"),
    ([NEW], rf"triton int8-a16 {CT}", "crashed: AssertionError"),
    ([OLD, NEW], r"(auto|triton|marlin) fp8-channel modelopt", r"crashed: RuntimeError.*shape '\[\]' is invalid"),
    ([OLD, NEW], r"emulation mxfp4-a16 gpt-oss gpt-oss", "wrong: relative error 0.[12]"),
    (
        [OLD, NEW],
        r"auto (fp8-tensor|fp8-channel|nvfp4|mxfp4|mxfp8|int4-g128-fp8)(-a16|-mxfp8)? llama4",
        "wrong: relative error 0.[2-9]",
    ),
    ([OLD], r"auto (fp8-\S+|int4\S+|mxfp4-mxfp8) swiglu-clamp", "wrong: relative error 0.[1-9]"),
    ([OLD], r"auto (fp8-tensor|nvfp4) swigluoai", "wrong: relative error 0.[1-9]"),
    ([OLD], r"auto (int4\S+|mxfp4-mxfp8) swigluoai", "crashed: AssertionError.*requires clamp_limit"),
    ([OLD], r"auto mxfp4\S+ relu2", "crashed: "),
    ([NEW], r"auto (int8-a16|int4\S+) llama4", "wrong: relative error 0.[2-9]"),
)


class Case(NamedTuple):
    variant: str | None
    format: str
    producer: str | None = None
    scale_shape: str | None = None
    extra: str | None = None
    tp: int = 1
    ep: int = 1

    def __str__(self):
        words = (self.variant or "auto", self.format, self.producer, self.scale_shape, self.extra)
        ranks = (f"{key}={count}" for key, count in (("tp", self.tp), ("ep", self.ep)) if count > 1)
        return " ".join([*filter(None, words), *ranks])

    @property
    def sizes(self):
        """Experts, hidden and intermediate: the least that the kernel takes, since the interpreter is slow."""
        if "g128" in self.format:
            return 2, 256 if self.format.endswith("fp8") else 384, 256
        if self.format == "fp8-block":
            return 2, 256, 128
        if (
            self.variant == "emulation"
            or "mxfp6" in self.format
            or (self.variant, self.format[:4]) == ("triton", "int4")
        ):
            return 2, 128, 64
        return 2, 256, 128

    def fault(self, version):
        found = (outcome for versions, name, outcome in FAULTS if version in versions and re.match(name, str(self)))
        return next(found, None)


def cases():
    for name in NAMES:
        format = format_named(name)
        for variant in (None, "triton", "marlin", "emulation"):
            for producer in producers_of(format):
                for scale_shape in SCALE_SHAPES if format.has_global_scales else [None]:
                    yield Case(variant, name, producer, scale_shape)
        for variant in (None, "emulation") if format.scaling in ("nvfp4", "mx") else [None]:
            yield Case(variant, name, tp=2)
            yield Case(variant, name, ep=2)
            yield Case(variant, name, extra="llama4")
            if name != "mxfp4-a16":  # vLLM's choice for it, `triton_kernels`, does not run in the interpreter
                yield Case(variant, name, extra="gpt-oss")
    for variant, name in ((None, "bf16"), ("marlin", "mxfp4-a16"), ("emulation", "mxfp4")):
        yield Case(variant, name, extra="gpt-oss", tp=2)
        yield Case(variant, name, extra="gpt-oss", ep=2)
    for extra in ("geglu", "geglu-tanh", "relu2", "swiglu-clamp", "swiglu-step", "swigluoai", "situ"):
        for name in ("bf16", "fp8-block", "fp8-tensor", "nvfp4", "int4-g32", "mxfp4-a16", "mxfp4-mxfp8"):
            yield Case(None, name, extra=extra)
    yield Case("marlin", "mxfp4-a16", "quark", extra="gpt-oss")
    yield Case("emulation", "mxfp4-a16", "gpt-oss", extra="gpt-oss")
    for variant in (None, "triton"):
        for producer in (None, CT, "gptq"):
            yield Case(variant, "int4-g32", producer, extra="act-order")
