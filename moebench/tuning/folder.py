"""A tuning's folder: `tuning.json`, written once, `trials.jsonl`, only ever appended to, and the tables.

The comparison that follows is an ordinary run in the same folder.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter, ValidationError

from moebench.common import changes
from moebench.errors import InputError
from moebench.files import write_whole
from moebench.results import Stored, store
from moebench.results.records import Environment
from moebench.runner.resume import environment_changes
from moebench.tuning.entries import Entry

HEADER, JOURNAL, TABLES = "tuning.json", "trials.jsonl", "configs"
FORMAT_VERSION = 1
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)
_REPORTS = ("report.md", "report.html")


class TuningHeader(Stored):
    format_version: int = FORMAT_VERSION
    scenarios: list[str]
    overrides: list[str]
    from_scratch: bool
    targets: dict[str, str]  # name to a hash of its keys and sizes
    environment: Environment


def read_header(folder: Path) -> TuningHeader:
    return store.read_versioned(folder / HEADER, TuningHeader, FORMAT_VERSION)


class Journal:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.entries, self._file = _read_entries(path, file), file

    def add(self, entry: Entry) -> None:
        """The entry outlives this process once this returns."""
        store.append_line(self._file, entry.model_dump_json(), "trials", sync=False)
        self.entries.append(entry)

    def of(self, target: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.target == target]


@contextmanager
def open_journal(folder: Path, header: TuningHeader) -> Iterator[Journal]:
    """Starts a tuning in the folder, or continues the one that is there."""
    with store.appending_alone(folder, JOURNAL) as file:
        if (folder / HEADER).exists():
            _check_resumable(folder, read_header(folder), header)
        else:
            write_whole(folder / HEADER, header.model_dump_json(indent=1) + "\n")
        if not (folder / ".gitignore").exists():  # or a resumed comparison would take these for a change of the code
            write_whole(folder / ".gitignore", f"/.gitignore\n/{HEADER}\n/{JOURNAL}\n/{TABLES}/\n/earlier-*/\n")
        yield Journal(folder / JOURNAL, file)


def is_comparing(folder: Path) -> bool:
    """Whether the comparison has begun, and was cut off before its report."""
    return store.is_run(folder) and not (folder / _REPORTS[0]).exists()


def write_tables(folder: Path, texts: Mapping[str, str]) -> Path | None:
    """Moves aside whatever they would overwrite or outdate, and returns the folder that then holds it."""
    files = {folder / TABLES / name: text for name, text in texts.items()}
    changed = [file for file, text in files.items() if not file.exists() or file.read_bytes() != text.encode()]
    outdated = [*changed, *(folder / name for name in _REPORTS if changed or not store.is_run(folder))]
    if changed and store.is_run(folder):
        outdated += [folder / store.HEADER, folder / store.RECORDS, *folder.glob("*.png"), *folder.glob("*.svg")]
    kept = None
    if present := [file for file in outdated if file.exists()]:
        kept = next(place for number in count(1) if not (place := folder / f"earlier-{number}").exists())
        for file in present:
            (kept / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(kept / file.relative_to(folder))
    for file in changed:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, files[file])
    return kept


def _check_resumable(folder: Path, stored: TuningHeader, now: TuningHeader) -> None:
    differences = [f"the cases of {name} changed" for name, *_ in changes(stored.targets, now.targets)]
    differences += environment_changes("of the search", stored.environment, now.environment)
    if stored.from_scratch != now.from_scratch:
        differences.append(f"it began {'with' if stored.from_scratch else 'without'} --from-scratch")
    if differences:
        raise InputError(
            f"cannot resume {folder}: {'; '.join(differences[:3])}. "
            "Repeat the first command with --resume, or start again without --resume."
        )


def _read_entries(path: Path, file: BinaryIO) -> list[Entry]:
    """A last line that was cut short is dropped."""
    entries, whole_bytes = [], 0
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if not line.endswith(b"\n"):
            break
        try:
            entries += [_ENTRY.validate_json(line)] if line.strip() else []
        except ValidationError:
            raise InputError(f"{path}:{number}: damaged entry. Delete that line; --resume measures it again.") from None
        whole_bytes += len(line)
    file.truncate(whole_bytes)
    return entries
