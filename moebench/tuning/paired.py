"""Judges configs that took turns with what ran before. Pure functions of times by turn, the old config's first.

The best of many noisy trials looks better than it is, so no time from the search counts here.
"""

import math
from collections.abc import Sequence

from moebench.compare.interval import Change, paired

Turns = Sequence[Sequence[float]]
ALPHA = 0.1  # one-sided 5%; the verdict is the later comparison's
LEAST_GAIN = 0.005
TOLERATED_LOSS = 0.01  # at a size between two entries
FEWEST_TURNS, MOST_TURNS = 4, 6


def changes(turns: Turns) -> list[Change]:
    """Of each challenger."""
    return [paired([math.log(turn[at] / turn[0]) for turn in turns], ALPHA) for at in range(1, len(turns[0]))]


def winner(turns: Turns) -> int | None:
    """The fastest of the challengers that are surely ahead, counted from 0."""
    ahead = {
        at: change.delta
        for at, change in enumerate(changes(turns))
        if change.bounds and change.bounds[1] < 0 and change.delta < -LEAST_GAIN
    }
    return min(ahead, key=ahead.__getitem__, default=None)


def winner_is_open(turns: Turns) -> bool:
    if len(turns) < FEWEST_TURNS or len(turns) % 2:
        return True
    return len(turns) < MOST_TURNS and winner(turns) is None and min(c.delta for c in changes(turns)) < -LEAST_GAIN


def loses(turns: Turns) -> bool:
    return changes(turns)[0].delta > TOLERATED_LOSS


def loss_is_open(turns: Turns) -> bool:
    if not turns or len(turns) % 2:
        return True
    bounds = changes(turns)[0].bounds
    return len(turns) < MOST_TURNS and loses(turns) and not (bounds and bounds[0] > TOLERATED_LOSS)
