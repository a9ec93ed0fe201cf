"""Intervals on the ratio of two times. They are taken on its logarithm, where faster and slower are symmetric."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class Change(NamedTuple):
    log_ratio: float
    half_width: float | None = None  # None when the data cannot show its own noise

    @property
    def delta(self) -> float:
        """A fraction: 0.01 is 1% slower."""
        return math.expm1(self.log_ratio)

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        half_width = min(self.half_width, 100.0)  # two noisy pairs can overflow a float
        return math.expm1(self.log_ratio - half_width), math.expm1(self.log_ratio + half_width)


def paired(log_ratios: Sequence[float], alpha: float) -> Change:
    """Student's interval, from one log ratio per independent pair."""
    if len(log_ratios) < 2:
        return Change(mean(log_ratios))
    return Change(mean(log_ratios), half_width(deviation(log_ratios), len(log_ratios), alpha))


def unpaired(base: Sequence[float], pr: Sequence[float], alpha: float) -> Change:
    """From independent times of each side.

    The smaller side sets the degrees of freedom: Welch's formula is too bold with a few runs and a small alpha.
    """
    logs = [[math.log(time) for time in side] for side in (base, pr)]
    log_ratio, fewest = mean(logs[1]) - mean(logs[0]), min(len(base), len(pr))
    if fewest < 2:
        return Change(log_ratio)
    error = math.sqrt(sum(deviation(side) ** 2 / len(side) for side in logs))
    return Change(log_ratio, _t_quantile(fewest - 1, alpha) * error)


def overall(rows: Sequence[Sequence[float]], alpha: float) -> Change:
    """The geometric mean over rows of log ratios, each in replicate order.

    Rows share their processes, so their errors are not independent. The width therefore comes from each replicate's
    mean over the rows, for the replicates that all rows have.
    """
    shared = [mean(column) for column in zip(*rows, strict=False)]
    return Change(mean([mean(row) for row in rows]), paired(shared, alpha).half_width)


def half_width(spread: float, pairs: int, alpha: float) -> float:
    return _t_quantile(pairs - 1, alpha) * spread / math.sqrt(pairs)


def mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(mean(list(map(math.log, values))))


def deviation(values: Sequence[float]) -> float:
    return math.dist(values, [mean(values)] * len(values)) / math.sqrt(len(values) - 1)


@lru_cache(maxsize=4096)
def _t_quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a plain run never needs it

    return -float(stdtrit(freedom, alpha / 2))
