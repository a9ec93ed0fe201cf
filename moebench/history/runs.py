"""Finds the stored runs that a command names, and keeps of each only one number a metric."""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from moebench.common import counted
from moebench.compare.interval import geometric_mean
from moebench.compare.separate import StoredCase, cases_of
from moebench.errors import InputError
from moebench.privacy import scrub, scrub_paths
from moebench.report.sources import run_folder
from moebench.results import store
from moebench.results.records import Environment
from moebench.specs import identity

UNKNOWN_DEVICE = "an unknown device"  # behind a server that was given as a URL


class Row(NamedTuple):
    """What is followed from run to run."""

    case: str
    metric: str
    device: str
    keys: str  # a case that keeps its name but not its keys is another case


class Reading(NamedTuple):
    status: str
    value: float | None
    reason: str | None


@dataclass(frozen=True)
class RunSummary:
    name: str
    commit: str | None
    dirty: bool
    date: datetime  # of the commit, or else of the run
    created: datetime
    command: list[str]
    environment: Environment | None
    readings: dict[Row, Reading]
    unmeasured: int  # cases without a record
    version: str  # of moebench
    cpu: str | None = None
    folder: str | None = None  # where the command ran, if below the repository's root


class LeftOut(NamedTuple):
    run: str
    reason: str
    commit: str | None = None  # with its date, if the header still tells them
    date: datetime | None = None


def read_runs(patterns: Sequence[str]) -> tuple[list[RunSummary], list[LeftOut]]:
    folders = {folder.resolve(): folder for pattern in patterns for folder in _folders(pattern)}
    runs, left_out, rows = list[RunSummary](), list[LeftOut](), dict[Row, Row]()
    seen: dict[tuple[str | None, datetime], list[RunSummary]] = {}
    for folder in folders.values():
        name = scrub_paths(str(folder))
        try:
            run = _summary(name, store.read_run(folder), rows)
        except InputError as error:
            left_out.append(_left_out(name, folder, scrub(str(error))))
            continue
        alike = seen.setdefault((run.commit, run.created), [])
        # A copy would pass for a repeat without any noise.
        if original := next((other for other in alike if other.readings == run.readings), None):
            left_out.append(LeftOut(name, f"It is a copy of {original.name}."))
        else:
            alike.append(run)
            runs.append(run)
    if not runs:
        first = left_out[0]
        others = f" So is every other path, {len(left_out) - 1:,} in all." if len(left_out) > 1 else ""
        raise InputError(f"there is no run to make a history of. {first.run} is left out: {first.reason}{others}")
    return runs, left_out


def _left_out(name: str, folder: Path, reason: str) -> LeftOut:
    with suppress(InputError):
        header = store.read_header(folder)
        if not header.rule and (side := header.sides[0]).commit and side.commit_date:
            return LeftOut(name, reason, side.commit, _date(side.commit_date))
    return LeftOut(name, reason)


def _folders(pattern: str) -> Iterator[Path]:
    """A folder that is no run stands for the runs below it."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 - a pattern is no path
    matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH110, PTH207
    for folder in (
        Path(path) if matches and not Path(path).is_file() else run_folder(path) for path in matches or [pattern]
    ):
        names = () if store.is_run(folder) else (store.HEADER, store.RECORDS)
        yield from sorted({file.parent for name in names for file in folder.glob(f"**/{name}")}) or [folder]


def _summary(name: str, run: store.Run, rows: dict[Row, Row]) -> RunSummary:
    """`rows` lets a thousand runs share one copy of each."""
    header, side = run.header, run.header.sides[0]
    if header.rule:
        raise InputError("It compares two sides, and a history is made of runs of moebench run.")
    environment = header.environment or side.environment
    readings, unmeasured = {}, 0
    for case in cases_of(run):
        measured, keys = case.read(), _keys(case)
        if measured.outcome is None:
            unmeasured += 1
            continue
        for metric in measured.metrics:
            row = Row(case.name, metric, environment.device if environment else UNKNOWN_DEVICE, keys)
            values = list(measured.series(metric).values.values())
            value = values[0] if len(values) == 1 else geometric_mean(values) if values else None
            readings[rows.setdefault(row, row)] = Reading(measured.outcome.status, value, measured.outcome.reason)
    if not readings:
        raise InputError(f"It has no record of its {counted(unmeasured, 'case')}. Finish it with --resume.")
    created = _date(header.created)
    date = _date(side.commit_date) if side.commit and side.commit_date else created
    code = side.commit, side.dirty, date
    origin = header.moebench, header.cpu, header.folder
    return RunSummary(name, *code, created, header.command, environment, readings, unmeasured, *origin)


def _keys(case: StoredCase) -> str:
    """Another launch of a running server may well have another URL."""
    keys = identity(case.kind, case.keys)
    if str(keys.get("server")).startswith(("http://", "https://")):
        del keys["server"]
    return json.dumps(keys, sort_keys=True)


def _date(text: str) -> datetime:
    try:
        date = datetime.fromisoformat(text)
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(f"Its {store.HEADER} has the date '{text}', which is not in ISO 8601.") from None
