"""Tuned tables, as both the backends that read them and the tuner know them. This module needs no torch.

A table maps batch sizes to tile sizes, and the nearest batch size wins.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Config = dict[str, Any]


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
