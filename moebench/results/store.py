"""A run is a folder: `run.json`, with what was asked, and `records.jsonl`, only ever appended to."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import ValidationError

from moebench.common import some
from moebench.errors import InputError, JobError
from moebench.files import read_json, write_whole
from moebench.results import Stored
from moebench.results.lines import RecordLines, first_problem
from moebench.results.records import BASE, FORMAT_VERSION, ONLY, PR, Header, Record, without_retried

StoredT = TypeVar("StoredT", bound=Stored)
HEADER, RECORDS = "run.json", "records.jsonl"
DEFAULT_PARENT = Path("results")
_HEADER_MIB = 1024
_TYPED_KEYS: dict[str, dict[str, type]] = {  # of each kind of case; reports sort, group or reckon with these
    "kernel": {"tokens": int, "experts": int, "backend": str, "format": str},
    "serving": {"server": str, "routing": str, "concurrency": int, "requests": int, "speculative": dict},
}


@dataclass
class Run:
    header: Header
    records: Mapping[str, list[Record]] = field(default_factory=dict)  # by case, in the order written

    def add(self, record: Record) -> None:
        if not isinstance(self.records, dict):
            self.records = dict(self.records)
        self.records[record.case] = without_retried([*self.records.get(record.case, []), record])


class Recorder:
    """Appends to a run. A record is on disk when `append` returns."""

    def __init__(self, run: Run, file: BinaryIO) -> None:
        self.run, self._file = run, file

    def append(self, record: Record) -> None:
        append_line(self._file, record.model_dump_json(exclude_defaults=True), "records")
        self.run.add(record)

    def allow_more_time(self, resumed: Header) -> None:
        """A run resumed with a longer timeout takes that request, as its own would time out again."""
        header, now = self.run.header, {case.name: case.sides for case in resumed.cases}
        sides = [(keys, now[case.name][side]) for case in header.cases for side, keys in case.sides.items()]
        if longer := [(old, new) for old, new in sides if (new.get("timeout") or 0) > (old.get("timeout") or 0)]:
            for old, new in longer:
                old["timeout"] = new["timeout"]
            for key in ("command", "folder", "scenarios", "overrides"):
                setattr(header, key, getattr(resumed, key))
            _write_header(Path(self._file.name).parent, header)


def _write_header(folder: Path, header: Header) -> None:
    write_whole(folder / HEADER, header.model_dump_json(indent=1) + "\n")


def append_line(file: BinaryIO, text: str, what: str, sync: bool = True) -> None:
    rest = memoryview(text.encode() + b"\n")
    try:
        while rest:  # an unbuffered write may take only a part
            rest = rest[file.write(rest) :]
        if sync:
            os.fsync(file.fileno())
    except OSError as error:
        advice = f"Earlier {what} are safe: make room, then --resume."
        raise JobError(f"cannot write to {Path(file.name).parent}: {error.strerror}. {advice}") from None


def is_run(folder: Path) -> bool:
    return os.path.isfile(folder / HEADER)  # noqa: PTH113 - pathlib raises on a name that is too long


def stored_runs(parent: Path = DEFAULT_PARENT) -> list[Path]:
    return sorted(file.parent for file in parent.glob(f"*/{HEADER}"))


def new_folder(label: str) -> Path:
    """A fresh folder under `results/` that git ignores."""
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
    for attempt in count(1):
        folder = DEFAULT_PARENT / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
            (folder / ".gitignore").write_text("*\n")
            break
        except OSError as error:
            if not folder.is_dir() or not isinstance(error, FileExistsError):
                raise InputError(f"cannot create {folder}: {error.strerror}. Name another with --out.") from None
    return folder


def read_header(folder: Path) -> Header:
    if not is_run(folder):
        is_folder = os.path.isdir(folder)  # noqa: PTH112 - pathlib raises on a name that is too long
        inside = some([run.name for run in stored_runs(folder)]) if is_folder else ""
        remedy = f"Name one of the runs inside it: {inside}." if inside else "`moebench list` shows the stored runs."
        raise InputError(f"{folder} is not a stored run: it has no {HEADER}. {remedy}")
    header = read_versioned(folder / HEADER, Header, FORMAT_VERSION)
    if problem := next(_contradictions(header), None):
        raise InputError(f"{folder / HEADER} is damaged: {problem}. Restore it from a copy.")
    return header


def read_versioned(path: Path, model: type[StoredT], newest: int) -> StoredT:
    """The header of a run or of a tuning."""
    content = read_json(path, _HEADER_MIB)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > newest:
        maker = f"from moebench {content['moebench']}" if "moebench" in content else "tuned by a later moebench"
        limit = f"this version reads up to format {newest}"
        raise InputError(f"{path.parent} is in format {version}, {maker}; {limit}. Upgrade moebench.")
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {first_problem(error)}. Restore it from a copy.") from None


def read_run(folder: Path) -> Run:
    """Each look-up in its records parses them anew, and is where a damaged one may be refused."""
    return Run(*_read(folder))


@contextmanager
def appending_alone(folder: Path, name: str) -> Iterator[BinaryIO]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / name).open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Name another folder with --out.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another moebench is writing to {folder}. Wait for it, or use another --out.") from None
        yield file


@contextmanager
def recording(folder: Path, header: Header) -> Iterator[Recorder]:
    """Starts a run in the folder, or continues the one that is there."""
    with appending_alone(folder, RECORDS) as file:
        if not is_run(folder):
            if file.seek(0, os.SEEK_END):
                raise InputError(f"{folder} holds {RECORDS} but no {HEADER}. Restore it, or use another --out.")
            _write_header(folder, header)
        stored, lines = _read(folder)
        if lines.recoded:
            raise InputError(f"{folder / RECORDS} is no longer UTF-8, so nothing can be added. Save it as UTF-8.")
        run, whole_bytes = Run(stored, dict(lines)), lines.whole_bytes  # all is checked before anything is cut
        file.truncate(whole_bytes)
        if whole_bytes and os.pread(file.fileno(), 1, whole_bytes - 1) != b"\n":
            file.write(b"\n")
        yield Recorder(run, file)


def _read(folder: Path) -> tuple[Header, RecordLines]:
    header = read_header(folder)
    return header, RecordLines(folder / RECORDS, [case.name for case in header.cases])


def _contradictions(header: Header) -> Iterator[str]:
    """What an edit may leave behind, though each field has its type."""
    sides = [side.name for side in header.sides]
    if not ({BASE, PR} <= set(sides) if header.rule else sides == [ONLY] and not header.serving_rule):
        yield f"its sides ({', '.join(sides) or 'none'}) do not suit its rule"
    for rule in filter(None, (header.rule, header.serving_rule, *(header.rule_of(c) for c in header.cases if c.looks))):
        if not (min(rule.looks, default=0) >= 1 and 1e-9 < rule.alpha < 1 and rule.margin >= 0):
            yield "its rule is impossible"
    if (peak := header.roofline) and min(peak.bytes_per_second, peak.flops.get("16-bit", 0), *peak.flops.values()) <= 0:
        yield "its roofline lacks a rate"
    if len({case.name for case in header.cases}) < len(header.cases):
        yield "a case is given twice"
    for case in header.cases:
        if not case.sides.keys() & ({BASE, PR} if header.rule else {ONLY}):
            yield f"'{case.name}' is on no side"
        typed, nested = _TYPED_KEYS.get(case.kind, {}), (list, dict) if case.kind == "kernel" else ()
        for key, value in (item for keys in case.sides.values() for item in keys.items() if item[1] is not None):
            if type(value) is not typed.get(key, type(value)) or isinstance(value, nested):
                yield f"'{case.name}' has the {key} {value!r}"
