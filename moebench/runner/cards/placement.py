"""From `--gpus` and `--ray` to an executor whose cards are all alike."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from moebench.errors import InputError
from moebench.privacy import hide_values
from moebench.results.records import Environment
from moebench.runner.bench import Bench
from moebench.runner.cache import cache_folder, held_folder
from moebench.runner.cards.local import LocalCard, selecting, variables_set
from moebench.runner.cards.pool import Pool
from moebench.runner.cards.shipment import SharedDisk, Shipment
from moebench.runner.cards.spread import Spread
from moebench.runner.cards.station import Card, Station
from moebench.runner.side import Side
from moebench.scenario.plan import Planned

Kind = dict[str, Environment]  # by side


@dataclass(frozen=True)
class Placement:
    gpus: tuple[int, ...] = ()
    ray: str | None = None
    ray_gpu: str | None = None  # part of a device's name
    like: Kind | None = None  # the cards of the run that is resumed


def open_executor(
    placement: Placement, sides: list[Side], cases: list[Planned], held: ExitStack, say: Callable[[str], None]
) -> Bench | Spread:
    if placement.ray:
        return _on_cluster(placement, sides, cases, held, say)
    if len(placement.gpus) > 1:
        return _on_local_cards(placement.gpus, sides, cases, held, say)
    if placement.gpus:  # only until `held` closes: another executor of this command must count the cards as this did
        held.enter_context(variables_set(selecting(placement.gpus)))
    bench = Bench(sides, held)
    bench.survey(cases)
    for number in placement.gpus:
        _require_gpu(number, bench.environments)
    return bench


def _on_local_cards(
    gpus: tuple[int, ...], sides: list[Side], cases: list[Planned], held: ExitStack, say: Callable[[str], None]
) -> Spread:
    numbers: dict[Card, int] = {}
    for number in gpus:
        card = LocalCard(selecting((number,)))
        held.callback(card.close)
        numbers[card] = number
    pool, disk = Pool(list(numbers), say), SharedDisk(sides)
    kinds = _survey(pool, disk, cases, drop_failing=False)
    if twins := _twins(pool):
        raise InputError(
            f"--gpus: {numbers[twins[0]]} is the same card as another. Take CUDA_VISIBLE_DEVICES and "
            "HIP_VISIBLE_DEVICES out of the sides' variables, and name each card once."
        )
    for each, kind in kinds.items():
        _require_gpu(numbers[each], kind)
        if differences := _differences(kinds[pool.cards[0]], kind):
            raise InputError(
                f"--gpus: cards {numbers[pool.cards[0]]} and {numbers[each]} differ ({differences}), and unlike "
                "cards are never pooled. Make a run for each kind."
            )
    return Spread(sides, pool, disk, kinds[pool.cards[0]], held, selecting(gpus))


def _on_cluster(
    placement: Placement, sides: list[Side], cases: list[Planned], held: ExitStack, say: Callable[[str], None]
) -> Spread:
    if not find_spec("ray"):
        raise InputError("--ray needs Ray. Install moebench with its extra, as in: pip install '.[ray]'")
    from moebench.runner.cards.cluster import connect

    pool = Pool(list(connect(placement.ray or "", sides[0].harness, held, say)), say)
    shipment = Shipment(sides, cases, pool, say)
    kinds = _survey(pool, shipment, cases, drop_failing=True)
    for card in _twins(pool):
        pool.leave_out(card, "Ray gave out the same GPU twice")
        del kinds[card]
    chosen = choose_kind(list(kinds.values()), placement)
    for card, kind in kinds.items():
        if kind != chosen:
            pool.leave_out(card, f"it is unlike the others ({_differences(chosen, kind)})")
    return Spread(sides, pool, shipment, chosen, held, None)


def choose_kind(kinds: list[Kind], placement: Placement) -> Kind:
    """That of the resumed run, or else the commonest, with GPUs ahead of CPUs."""
    name = (placement.ray_gpu or "").lower()
    named = [kind for kind in kinds if all(name in own.device.lower() for own in kind.values())]
    if not named:
        devices = ", ".join(sorted({own.device for kind in kinds for own in kind.values()}))
        raise InputError(f"--ray-gpu {placement.ray_gpu}: no free card has that in its name. There are: {devices}.")
    counts = Counter(map(repr, named))
    return max(named, key=lambda kind: (kind == placement.like, _is_gpu(kind), counts[repr(kind)]))


def _survey(pool: Pool, disk: SharedDisk, cases: list[Planned], drop_failing: bool) -> dict[Card, Kind]:
    jobs = {
        card: partial(
            _open_bench,
            disk.sides(card),
            disk.path(card, Path.cwd().resolve()),
            cases,
            sum(other.host == card.host for other in pool.cards),
        )
        for card in pool.cards
    }
    found = pool.each(jobs, drop_failing)
    pool.names |= {card: name for card, (name, _) in found.items()}
    return {card: found[card][1] for card in pool.cards}


def _twins(pool: Pool) -> list[Card]:
    """Cards whose GPU an earlier card has: they would wait for ever for their turn on it."""
    names = [pool.names[card] for card in pool.cards]
    return [pool.cards[place] for place, name in enumerate(names) if name.startswith("gpu-") and name in names[:place]]


def _open_bench(
    sides: list[Side], folder: Path, cases: list[Planned], neighbours: int, station: Station
) -> tuple[str, Kind]:
    os.chdir(folder)
    for side in sides:
        hide_values(side.variables)
        # So that a node prunes its own copies in time, and no sooner. A folder that the user named is not ours.
        for cache in (side.caches, Path(side.variables.get("TRITON_CACHE_DIR", ""))) if side.mirror else ():
            if cache and cache.parent in (cache_folder("compiled"), cache_folder("triton")):
                held_folder(cache.parent.name, cache.name, station.held)
    bench = station.bench = Bench(sides, station.held)
    bench.survey(cases)
    if machine := bench.machine:  # the cards of one host share its cores and memory
        share = machine.host_bytes // neighbours
        bench.machine = replace(machine, cores=max(1, machine.cores // neighbours), host_bytes=share, free_bytes=share)
    return bench.card, bench.environments


def _require_gpu(number: int, kind: Kind) -> None:
    if kind and not _is_gpu(kind):
        raise InputError(f"--gpus {number}: torch sees no such GPU. `nvidia-smi -L` or `amd-smi list` numbers them.")


def _is_gpu(kind: Kind) -> bool:
    return any(own.gpu for own in kind.values())


def _differences(one: Kind, other: Kind) -> str:
    pairs = ((dict(one[side]), dict(other[side])) for side in one if side in other)
    found = (f"{key} {old[key]} against {new[key]}" for old, new in pairs for key in old if old[key] != new[key])
    return ", ".join(dict.fromkeys(found))
