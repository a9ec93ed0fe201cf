"""A run is a folder: `run.json`, written once, and `records.jsonl`, only ever appended to."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from moebench.errors import InputError, JobError
from moebench.files import read_json, write_whole
from moebench.results.records import FORMAT_VERSION, Header, Record

HEADER, RECORDS = "run.json", "records.jsonl"
DEFAULT_PARENT = Path("results")


@dataclass
class Run:
    header: Header
    records: dict[str, list[Record]] = field(default_factory=dict)  # by case, in the order written

    def add(self, record: Record) -> None:
        self.records.setdefault(record.case, []).append(record)


class Recorder:
    """Appends to a run. A record is on disk when `append` returns."""

    def __init__(self, run: Run, file: BinaryIO, folder: Path) -> None:
        self.run, self._file, self._folder = run, file, folder

    def append(self, record: Record) -> None:
        line = memoryview(record.model_dump_json(exclude_defaults=True).encode() + b"\n")
        try:
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise JobError(
                f"cannot write to {self._folder}: {error.strerror}. Earlier records are safe: make room, then --resume."
            ) from None
        self.run.add(record)


def is_run(folder: Path) -> bool:
    return (folder / HEADER).is_file()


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
        raise InputError(f"{folder} is not a stored run: it has no {HEADER}. `moebench list` shows the stored runs.")
    content = read_json(folder / HEADER, limit_mib=1024)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format {version}, from moebench {content.get('moebench')}; "
            f"this version reads up to format {FORMAT_VERSION}. Upgrade moebench."
        )
    try:
        return Header.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{folder / HEADER} is damaged: {_first_problem(error)}. Restore it from a copy.") from None


def read_run(folder: Path) -> Run:
    return _read(folder)[0]


@contextmanager
def recording(folder: Path, header: Header) -> Iterator[Recorder]:
    """Starts a run in the folder, or continues the one that is there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / RECORDS).open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Name another folder with --out.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another moebench is writing to {folder}. Wait for it, or use another --out.") from None
        if not is_run(folder):
            if file.seek(0, os.SEEK_END):
                raise InputError(f"{folder} holds {RECORDS} but no {HEADER}. Restore it, or use another --out.")
            write_whole(folder / HEADER, header.model_dump_json(indent=1) + "\n")
        run, whole_bytes = _read(folder)
        file.truncate(whole_bytes)
        if whole_bytes and os.pread(file.fileno(), 1, whole_bytes - 1) != b"\n":
            file.write(b"\n")
        yield Recorder(run, file, folder)


def _read(folder: Path) -> tuple[Run, int]:
    """The run, and the length of its whole records. A last line that was cut short is left out."""
    run, whole_bytes = Run(read_header(folder)), 0
    if not (folder / RECORDS).exists():
        return run, 0
    with (folder / RECORDS).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.removeprefix(b"\xef\xbb\xbf").strip():
                    run.add(Record.model_validate_json(text))
            except ValidationError as error:
                if not line.endswith(b"\n"):
                    break
                raise InputError(
                    f"{folder / RECORDS}:{number}: damaged record: {_first_problem(error)}. "
                    "Delete that line; --resume measures it again."
                ) from None
            whole_bytes += len(line)
    return run, whole_bytes


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"])))
