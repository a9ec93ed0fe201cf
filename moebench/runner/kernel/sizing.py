"""How many draws and copies of the weights a case gets, and how much memory that takes."""

import math
from collections.abc import Iterable
from typing import Any

from moebench.formats.facts import format_named
from moebench.formats.variants import variant_named
from moebench.host.machine import Machine
from moebench.scenario.case import SideCase, local_path
from moebench.scenario.routing import located_routing
from moebench.specs import KernelSpec, TrialSpec

CACHE_FACTOR = 16  # calls rotate through this many times the last-level cache in weights
MOST_DRAWS = 16
PROCESS_BYTES = 0.9e9  # a GPU context with the harness's own buffers
HOST_PROCESS_BYTES = 1.5e9  # an engine, once imported
USABLE = 0.85


def trial_spec(case: SideCase, machine: Machine) -> TrialSpec:
    keys: dict[str, Any] = vars(case.kernel) | {"routing": located_routing(case)}
    if file := case.kernel.variant_file:  # part of the reference, so all sides get the same one
        keys["variant_file"] = str(local_path(file, case.folders["variant_file"]) or file)
    return TrialSpec(**keys, checkpoint=case.checkpoint, draws=draws(case.kernel, machine.first.gpu))


def draws(spec: KernelSpec, gpu: bool) -> int:
    """Few tokens need many draws: which experts they hit moves their time by 10%."""
    tokens = spec.tokens
    if gpu:
        return MOST_DRAWS if tokens < 32 else 8 if tokens < 128 else 4
    return 8 if tokens < 8 else 4


def layer_bytes(spec: KernelSpec) -> float:
    format, hidden, width = format_named(spec.format), spec.hidden, spec.intermediate
    expert = format.weight_bytes(_w1_rows(spec), hidden) + format.weight_bytes(hidden, width)
    return float(spec.experts * expert + 2 * spec.width * _block_columns(spec))


def _block_columns(spec: KernelSpec) -> int:
    """Each of a block's own matrices has the width of the hidden states on one side. This sums their other sides."""
    if spec.scope != "block":
        return 0
    shared = (variant_named(spec.variant).activation.projections + 1) * spec.shared_intermediate + spec.shared_gate
    return spec.experts * spec.ep + shared + (2 * spec.hidden if spec.model_hidden else 0)


def _w1_rows(spec: KernelSpec) -> int:
    return variant_named(spec.variant).activation.projections * spec.intermediate


def weight_copies(spec: KernelSpec, machine: Machine) -> int:
    """With a copy for each draw, the eviction before a replay leaves every call cold."""
    caches = (machine.first.cache_bytes or 0) / layer_bytes(spec)
    wanted = CACHE_FACTOR * caches
    if spec.routing == "last":  # every call reads the same few experts, so those alone must flush the cache
        wanted = max(wanted, 1 + 2 * caches * spec.experts / min(spec.top_k, spec.experts))
    return max(1, min(math.ceil(wanted), MOST_DRAWS))


def needed_bytes(spec: KernelSpec, machine: Machine) -> tuple[float, float]:
    """Estimates for the weights, the reference's included, and for everything that grows with the tokens."""
    tokens, hidden = spec.tokens, spec.hidden
    inputs_and_outputs = draws(spec, machine.first.gpu) * tokens * spec.width * 6
    scratch = tokens * (spec.top_k * (hidden + _w1_rows(spec)) * 2 + (spec.width + _block_columns(spec)) * 4)
    return (1 + weight_copies(spec, machine)) * layer_bytes(spec), inputs_and_outputs + scratch


def reference_bytes(spec: KernelSpec, machine: Machine) -> float:
    """What a process needs beyond that to compute the fp32 reference and compare with it."""
    per_token = 14 * spec.width + 4 * spec.top_k * spec.intermediate
    if spec.scope == "block":
        per_token += 8 * (spec.width + _block_columns(spec))
    return float(draws(spec, machine.first.gpu) * spec.tokens * per_token)


def too_big(spec: KernelSpec, machine: Machine, sides: int) -> str | None:
    weights, activations = (sides * part / 1e9 for part in needed_bytes(spec, machine))
    activations += reference_bytes(spec, machine) / 1e9
    if weights + activations <= machine.free_bytes / 1e9:
        return None
    copies = sides * (1 + weight_copies(spec, machine))
    return (
        f"not enough memory: {copies} copies of the weights take {weights:.1f} GB and activations about "
        f"{activations:.1f} GB, but {machine.free_bytes / 1e9:.1f} GB are free; shard it with tp or ep"
    )


def second_layer_fits(spec: KernelSpec, machine: Machine, sides: int) -> bool:
    """Beside one replicate, with the copy that an engine's loader makes."""
    return sides * _worker_bytes(spec, machine) + (sides + 1) * layer_bytes(spec) <= _usable(spec, machine)


def most_workers(cases: Iterable[KernelSpec], machine: Machine) -> int:
    """How many can hold any one of these cases at once, each with a core of its own."""
    fitting = machine.host_bytes / HOST_PROCESS_BYTES
    for spec in cases:
        fitting = min(fitting, _room(spec, machine) / _worker_bytes(spec, machine))
    return max(1, min(machine.cores, int(fitting)))


def loads_at_once(spec: KernelSpec, machine: Machine, workers: int) -> int:
    """An engine's loader copies the weights that it is given, so a worker holds one more copy while it loads."""
    spare = _room(spec, machine) - workers * _worker_bytes(spec, machine)
    return max(1, min(workers, int(spare / layer_bytes(spec))))


def _room(spec: KernelSpec, machine: Machine) -> float:
    """For workers, once the first pair has its second layers. Both of its sides may compute the reference at once."""
    return _usable(spec, machine) - 2 * layer_bytes(spec) - reference_bytes(spec, machine)


def _usable(spec: KernelSpec, machine: Machine) -> float:
    return USABLE * machine.free_bytes - reference_bytes(spec, machine)


def _worker_bytes(spec: KernelSpec, machine: Machine) -> float:
    return sum(needed_bytes(spec, machine)) + PROCESS_BYTES
