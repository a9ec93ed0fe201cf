"""Small helpers that every package uses."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Span = tuple[float, float, str]  # the start, the end and the name of a launch
LONGEST_LAUNCH_NAME = 200  # C++ template names run to thousands of characters


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each key whose value differs, with both values. A missing one is None."""
    return ((key, old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key))


def own_times(spans: Iterable[Span]) -> Iterator[tuple[str, float]]:
    """In order of their start. A launch may overlap those before it, so each counts from the end of those."""
    busy_until = -math.inf
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        yield name, max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
