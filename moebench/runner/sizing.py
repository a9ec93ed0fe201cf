"""How many draws and copies of the weights a case gets, and how much memory that takes."""

import math
from collections.abc import Iterable
from typing import Any

from moebench.formats.facts import format_named
from moebench.runner.machine import Machine

Settings = dict[str, Any]
CACHE_FACTOR = 16  # calls rotate through this many times the last-level cache in weights
MOST_DRAWS = 16
PROCESS_BYTES = 0.9e9  # a GPU context with the harness's own buffers
HOST_PROCESS_BYTES = 1.5e9  # an engine, once imported
USABLE = 0.85


def draws(settings: Settings, gpu: bool) -> int:
    """Few tokens need many draws: which experts they hit moves their time by 10%."""
    tokens = settings["tokens"]
    if gpu:
        return MOST_DRAWS if tokens < 32 else 8 if tokens < 128 else 4
    return 8 if tokens < 8 else 4


def layer_bytes(settings: Settings) -> float:
    format, hidden, width = format_named(settings["format"]), settings["hidden"], settings["intermediate"]
    return float(settings["experts"] * (format.weight_bytes(2 * width, hidden) + format.weight_bytes(hidden, width)))


def weight_copies(settings: Settings, machine: Machine) -> int:
    """With a copy for each draw, the eviction before a replay leaves every call cold."""
    caches = (machine.first.cache_bytes or 0) / layer_bytes(settings)
    wanted = CACHE_FACTOR * caches
    if settings["routing"] == "last":  # every call reads the same few experts, so those alone must flush the cache
        wanted = max(wanted, 1 + 2 * caches * settings["experts"] / min(settings["top_k"], settings["experts"]))
    return max(1, min(math.ceil(wanted), MOST_DRAWS))


def needed_bytes(settings: Settings, machine: Machine) -> tuple[float, float]:
    """Estimates for the weights, the reference's included, and for everything that grows with the tokens."""
    tokens, hidden = settings["tokens"], settings["hidden"]
    inputs_and_outputs = draws(settings, machine.first.gpu) * tokens * hidden * 6
    scratch = tokens * (settings["top_k"] * (hidden + 2 * settings["intermediate"]) * 2 + hidden * 4)
    return (1 + weight_copies(settings, machine)) * layer_bytes(settings), inputs_and_outputs + scratch


def reference_bytes(settings: Settings, machine: Machine) -> float:
    """What a process needs beyond that to compute the fp32 reference and compare with it."""
    per_token = 14 * settings["hidden"] + 4 * settings["top_k"] * settings["intermediate"]
    return float(draws(settings, machine.first.gpu) * settings["tokens"] * per_token)


def too_big(settings: Settings, machine: Machine, sides: int) -> str | None:
    weights, activations = (sides * part / 1e9 for part in needed_bytes(settings, machine))
    activations += reference_bytes(settings, machine) / 1e9
    if weights + activations <= machine.free_bytes / 1e9:
        return None
    copies = sides * (1 + weight_copies(settings, machine))
    return (
        f"not enough memory: {copies} copies of the weights take {weights:.1f} GB and activations about "
        f"{activations:.1f} GB, but {machine.free_bytes / 1e9:.1f} GB are free; shard it with tp or ep"
    )


def most_workers(cases: Iterable[Settings], machine: Machine) -> int:
    """How many can hold any one of these cases at once, each with a core of its own."""
    fitting = machine.host_bytes / HOST_PROCESS_BYTES
    for settings in cases:
        room = USABLE * machine.free_bytes - reference_bytes(settings, machine)
        fitting = min(fitting, room / (sum(needed_bytes(settings, machine)) + PROCESS_BYTES))
    return max(1, min(machine.cores, int(fitting)))
