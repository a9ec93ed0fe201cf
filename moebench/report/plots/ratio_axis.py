"""An axis of ratios. Its coordinates are their natural logarithms."""

import math
from collections.abc import Callable, Sequence

from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from moebench.report.ratios import LogChange

_NEARLY_LINEAR = math.log(2)  # over a shorter axis, round percentages are spaced almost evenly
_FACTORS = ((1.2, 1.5, 2, 3, 5), (1.5, 2, 3, 5, 10), (2, 5, 10, 20, 50, 100), (3, 10, 30, 100, 300, 1000))
_LONGEST_REACH = 6  # times the largest estimate, but no more than a factor of ten beyond it


def limits(changes: Sequence[LogChange], margin: float) -> tuple[float, float]:
    """They hold every estimate and the margin. An interval that would flatten those is cut, and needs an arrow."""
    largest = max(2 * margin, 0.01, *(abs(change.estimate) for change in changes))
    reach = min(_LONGEST_REACH * largest, largest + math.log(10))
    least = 1.5 * math.log1p(margin) or 0.005
    low = max(min([-least, *(change.low for change in changes)]), -reach)
    high = min(max([least, *(change.high for change in changes)]), reach)
    room = 0.1 * (high - low)
    return low - room, high + room


def margin_band(margin: float) -> tuple[float, float]:
    return math.log(max(1 - margin, 1e-9)), math.log1p(margin)


def change_ticks(axis: Axis, low: float, high: float, most: int, between: str = " ") -> None:
    """Percentages for small changes, and factors for large ones."""

    def factor(ratio: float) -> str:
        return "0" if ratio == 1 else f"{max(ratio, 1 / ratio):g}×{between}{'slower' if ratio > 1 else 'faster'}"

    def percent(ratio: float) -> str:
        return "0" if ratio == 1 else f"{100 * (ratio - 1):+g}%"

    _set_ticks(axis, low, high, most, percent if high - low < _NEARLY_LINEAR else factor)


def speed_ticks(axis: Axis, low: float, high: float, most: int) -> None:
    _set_ticks(axis, low, high, most, lambda ratio: f"{ratio:.3g}×")


def _set_ticks(axis: Axis, low: float, high: float, most: int, words: Callable[[float], str]) -> None:
    def within(ratios: Sequence[float]) -> list[float]:
        return [ratio for ratio in ratios if ratio > 0 and low <= math.log(ratio) <= high]

    if high - low < _NEARLY_LINEAR:
        changes = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(math.expm1(low), math.expm1(high))
        ratios = within([1 + round(float(change), 9) for change in changes])
    else:
        step = math.ceil((high - low) / math.log(10) / max(1, most - 1))
        decades = [10.0 ** min(step * power, 300) for power in range(1, most + 1)]
        sets = [own for own in _FACTORS if max(-low, high) < math.log(2 * own[-1])]
        choices = [within([*(1 / factor for factor in reversed(own)), 1, *own]) for own in (*sets, decades)]
        ratios = next((choice for choice in choices if len(choice) <= most), choices[-1])
    axis.set_ticks([math.log(ratio) for ratio in ratios], [words(ratio) for ratio in ratios])
