"""Which of a GPU's peaks a format is held to."""

from contextlib import suppress

from moebench.errors import InputError
from moebench.formats.facts import RULES, format_named
from moebench.results.records import Roofline

_OWN_UNITS = {"int8": "int8", "e2m1": "fp4"}  # by the activations' element


def peak_flops(roofline: Roofline, format: str | None) -> float:
    """For quantized activations. A GPU without units for them multiplies them in the next wider type."""
    unit = ""
    with suppress(InputError):  # a format of a later version
        if activations := format_named(str(format)).activations:
            unit = _OWN_UNITS.get(RULES[activations].element, "")
    return next(roofline.flops[name] for name in (unit, "fp8", "16-bit") if name in roofline.flops)
