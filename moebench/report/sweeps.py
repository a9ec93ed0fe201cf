"""Finds the kernel rows that differ only in their tokens, and so may share a table, a line or a row of cells."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from moebench.compare.document import Row
from moebench.report.text import known, line

CHANGED = ("slower", "faster")
_KEYS = ("model", "format", "hidden", "intermediate", "experts", "top_k", "tp", "ep", "routing", "padding", "seed")
_KEYS_OF_SWEEP = (*_KEYS, "timing", "producer", "scale_shape", "metric")


@dataclass(frozen=True)
class Sweep:
    name: str  # the cases' name, less the tokens and a run's backend
    format: str
    experts: int | None
    cells: dict[tuple[int | None, str], Row]  # by tokens and backend; in a comparison the backend is ""

    @cached_property
    def tokens(self) -> list[int | None]:
        return sorted({tokens for tokens, _ in self.cells}, key=lambda tokens: -1 if tokens is None else tokens)

    @cached_property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(backend for _, backend in self.cells))

    def at(self, tokens: int | None, backend: str = "") -> Row:
        return self.cells.get((tokens, backend), {})

    def speedup(self, tokens: int | None, over: str) -> float | None:
        """How many times faster the first backend is than another."""
        first, other = (self.at(tokens, backend).get("time_us") for backend in (self.backends[0], over))
        return other / first if known(first) and known(other) and first > 0 else None

    @cached_property
    def interest(self) -> tuple[bool, float]:
        return min(map(interest, self.cells.values()))


def interest(row: Row) -> tuple[bool, float]:
    """Sorts first what a plot with little room should show: what broke, then the largest changes."""
    return row.get("verdict") != "broke", -size_of_change(row) if row.get("verdict") in CHANGED else 0.0


def size_of_change(row: Row) -> float:
    """Twice as fast is as large as twice as slow."""
    return abs(math.log1p(delta)) if known(delta := row.get("delta")) and delta > -1 else 0.0


def find_sweeps(rows: list[Row], is_comparison: bool) -> list[Sweep]:
    twins: dict[Hashable, list[Sweep]] = {}  # cases alike in every key still get a sweep each
    sweeps = []
    for row in rows:
        backend = "" if is_comparison else row.get("backend") or ""
        cell = (row.get("tokens"), backend)
        name = without(line(row.get("case") or ""), f"tokens={cell[0]}", line(backend))
        alike = twins.setdefault((name, is_comparison and row.get("backend"), *map(row.get, _KEYS_OF_SWEEP)), [])
        if not alike or cell in alike[-1].cells:
            alike.append(Sweep(name, row.get("format") or "", row.get("experts"), {}))
            sweeps.append(alike[-1])
        next(sweep for sweep in alike if cell not in sweep.cells).cells[cell] = row
    names = Counter(sweep.name for sweep in sweeps)
    return [
        sweep if names[sweep.name] == 1 else replace(sweep, name=f"{sweep.name} #{number}")
        for number, sweep in enumerate(sweeps, 1)
    ]


def rivals(sweeps: list[Sweep]) -> tuple[str, str, list[tuple[str, Sweep, str]]]:
    """Each sweep's first backend against its others: words for the two ends, and each pair's name, sweep and peer.

    A backend that every pair shares is left out of the names.
    """
    pairs = [(sweep, peer) for sweep in sweeps for peer in sweep.backends[1:]]
    pairs = [(sweep, peer) for sweep, peer in pairs if any(sweep.speedup(tokens, peer) for tokens in sweep.tokens)]
    firsts, peers = {sweep.backends[0] for sweep, _ in pairs}, {peer for _, peer in pairs}
    first, other = (next(iter(names)) if len(names) == 1 else "" for names in (firsts, peers))
    named = []
    for sweep, peer in pairs:
        words = [sweep.name, "" if first else sweep.backends[0], "" if first and other else f"vs {peer}"]
        named.append((" ".join(filter(None, words)), sweep, peer))
    return first or "the first backend", (first and other) or "the others", named


def without(name: str, *phrases: str) -> str:
    padded = f" {name} "
    for phrase in filter(None, phrases):
        padded = " ".join(padded.rsplit(f" {phrase} ", 1))  # the last, since a model may be named like a backend
    return padded.strip()


def shared_words(sweeps: list[Sweep]) -> list[str]:
    """Words that every name has, which a plot need say only once. The format has its own place."""
    if len(sweeps) < 2:
        return []
    names = [set(sweep.name.split()) - {sweep.format} for sweep in sweeps]
    shared = [word for word in sweeps[0].name.split() if all(word in name for name in names)]
    return shared if all(name.difference(shared) for name in names) else shared[1:]  # no name is left empty


def tokens_text(tokens: int | None) -> str:
    return "?" if tokens is None else str(tokens)
