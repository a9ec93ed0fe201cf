"""Hands targets to cards. One target's search stays on one card, and only the controller writes the journal."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from moebench.runner.bench import Bench
from moebench.runner.cards.spread import Spread
from moebench.runner.cards.station import Card, Job, Station
from moebench.tuning.entries import Entry, Log, Tuned
from moebench.tuning.folder import Journal
from moebench.tuning.search import Say, not_tuned, search_target
from moebench.tuning.target import Target, targets_of
from moebench.tuning.workshop import Workshop


def search_all(
    executor: Bench | Spread, targets: list[Target], journal: Journal, seconds: float, say: Say
) -> dict[str, Tuned]:
    """Each search gets an even share of the time that is left when it begins."""
    deadline, results = time.monotonic() + seconds, dict[str, Tuned]()

    def share(turns: int) -> float:
        return max(0.0, deadline - time.monotonic()) / turns

    if isinstance(executor, Bench):
        with _workshop_at(executor) as workshop:
            for place, target in enumerate(targets):
                log = Log(journal.of(target.name), journal.add, executor.card)
                results[target.name] = _search(executor, workshop, target, log, share(len(targets) - place), say)
        return results
    pool, waiting, taken = executor.pool, list(targets), dict[Card, Target]()

    def is_for(card: Card, target: Target) -> bool:
        """A resumed search waits for the card that it ran on, if that is there."""
        last = next((entry.card for entry in reversed(journal.entries) if entry.target == target.name), None)
        return last == pool.names[card] or all(last != pool.names[other] for other in pool.cards)

    def next_job(card: Card) -> Job | None:
        if not (target := next((target for target in waiting if is_for(card, target)), None)):
            return None
        own_seconds = share(math.ceil(len(waiting) / len(pool.cards)))
        waiting.remove(target)
        taken[card] = target
        there = replace(target, cases=executor.disk.cases(card, target.cases))
        return partial(_search_at_station, there, journal.of(target.name), own_seconds)

    def returned(card: Card, tuned: Tuned) -> None:
        results[tuned.target] = tuned

    def lost(card: Card) -> None:
        if not pool.has_given_up(taken[card].name):
            waiting.append(taken[card])  # last, since it may be the cause

    pool.work(next_job, returned, lost, {"entry": journal.add})
    if given_up := [target.name for target in targets if target.name not in results]:
        raise pool.giving_up(given_up, "The other searches are finished and kept.")
    return results


def _search_at_station(target: Target, entries: list[Entry], seconds: float, station: Station) -> Tuned:
    station.under_way([target.name])
    log = Log(entries, lambda entry: station.send(("entry", entry)), station.bench.card)
    with _workshop_at(station.bench) as workshop:
        return _search(station.bench, workshop, target, log, seconds, station.say)


@contextmanager
def _workshop_at(bench: Bench) -> Iterator[Workshop]:
    assert bench.machine
    bench.clear()
    with ExitStack() as held:
        yield Workshop(bench.sides[0], bench.machine, held)


def _search(bench: Bench, workshop: Workshop, target: Target, log: Log, seconds: float, say: Say) -> Tuned:
    cases = bench.prepare(target.cases, lambda _: None)  # a checkpoint's folder is only known beside the card
    if not (local := targets_of(cases, target.from_scratch)):
        return not_tuned(target.name, f"skipped: {cases[0].sides[bench.sides[0].name].skip}")
    return search_target(workshop, local[0], log, seconds, say)
