"""Tuned tables, as both the backends that read them and the tuner know them. This module needs no torch.

A table maps batch sizes to tile sizes, and the nearest batch size wins.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Table = Mapping[int, Config | None]  # None is the backend's rule
DOWN, TMA, _ROWS = "down_", "USE_TMA", "BLOCK_SIZE_M"


def nearest(sizes: Iterable[int], tokens: int) -> int:
    """The first of two that are equally near, as in vLLM."""
    return min(sizes, key=lambda size: abs(size - tokens))


def steps_of(entry_at: Callable[[int], Config | None], limit: int) -> list[tuple[int, Config | None]]:
    """Each batch size up to `limit` at which the entry changes, with the new entry."""
    steps = [(1, entry_at(1))]
    for tokens in range(2, limit + 1):
        if (entry := entry_at(tokens)) != steps[-1][1]:
            steps.append((tokens, entry))
    return steps


def content_hash(file: Path) -> str:
    """As a run records it for each loaded file."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            digest.update(block)
    return digest.hexdigest()[:12]


def triton_folder(version: str) -> str:
    """SGLang keeps the files of each Triton apart."""
    return f"triton_{version.replace('.', '_')}"


def joined(up: Config, down: Config) -> Config:
    """SGLang's entries for gate and up, and for down, as one. Both projections take the first's rows."""
    return up | {DOWN + key: value for key, value in down.items() if key != _ROWS}


def split(entry: Config) -> tuple[Config, Config]:
    """The reverse of `joined`."""
    down = {key.removeprefix(DOWN): value for key, value in entry.items() if key.startswith(DOWN)}
    return {key: value for key, value in entry.items() if not key.startswith(DOWN)}, {_ROWS: entry[_ROWS]} | down


def one_file(name: str, table: Table) -> dict[str, Table]:
    return {name: table}


def file_per_projection(name: str, table: Table) -> dict[str, Table]:
    """SGLang's two files."""
    halves = {size: split(entry) for size, entry in table.items() if entry}
    names = (name, f"{name.removesuffix('.json')}_down.json")
    return {file: {size: both[at] for size, both in halves.items()} for at, file in enumerate(names)}
