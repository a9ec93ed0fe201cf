"""Makes any text fit to show, and writes numbers. Escaping belongs to each form."""

import math
import re
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import TypeGuard

MISSING = "–"
_NUMBERS = (float, int)

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Controls, marks that reorder what a reader sees, and code points that UTF-8 or XML cannot hold.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Words in backticks, with the punctuation that touches them.
QUOTED_CODE = re.compile(r"(?<!\S)(\(?)`([^`\s](?:[^`]*[^`\s])?)`([.,;:)]*)(?!\S)")


def lines(text: object) -> str:
    unix = str(text).replace("\r\n", "\n").replace("\r", "\n")
    return _UNSHOWABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", unix))


def line(text: object) -> str:
    return " ".join((text if isinstance(text, str) and text.isprintable() else lines(text)).split())


def clip(text: str, limit: int) -> str:
    """Cuts the middle, since names differ at their ends."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def tail(log: str, count: int = 15, limit: int = 1500) -> str:
    whole = lines(log).strip("\n")
    end = "\n".join(whole.split("\n")[-count:])[-limit:]
    return end if end == whole else f"…\n{end}"


def known(value: object) -> TypeGuard[float]:
    return isinstance(value, _NUMBERS) and math.isfinite(value)


def number(value: float | None, digits: int = 3) -> str:
    """At least that many significant digits, and every digit of the whole part."""
    if not known(value):
        return MISSING
    if value == 0:
        return "0"
    if abs(value) < 1e-4:
        return f"{value:.1e}"
    magnitude = int(f"{value:.{digits - 1}e}".partition("e")[2])
    return f"{value:,.{max(0, digits - 1 - magnitude)}f}"


def duration(value: float | None) -> str:
    return number(value, 4)


def share(fraction: float | None) -> str:
    if not known(fraction):
        return MISSING
    return f"{fraction:.0%}" if fraction >= 0.095 else f"{fraction:.1%}"


def times(ratio: float | None) -> str:
    return f"{number(ratio)}×" if known(ratio) else MISSING


def change(fraction: float | None, decimals: int = 2) -> str:
    return _signed(f"{fraction * 100:+,.{decimals}f}") if known(fraction) else MISSING


def interval(low: float | None, high: float | None, decimals: int = 2) -> str:
    """Rounded outward, so that it is never narrower than it is."""
    if not (known(low) and known(high)):
        return MISSING
    return f"{_bound(low, ROUND_FLOOR, decimals)} to {_bound(high, ROUND_CEILING, decimals)}"


def _bound(fraction: float, rounding: str, decimals: int) -> str:
    steps = Decimal(str(fraction)).scaleb(2 + decimals).to_integral_value(rounding)
    return _signed(f"{steps.scaleb(-decimals):+,.{decimals}f}")


def _signed(percent: str) -> str:
    """Zero has no sign."""
    return f"{percent if percent.strip('+-0.') else percent[1:]}%"
