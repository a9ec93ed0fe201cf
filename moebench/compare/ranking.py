"""Backends by their speed over `triton` in the same run. That holds across runs, where times themselves do not."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from moebench.common import grouped, some
from moebench.compare.document import Document, Row
from moebench.compare.findings import run_headline
from moebench.compare.interval import geometric_mean
from moebench.compare.kernel_rows import CASE_KEYS
from moebench.errors import InputError
from moebench.formats.variants import CONSTANTS
from moebench.specs import BLOCK_KEYS

ANCHOR = "triton"
MOST_DRIFT = 0.05  # of the anchor's time between runs, before a warning
_OF_BACKEND = ("backend", "producer", "scale_shape")
_WORK_KEYS = (*(key for key in CASE_KEYS if key not in _OF_BACKEND), *CONSTANTS, "scope", *BLOCK_KEYS)
METHOD = (
    "A speed is triton's time over the backend's, both from one run. The mean is geometric, over the batch sizes "
    "that all of a table's backends ran. Each time comes from one process and has no interval: settle a close pair "
    "with `moebench ab --base-set backend=A --pr-set backend=B`."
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
    backends = {frozenset(row["backend"] for row in own.rows if _ran(row)) for own in documents}
    if len(backends) < 2 or not set(anchors[0]).intersection(*anchors):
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
    warnings = [*(warning for own in documents for warning in own.warnings), *_drifts(list(runs), anchors)]
    return replace(
        documents[0],
        headline=run_headline(rows),
        rows=rows,
        warnings=list(dict.fromkeys(warnings)),
        notes=[*dict.fromkeys(notes), METHOD],
        command="\n".join(f"({line})" if "&&" in line else line for own in documents if (line := own.command)),
        scenarios={name: text for own in documents for name, text in own.scenarios.items()},
        layers=list(dict.fromkeys(layer for own in documents for layer in own.layers)),
    )


def _ran(row: Row) -> bool:
    return row["status"] not in ("skipped", None)


def _work(row: Row) -> Hashable:
    return tuple(map(row.get, _WORK_KEYS))


def _anchor_times(rows: Sequence[Row]) -> dict[Hashable, float]:
    return {_work(row): row["time_us"] for row in rows if row.get("backend") == ANCHOR and row.get("time_us")}


def _software(name: str, run: Document) -> str:
    own = run.environment
    return f"{name} ran with torch {own and own.torch} and Triton {own and own.triton}."


def _drifts(names: list[str], anchors: list[dict[Hashable, float]]) -> Iterator[str]:
    first = anchors[0]
    for name, own in zip(names[1:], anchors[1:], strict=True):
        ratio = geometric_mean([own[work] / first[work] for work in own if work in first])
        if abs(ratio - 1) > MOST_DRIFT:
            yield (
                f"triton itself took {ratio:.2f} times as long in {name} as in {names[0]}. If its Triton or its code "
                "is the cause, and not the card, then that run's speeds are off by as much."
            )
