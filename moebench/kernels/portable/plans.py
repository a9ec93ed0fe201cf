"""Tile sizes by rule. They fit the smallest shared memory of each vendor: 99 KiB on NVIDIA and 64 KiB on AMD."""

from ..target import Target
from ..weights import Weights
from .tiled import Tiled


def choose(up: Weights, down: Weights, top_k: int, tokens: int, target: Target) -> Tiled:
    load = tokens * top_k / down.shape[0]  # mean tokens per expert
    stages = 3 if target.backend == "cuda" else 2
    native = target.multiplies_e4m3
    few = tokens <= 16 or load <= 8
    if up.groups is not None or down.groups is not None:  # Every weight takes registers for a scale of its own.
        return Tiled(16 if few else 64, 64, 32, 4, stages, sort=tokens > 16, native=native)
    if few:
        return Tiled(16, 64, 128, 4, stages, sort=tokens > 16, native=native)
    if down.input_scaling == "group":
        return Tiled(32 if load <= 24 else 64, 128 if native else 64, 128, 4, stages, native=native)
    if load <= 64:
        return Tiled(32 if load <= 24 else 64, 128, 64, 4, stages, native=native)
    return Tiled(128, 128, 64, 8, stages, native=native)
