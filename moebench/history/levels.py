"""Splits one row's times into levels that differ by more than its noise. Pure, and in logarithms.

ruptures proposes the boundaries. Each must then pass Student's test against the scatter of the runs about their levels.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import ruptures

from moebench.compare.interval import Change, half_width, mean

NEWEST_ALPHA, EARLIER_ALPHA = 0.02, 0.01  # of a whole history: a false change at its last commit, and anywhere before
# Two or three runs hardly show their noise, so Student's interval alone would excuse a run that is ten times slower.
# No noise is taken to be much worse than this guess, which weighs as much as that many runs.
_WORST_NOISE, _WEIGHT_OF_GUESS = 0.15, 10
_LEAST_NOISE = 5e-4  # equal times come from a coarse clock, not from a machine without noise
_DEVIATION_PER_MEDIAN_STEP = 1.048  # of normal noise


class Level(NamedTuple):
    """The commits from `start` up to `stop`, less any spikes between them."""

    start: int
    stop: int
    commits: int
    runs: int
    centre: float  # the mean over its runs
    squares: float  # of their distances from it

    def joined(self, later: "Level") -> "Level":
        runs, gap = self.runs + later.runs, later.centre - self.centre
        squares = self.squares + later.squares + gap**2 * self.runs * later.runs / runs
        centre = self.centre + gap * later.runs / runs
        return Level(self.start, later.stop, self.commits + later.commits, runs, centre, squares)


class Step(NamedTuple):
    before: Level
    after: Level
    change: Change

    @property
    def strength(self) -> float:
        """Above 1, the interval leaves out zero."""
        return abs(self.change.log_ratio) / self.change.half_width if self.change.half_width else 0.0


@dataclass(frozen=True)
class Levels:
    levels: list[Level]
    steps: list[Step]  # between neighbours
    spikes: list[Step]  # to a lone commit, after which the level came back
    newest: Step | None  # to the last commit, from the level before it


class _Noise(NamedTuple):
    squares: float
    freedom: int

    def half_width(self, alpha: float) -> float:
        """For one run."""
        deviation, runs = max(math.sqrt(self.squares / self.freedom), _LEAST_NOISE), self.freedom + 1
        return half_width(deviation, runs, alpha) * math.sqrt(runs)


@dataclass(frozen=True)
class _Test:
    commits: int
    rows: int
    spikes: list[Step]  # so far

    def steps(self, levels: Sequence[Level]) -> list[Step]:
        noise = self.noise(levels)
        return [self.step(before, after, noise) for before, after in pairwise(levels)]

    def noise(self, levels: Sequence[Level]) -> list[_Noise]:
        """Estimates of it. Enough boundaries fit any noise, so each beyond the first costs degrees of freedom."""
        squares, freedom = sum(level.squares for level in levels), sum(level.runs - 1 for level in levels)
        own = _Noise(squares, freedom - 2 * max(len(levels) + len(self.spikes) - 2, 0))
        guess = _Noise(squares + _WEIGHT_OF_GUESS * _WORST_NOISE**2, max(own.freedom, 0) + _WEIGHT_OF_GUESS)
        return [own, guess] if own.freedom > 0 else [guess] if freedom or self.commits > 2 else []

    def step(self, before: Level, after: Level, noise: list[_Noise]) -> Step:
        """Runs of one commit may share a night's conditions, so a level is only as sure as its number of commits."""
        is_newest = after.start == self.commits - 1
        alpha = (NEWEST_ALPHA if is_newest else EARLIER_ALPHA / (self.commits - 2)) / self.rows
        scale = math.sqrt(1 / before.commits + 1 / after.commits)
        width = min((scale * estimate.half_width(alpha) for estimate in noise), default=None)
        return Step(before, after, Change(after.centre - before.centre, width))


def find_levels(commits: Sequence[Sequence[float]], rows: int, margin: float) -> Levels:
    """From the log times of each commit's runs. `rows` counts those that share the history's error."""
    spikes: list[Step] = []
    test, last = _Test(len(commits), rows, spikes), len(commits) - 1
    ends = sorted({0, *_proposed([mean(runs) for runs in commits]), last, last + 1})
    levels = [_level(commits, start, stop) for start, stop in pairwise(ends)]
    while steps := test.steps(levels):
        weakest = min(range(len(steps)), key=lambda index: steps[index].strength)
        if steps[weakest].strength <= 1:
            levels[weakest : weakest + 2] = [levels[weakest].joined(levels[weakest + 1])]
        elif (place := _passing(levels, steps, test, margin)) is None:
            break
        elif levels[place].commits == 1:
            spikes.append(steps[place - 1])
            del levels[place]
        else:
            levels[place - 1 : place + 2] = [reduce(Level.joined, levels[place - 1 : place + 2])]
    if not last:
        newest = None
    elif levels[-1].start == last:
        newest = steps[-1]
    else:
        rest = _level(commits, levels[-1].start, last, without={spike.after.start for spike in spikes})
        newest = test.steps([*levels[:-1], rest, _level(commits, last, last + 1)])[-1]
    return Levels(levels, steps, spikes, newest)


def _proposed(times: list[float]) -> list[int]:
    """More boundaries than will pass. Most steps between neighbours are noise, so their median measures it."""
    if len(times) < 3:
        return []
    typical = statistics.median_low(abs(after - before) for before, after in pairwise(times))
    noise = min(max(_DEVIATION_PER_MEDIAN_STEP * typical, _LEAST_NOISE), _WORST_NOISE)
    search = ruptures.KernelCPD(kernel="linear", min_size=1).fit((np.array(times) - times[0]) / noise)
    return [int(end) for end in search.predict(pen=2 * math.log(len(times)) + 4)]


def _level(commits: Sequence[Sequence[float]], start: int, stop: int, without: set[int] | None = None) -> Level:
    kept = [commits[index] for index in range(start, stop) if index not in (without or ())]
    runs = [run for own in kept for run in own]
    centre = mean(runs)
    return Level(start, stop, len(kept), len(runs), centre, math.dist(runs, [centre] * len(runs)) ** 2)


def _passing(levels: Sequence[Level], steps: Sequence[Step], test: _Test, margin: float) -> int | None:
    """A level that came back by itself, and is a lone commit or not surely beyond the margin. Drift makes those."""
    noise = test.noise(levels)
    for place, (away, back) in enumerate(pairwise(steps), 1):
        surely = max(abs(step.change.log_ratio) - (step.change.half_width or 0) for step in (away, back))
        if (levels[place].commits == 1 or surely < margin) and test.step(away.before, back.after, noise).strength <= 1:
            return place
    return None
