"""Intervals on a share of right answers, and on the ratio of two such shares over the same questions."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

_WIDEST_LOG_RATIO, _BISECTIONS = 30.0, 60


class Answers(NamedTuple):
    """Counts of questions."""

    questions: int
    both: float  # right on both sides
    lost: float  # right on the base alone
    gained: float

    @classmethod
    def of(cls, base: Sequence[float], pr: Sequence[float]) -> "Answers":
        """From each question's chance of a right answer: 0 or 1 where it is known.

        Other chances count as if the sides answered independently, which can only widen the interval.
        """
        pairs = list(zip(base, pr, strict=True))
        both = math.fsum(old * new for old, new in pairs)
        lost, gained = (
            math.fsum(old * (1 - new) for old, new in pairs),
            math.fsum((1 - old) * new for old, new in pairs),
        )
        return cls(len(pairs), both, lost, gained)


def share_bounds(right: int, questions: int, alpha: float) -> tuple[float, float]:
    """Wilson's score interval."""
    z = NormalDist().inv_cdf(1 - alpha / 2)
    reach = z * math.sqrt(right * (questions - right) / questions + z * z / 4)
    low, high = ((right + z * z / 2 + sign * reach) / (questions + z * z) for sign in (-1, 1))
    return max(0.0, low), min(1.0, high)


def differ(answers: Answers, alpha: float) -> bool:
    """McNemar's test, which counts only the answers that changed. It is true just when the interval leaves out 1."""
    return _is_rejected(answers, 1.0, NormalDist().inv_cdf(1 - alpha / 2))


def ratio_bounds(answers: Answers, alpha: float) -> tuple[float, float] | None:
    """Tang's score interval on the PR's right answers over the base's, with a correction for continuity."""
    if round(answers.both + answers.lost, 6) < 1:
        return None
    z, ratio = NormalDist().inv_cdf(1 - alpha / 2), (answers.both + answers.gained) / (answers.both + answers.lost)
    centre = math.log(ratio) if ratio else -_WIDEST_LOG_RATIO

    def bound(outside: float) -> float:
        inside = centre
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (inside, middle) if _is_rejected(answers, math.exp(middle), z) else (middle, outside)
        return math.exp(outside)

    can_be_zero = not _is_rejected(answers, math.exp(-_WIDEST_LOG_RATIO), z)
    return 0.0 if can_be_zero else bound(-_WIDEST_LOG_RATIO), bound(_WIDEST_LOG_RATIO)


def _is_rejected(answers: Answers, ratio: float, z: float) -> bool:
    questions, both, lost, gained = answers
    either = both + lost + gained
    # The likeliest chance of a lost answer, were the ratio true, is the larger root of a quadratic.
    a, b = questions * (1 + ratio), (both + lost) * ratio**2 - (both + gained + 2 * lost)
    c = lost * (1 - ratio) * either / questions
    chance = (math.sqrt(max(0.0, b * b - 4 * a * c)) - b) / (2 * a)
    variance = a * chance + either * (ratio - 1)
    distance = abs(both + gained - ratio * (both + lost)) - (1 + ratio) / 2
    return distance > z * math.sqrt(max(0.0, variance))
