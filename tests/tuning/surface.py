"""A made-up GPU for the search: vLLM's Triton kernel by a rough model, with quirks, noise and a clock of its own."""

import itertools
import math
import random
from functools import cache
from statistics import geometric_mean

from moebench.specs import TrialSpec
from moebench.tuning.entries import Log, Survey, Trial, key_of
from moebench.tuning.search import search_on
from moebench.tuning.table import USUAL_SIZES
from moebench.tuning.target import Target
from moebench.tuning.vllm_space import GROUP, NVIDIA_AXES, STAGES, WARPS, K, M, N, VllmSpace

SHARED_BYTES, MULTIPROCESSORS = 227 * 1024, 132
SHAPES = {"qwen": (2048, 768, 128, 8), "mixtral": (4096, 7168, 8, 2)}


def tiles(m, n, k, group=1, warps=4, stages=3):
    return {M: m, N: n, K: k, GROUP: group, WARPS: warps, STAGES: stages}


DEFAULT_STEPS = [
    (1, tiles(16, 64, 128)),
    (33, tiles(32, 64, 128)),
    (97, tiles(64, 128, 64)),
    (513, tiles(128, 128, 64)),
]


def spec_of(shape):
    return TrialSpec(
        **dict(zip(("hidden", "intermediate", "experts", "top_k"), shape, strict=True)),
        format="bf16",
        backend="vllm-triton",
        tokens=0,
    )


def survey_of(sizes=(), steps=DEFAULT_STEPS, keys=(), arch="90", shared_bytes=SHARED_BYTES, **facts):
    starts = [next(config for first, config in reversed(steps) if first <= size) or {} for size in sizes]
    facts = {"dtype": None, "block": None, "cuda_up_to": 0} | facts
    found = {"steps": steps, "keys": keys, "starts": starts, "facts": facts, "shared_bytes": shared_bytes}
    return Survey(target="layer", file="E=1.json", arch=arch, code="abc", **found)


def modelled_us(shape, seed, tokens, config):
    """Waves of programs that are bound by memory or by arithmetic. No smooth rule explains the last 2%."""
    hidden, inner, experts, top_k = shape
    m, n, k, group, warps, stages = (config[key] for key in (M, N, K, GROUP, WARPS, STAGES))
    resident = min(SHARED_BYTES // (stages * k * (m + n) * 2), 65536 // (m * n + 2048 * warps), 8)
    if not resident:
        return math.inf
    active = experts * (1 - (1 - top_k / experts) ** tokens)
    load = tokens * top_k / active
    row_tiles = max(1, load / m + 0.5 * min(1, (load + 2 * load**0.5) / m) ** 2)
    total = 6.0
    for rows, columns in ((2 * inner, hidden), (hidden, inner)):
        programs, steps = active * row_tiles * math.ceil(rows / n), math.ceil(columns / k)
        running = min(programs, MULTIPROCESSORS * resident)
        in_flight = running * min(stages - 1, steps) * n * k * 2
        rereads = 1 + 0.1 * (row_tiles - 1) / min(group, row_tiles)
        memory = active * rows * columns * 2 * rereads / (4.3e6 * in_flight / (in_flight + 1e6))
        rate = 9e8 * min(1, m / 64) * m * n / (m * n + 4000 / resident**0.5) * k / (k + 6) * steps / (steps + 1)
        spills = max(1, m * n / warps / 32 / 160) ** 2
        arithmetic = 2 * programs * m * n * steps * k * spills / rate
        total += (memory**4 + arithmetic**4) ** 0.25 * (1 + 0.3 * running / max(programs, 4 * running))
    tile = (m, n, k, group, warps, stages)
    return total * _quirk(0.015, seed, *tile) * _quirk(0.005, seed, tokens, *tile)


def _quirk(spread, *numbers):
    return math.exp(spread * (hash(numbers) % 2001 / 1000 - 1))  # the hash of whole numbers is the same in every run


@cache
def every_config():
    return [dict(zip(NVIDIA_AXES, values, strict=True)) for values in itertools.product(*NVIDIA_AXES.values())]


class MadeUpRunner:
    """`cost(tokens, config)` gives microseconds, infinity for what does not compile, or the status of a failure."""

    TRIAL_SECONDS, COMPILE_SECONDS, START_SECONDS = 0.1, 0.2, 30  # a compile takes 3 s on each of 15 cores

    def __init__(self, cost, survey, noise=0.005, seed=0):
        self.cost, self._survey, self._noise, self._random = cost, survey, noise, random.Random(seed)
        self.clock, self.runs, self._compiled = 0.0, [], set()

    def now(self):
        return self.clock

    def holds(self, tokens):
        return True

    def survey(self):
        self.clock += self.START_SECONDS
        return self._survey

    def true_us(self, tokens, config):
        return self.cost(tokens, config or next(old for first, old in reversed(self._survey.steps) if first <= tokens))

    def compile(self, jobs, deadline):
        fresh = {(tokens, key_of(config)) for tokens, config in jobs if config} - self._compiled
        self.clock += self.COMPILE_SECONDS * len(fresh)
        self._compiled |= fresh
        return [self._trial(job, "compile", "crashed", []) for job in jobs if job[1] and self.true_us(*job) == math.inf]

    def run(self, job, stage, wants_sample):
        self.clock += self.TRIAL_SECONDS
        self.runs.append((stage, *job))
        true, samples = self.true_us(*job), []
        if isinstance(true, str) or true == math.inf:
            return self._trial(job, stage, "crashed" if true == math.inf else true, [])
        placed = true * self._random.lognormvariate(0, self._noise)  # no number of samples averages this out
        while wants_sample(samples):
            samples.append(placed * self._random.lognormvariate(0, self._noise))
        return self._trial(job, stage, "ok", samples)

    def _trial(self, job, stage, status, samples):
        facts = {"status": status, "samples_us": samples, "seconds": self.TRIAL_SECONDS}
        return Trial(target="layer", stage=stage, tokens=job[0], config=job[1], **facts)


def search(
    cost, sizes=USUAL_SIZES, seconds=math.inf, shape=SHAPES["qwen"], entries=(), survey=None, card="a", **options
):
    """The result, the runner, and the journal's entries."""
    runner, log = MadeUpRunner(cost, survey or survey_of(sizes), **options), Log(entries, lambda entry: None, card)
    target = Target("layer", spec_of(shape), tuple(sizes))
    return search_on(runner, target, log, seconds, lambda text: None), runner, log.entries


def against_the_best(shape, cost, table):
    """The geometric mean of each usual size's time over the best of an exhaustive search."""
    space = VllmSpace(spec_of(shape), survey_of())
    fitting = [config for config in every_config() if space.fitted(config, 4096)]
    best = {size: min(cost(size, config) for config in fitting) for size in USUAL_SIZES}
    return geometric_mean(cost(size, table[size]) / best[size] for size in USUAL_SIZES)
