"""Which results in other tools' files are one case, and how they differ. Their names cannot tell: these hold lengths
that were measured, and leave out most settings.
"""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, pairwise
from typing import Self

from moebench.common import grouped, some
from moebench.privacy import scrub
from moebench.results.importers.base import Imported

LENGTHS = ("input_tokens", "output_tokens")
SAME_LENGTH = 0.05  # tools count a prompt's special tokens differently
_OTHER_LENGTH = 1.2  # a gap that no launch shows by chance, so that the lengths must have been asked for
_LONGEST_VALUE = 80


@dataclass(frozen=True)
class Placed:
    side: int
    file: int
    name: str
    result: Imported


def case_names(results: Sequence[Placed]) -> dict[tuple[int, int, str], str]:
    """By side, file and name in that file. A case is named after its first result."""
    names: dict[tuple[int, int, str], str] = {}
    taken: dict[str, Imported] = {}
    for case in _cases(list(results)):
        stem, result = case[0].name, case[0].result
        if namesake := taken.get(stem):
            unlike = (key for key in _workload_keys([namesake, result]) if _value(namesake, key) != _value(result, key))
            stem += "".join(f" {key}={_short(str(_value(result, key)))}" for key in unlike)
        name = next(name for name in chain([stem], (f"{stem} #{n}" for n in count(2))) if name not in taken)
        taken[name] = result
        names |= {(each.side, each.file, each.name): name for each in case}
    return names


def _cases(group: list[Placed]) -> Iterator[list[Placed]]:
    """Splits by what one side varies. What differs only between the sides leaves no choice, and is named later."""
    if parts := next(_splits(group), None):
        for part in parts:
            yield from _cases(part)
        return
    files = grouped(group, lambda each: (each.side, each.file)).values()
    for repeat in range(max(map(len, files), default=0)):
        yield [own[repeat] for own in files if repeat < len(own)]


def _splits(group: list[Placed]) -> Iterator[list[list[Placed]]]:
    sides, files = grouped(group, lambda each: each.side), grouped(group, lambda each: (each.side, each.file))

    def varies(value: Callable[[Placed], Hashable], among: Iterable[list[Placed]]) -> list[bool]:
        return [len(set(map(value, own)) - {None}) > 1 for own in among]

    def by(keys: Iterable[str], among: Iterable[list[Placed]]) -> Iterator[list[list[Placed]]]:
        for asked in (partial(_asked, key) for key in keys):
            if any(varies(asked, among)):
                yield list(grouped(group, asked).values())

    yield from by([*_workload_keys([each.result for each in group]), "model"], sides.values())
    for key in LENGTHS:
        band = _bands(group, key)
        if all(varies(band, sides.values())) or any(varies(band, files.values())):
            parts = grouped((each for each in group if band(each) is not None), band).values()
            for each in (each for each in group if band(each) is None):
                _lacking(each, parts).append(each)
            yield [sorted(part, key=group.index) for part in parts]
    # Only within a file: files of one side that differ in setup are likelier a slip than a sweep.
    yield from by(_keys(each.result.settings.setup for each in group), files.values())


def _asked(key: str, each: Placed) -> str | None:
    return (each.result.sweep_step if key == "request_rate" else None) or _value(each.result, key)


def _bands(group: list[Placed], key: str) -> Callable[[Placed], int | None]:
    lengths = sorted(filter(None, (getattr(each.result.summary, key) for each in group)))
    starts = [longer for shorter, longer in pairwise(lengths) if longer > _OTHER_LENGTH * shorter]

    def band(each: Placed) -> int | None:
        length = getattr(each.result.summary, key)
        return sum(length >= start for start in starts) if length else None

    return band


def _lacking(failed: Placed, parts: Iterable[list[Placed]]) -> list[Placed]:
    """A result in which nothing succeeded has no lengths. It is the one that its file, or else its side, lacks."""

    def held(part: list[Placed]) -> tuple[int, int]:
        files = [each.file for each in part if each.side == failed.side]
        return files.count(failed.file), len(files)

    return min(parts, key=held)


@dataclass(frozen=True)
class Differences:
    texts: list[str]  # each setting that differs, with its values
    obstacle: str | None

    @classmethod
    def of(cls, base: list[Imported], pr: list[Imported]) -> Self:
        if not (base and pr):
            return cls([], None)
        both = base + pr

        def values(key: str, side: list[Imported]) -> list[str]:
            return list(dict.fromkeys(filter(None, (_value(result, key) for result in side))))

        def shown(key: str, side: list[Imported]) -> str:
            return some(list(map(_short, values(key, side))), most=4) or "none"

        workload = [key for key in _workload_keys(both) if len(values(key, both)) > 1] + list(_unlike_outcomes(both))
        others = [key for key in ("model", *_keys(r.settings.every for r in both)) if len(values(key, both)) > 1]
        texts = [f"{key} ({shown(key, base)} → {shown(key, pr)})" for key in dict.fromkeys(workload + others)]
        setup = _keys(result.settings.setup for result in both)
        if workload:
            return cls(texts, f"not the same workload: {', '.join(sorted(workload))} differed")
        if len({result.device for result in both}) > 1:
            return cls(texts, "the runs come from different devices")
        timed = [repr(result.summary) for result in both if result.summary.ttft.median or result.summary.tpot.median]
        if len(set(timed)) < len(timed):  # as in a sweep's summary and in its own file
            return cls(texts, "a result appears twice")
        mixed = [key for key in setup if any(len(values(key, side)) > 1 for side in (base, pr))]
        return cls(texts, f"the results of one side differ in their settings: {', '.join(mixed)}" if mixed else None)


def _unlike_outcomes(results: list[Imported]) -> Iterator[str]:
    """What was asked for may be alike, or unknown, while the work that was done is not."""
    limits = {**dict.fromkeys(LENGTHS, 1 + SAME_LENGTH), "text_tokens": _OTHER_LENGTH}
    if any(result.summary.failed is None for result in results):
        limits["completed"] = 1  # the only sign of failures in such a file
    for key, most in limits.items():
        found = [value for result in results if (value := _outcomes(result)[key])]
        if found and max(found) > most * min(found):
            yield key


def _outcomes(result: Imported) -> dict[str, float | None]:
    summary = result.summary
    completed = summary.requests and summary.requests - (summary.failed or 0)
    return {key: getattr(summary, key) for key in LENGTHS} | {"text_tokens": result.text_tokens, "completed": completed}


def _workload_keys(results: list[Imported]) -> list[str]:
    return _keys([("concurrency", "request_rate"), *(result.settings.workload for result in results)])


def _keys(several: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(key for keys in several for key in keys))


def _short(value: str) -> str:
    return scrub(value)[:_LONGEST_VALUE]


def _value(result: Imported, key: str) -> str | None:
    """None where a file cannot tell. A setting that it does not list was not set, which is a value like any other."""
    if key == "model":
        return result.model or None
    if key in (outcomes := _outcomes(result)):
        return f"{outcomes[key]:g}" if outcomes[key] else None
    value = ({"concurrency": result.concurrency, "request_rate": result.request_rate} | result.settings.every).get(key)
    if isinstance(value, float):
        return f"{value:.12g}"
    return "none" if value is None else value if isinstance(value, str) and value else json.dumps(value)
