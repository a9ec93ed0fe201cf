"""Backends by their speed over `triton` in the same run. That holds across runs, where times themselves do not."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from moebench.common import counted, grouped, some
from moebench.compare.document import Document, Row
from moebench.compare.findings import run_headline
from moebench.compare.interval import geometric_mean
from moebench.compare.kernel_rows import CASE_KEYS
from moebench.errors import InputError
from moebench.formats.variants import CONSTANTS
from moebench.results.records import Environment
from moebench.specs import BLOCK_KEYS

ANCHOR = "triton"
MOST_DRIFT = 0.05  # of the anchor's times for one layer and format, between runs, before a warning
_VERSIONS = ("platform", "driver", "torch", "triton")
_OF_BACKEND = ("backend", "producer", "scale_shape")
_WORK_KEYS = (*(key for key in CASE_KEYS if key not in _OF_BACKEND), *CONSTANTS, "scope", *BLOCK_KEYS)
UNRANKED = (
    "To rank their backends, each run needs only kernel cases, and among them triton on the same layer, format and "
    "batch sizes."
)
METHOD = (
    "A speed is triton's time over the backend's, both from one run. The mean is geometric, over the batch sizes "
    "that all of a table's backends ran. Each time comes from one process and has no interval: settle a close pair "
    "with moebench ab --base-set backend=A --pr-set backend=B."
)


def with_speeds(rows: Sequence[Row]) -> list[Row]:
    """Of one run."""
    anchors = _anchor_times(rows)
    speeds = (anchors.get(_work(row), 0) / row["time_us"] if row.get("time_us") else 0 for row in rows)
    return [row | {"speed": speed or None} for row, speed in zip(rows, speeds, strict=True)]


def ranked(runs: dict[str, Document]) -> Document | None:
    """Kernel runs by their names, as one ranking. None unless they share a timed anchor, and differ in backends."""
    documents = list(runs.values())
    if any(own.is_comparison or any(row["kind"] != "kernel" for row in own.rows) for own in documents):
        return None
    anchors = [_anchor_times(own.rows) for own in documents]
    if not differ_in_backends(documents) or not set(anchors[0]).intersection(*anchors):
        return None
    devices = {own.environment.device if own.environment else "unknown": name for name, own in runs.items()}
    if len(devices) > 1:
        where = " and ".join(f"{name} ran on {device}" for device, name in devices.items())
        raise InputError(f"{where}, so their backends cannot be ranked together. Report each on its own.")
    every = [row | {"kind": "ranking", "run": name} for name, own in runs.items() for row in with_speeds(own.rows)]
    alike = grouped(every, lambda row: (_work(row), *map(row.get, _OF_BACKEND))).values()
    ran = [list(filter(_ran, same)) for same in alike]
    rows = [(own or same)[0] for own, same in zip(ran, alike, strict=True)]
    notes = [note for own in documents for note in own.notes] + [_software(*run) for run in runs.items()]
    if repeated := sorted({own[0]["backend"] for own in ran if len(own) > 1} - {ANCHOR}):
        notes.append(f"Several runs measured {some(repeated)}. The first of them counts.")
    code = {(side.commit, side.dirty) for own in documents for side in own.sides}
    return replace(
        documents[0],
        headline=run_headline(rows),
        rows=rows,
        environment=_shared_environment(documents),
        sides=documents[0].sides if len(code) == 1 else [],
        warnings=[*_warnings(runs), *_drifts(runs)],
        notes=[*dict.fromkeys(notes), METHOD],
        command="\n".join(f"({line})" if "&&" in line else line for own in documents if (line := own.command)),
        scenarios={name: text for own in documents for name, text in own.scenarios.items()},
        layers=list(dict.fromkeys(layer for own in documents for layer in own.layers)),
    )


def differ_in_backends(documents: Iterable[Document]) -> bool:
    return len({frozenset(row.get("backend") for row in own.rows if _ran(row)) for own in documents}) > 1


def _ran(row: Row) -> bool:
    return row["status"] not in ("skipped", None)


def _work(row: Row) -> Hashable:
    return tuple(map(row.get, _WORK_KEYS))


def _anchor_times(rows: Sequence[Row]) -> dict[Hashable, float]:
    return {_work(row): row["time_us"] for row in rows if row.get("backend") == ANCHOR and row.get("time_us")}


def _warnings(runs: dict[str, Document]) -> Iterator[str]:
    """Every run has triton, so a warning must name its run, unless it holds for all."""
    for text in dict.fromkeys(warning for own in runs.values() for warning in own.warnings):
        names = [name for name, own in runs.items() if text in own.warnings]
        yield text if len(names) == len(runs) else f"{', '.join(names)}: {text}"


def _software(name: str, run: Document) -> str:
    own = run.environment
    return f"{name} ran with torch {own and own.torch} and Triton {own and own.triton}."


def _shared_environment(documents: list[Document]) -> Environment | None:
    """Without what differs between the runs, such as their torch."""
    first, *others = (own.environment for own in documents)
    unlike = {key for own in others for key in _VERSIONS if getattr(own, key, None) != getattr(first, key, None)}
    return first and first.model_copy(update=dict.fromkeys(unlike, ""))


def _drifts(runs: dict[str, Document]) -> Iterator[str]:
    """Table by table: another Triton may compile one format much worse, which a mean over all would hide."""
    for (name, first), (other, second) in combinations(runs.items(), 2):
        old, new = _anchor_times(first.rows), _anchor_times(second.rows)
        both = (row for row in second.rows if row["backend"] == ANCHOR and _work(row) in old and _work(row) in new)
        tables = grouped(both, lambda row: _work(row | {"tokens": None})).values()
        ratios = [(geometric_mean([new[work] / old[work] for work in map(_work, rows)]), rows[0]) for rows in tables]
        if off := [pair for pair in ratios if abs(pair[0] - 1) > MOST_DRIFT]:
            ratio, row = max(off, key=lambda pair: abs(math.log(pair[0])))
            layer = " ".join(filter(None, [row.get("model"), row.get("format")]))
            more = f", and is over {MOST_DRIFT:.0%} off in {counted(len(off) - 1, 'more table')}" * (len(off) > 1)
            yield (
                f"triton itself took {ratio:.2f} times as long in {other} as in {name} for {layer}{more}. If its "
                "Triton or its code is the cause, and not the card, then that run's speeds there are off by as much."
            )
