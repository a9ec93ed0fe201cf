"""Finds the files outside the sides' checkouts that a command's cases need."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from moebench.backends import EVERY_BACKEND
from moebench.errors import InputError
from moebench.host.cache import cache_folder
from moebench.privacy import is_secret
from moebench.results.store import RECORDS
from moebench.scenario.case import SideCase, local_path
from moebench.sides.side import Side
from moebench.specs import ServingSpec

LARGEST_SENT_BYTES = 2**33
SMALL_FILES, SMALL_BYTES = 1000, 2**24  # what a variable names is sent if it is this small, as tuned configs are
ENGINES = (*(name for info in EVERY_BACKEND for name in info.packages), "triton", "moebench")
_BESIDE_CODE = {
    *(".py", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".hip", ".h", ".hpp", ".inc", ".inl", ".jinja"),
    *(".so", ".ptx", ".cubin", ".fatbin", ".hsaco", ".co"),
    *(".json", ".jsonl", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".csv", ".tsv", ".txt", ".npy", ".npz", ".pkl"),
}


@dataclass
class Needs:
    sent: set[Path] = field(default_factory=set)
    expected: set[Path] = field(default_factory=set)  # too large to send: every node must have them, at these paths
    left_out: set[Path] = field(default_factory=set)  # folders beside the code that are too large to send on a guess
    _searched: set[tuple[Path, str | None]] = field(default_factory=set)

    def add_side(self, side: Side) -> None:
        self.sent |= {Path.cwd().resolve(), side.repository or side.root}
        if not side.repository:
            for name in ENGINES:
                self._add_code(side.root, name)
        for part in (part for value in side.variables.values() for part in value.split(os.pathsep) if part):
            path = Path(os.path.abspath(side.root / part))  # noqa: PTH100 - a link keeps its name
            if os.path.exists(path) and not path.is_relative_to(cache_folder()):  # noqa: PTH110 - it may be too long
                self._add_named(path)

    def add_case(self, case: SideCase, side: Side) -> None:
        self.sent |= {folder.resolve() for folder in case.folders.values()}
        self.sent |= {path for key, path in named_files(case).items() if key != "model"}
        self.expected |= {path for key, path in named_files(case).items() if key == "model"}
        if drafter := local_drafter(case):
            self.expected.add(drafter)
        for path in argument_files(case, side).values():
            self._add_named(path)
        if case.checkpoint and Path(case.checkpoint).is_absolute():
            self.expected.add(Path(case.checkpoint))
        source = side.backend_of(case).rpartition(":")[0]
        command = isinstance(case.spec, ServingSpec) and "{port}" in case.spec.server
        if (source or command) and not side.repository:
            self._add_code(side.root)
            self._add_code(side.root, source.partition(".")[0])  # a package needs no __init__.py
        if command:
            self._add_code(case.folders["server"].resolve())
        if source.endswith(".py") and Path(source).is_file() and not Path(source).is_relative_to(cache_folder()):
            self.sent.add(Path(source))
            if not (side.repository and Path(source).is_relative_to(side.repository)):  # else the rest is the side's
                self._add_code(next(up for up in Path(source).parents if not (up / "__init__.py").is_file()))

    def check_size(self) -> None:
        sizes = {path: path.stat().st_size for path in self.sent}
        if sum(sizes.values()) > LARGEST_SENT_BYTES:
            raise InputError(
                f"the code to send to the cluster is over {LARGEST_SENT_BYTES >> 30} GiB; its largest file is "
                f"{max(sizes, key=sizes.__getitem__)}. Run from a folder that holds only the kernel."
            )

    def _add_named(self, path: Path) -> None:
        """A program stays where it is installed: a copy of a compiler would not find its other parts."""
        files = _if_small(_files(path))
        if files is None or any(map(_is_program, files)):
            self.expected.add(path)
        else:
            self.sent |= {path, *files} if path.is_dir() else set(files)

    def _add_code(self, folder: Path, only: str | None = None) -> None:
        """What Python could import from the folder, and the sources and tables beside that."""
        if (folder, only) in self._searched:
            return
        self._searched.add((folder, only))
        for place in (place for place in (folder, folder / "src", folder / "python") if place.is_dir()):
            for entry in place.iterdir():
                if entry.is_dir() and (entry.name == only or (only is None and (entry / "__init__.py").is_file())):
                    self.sent.update(_files(entry))
                elif only is None and entry.name[0] != ".":
                    self._add_beside_code(entry)

    def _add_beside_code(self, entry: Path) -> None:
        files = list(islice(_files(entry), SMALL_FILES + 1))
        wanted = [f for f in files if f.suffix in _BESIDE_CODE and (f.suffix == ".py" or not is_secret(f.stem))]
        if entry.is_dir() and (len(files) > SMALL_FILES or _if_small(iter(wanted)) is None):
            self.left_out.add(entry)
        else:
            self.sent.update(wanted)


def named_files(case: SideCase) -> dict[str, Path]:
    """The keys whose value is a file of this machine, such as prompts; and a local model."""
    texts = {key: text for key, text in vars(case.spec).items() if key in case.folders and isinstance(text, str)}
    paths = {
        key: local_path(text, case.folders[key]) for key, text in texts.items() if key not in ("backend", "server")
    }
    return {key: path.resolve() for key, path in paths.items() if path and (path.is_file() or key == "model")}


def local_drafter(case: SideCase) -> Path | None:
    written = isinstance(case.spec, ServingSpec) and case.spec.speculative and case.spec.speculative.model
    path = written and local_path(written, case.folders["speculative"])
    return path.resolve() if path else None


def argument_files(case: SideCase, side: Side) -> dict[str, Path]:
    """The words of `server_args` that name a file outside the side's checkout. A server starts in the side's root."""
    words = case.spec.server_args if isinstance(case.spec, ServingSpec) else ()
    paths = {word: Path(os.path.normpath(side.root / word)) for word in words}
    return {word: path for word, path in paths.items() if os.path.isfile(path) and cache_folder() not in path.parents}  # noqa: PTH113


def _if_small(files: Iterator[Path]) -> list[Path] | None:
    first = list(islice(files, SMALL_FILES + 1))
    return first if len(first) <= SMALL_FILES and sum(file.stat().st_size for file in first) <= SMALL_BYTES else None


def _is_program(file: Path) -> bool:
    if ".so" in file.suffixes or not os.access(file, os.X_OK):
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _files(path: Path) -> Iterator[Path]:
    """Without hidden files, stored runs and virtual environments."""
    if path.is_file():
        yield path
    for parent, folders, names in os.walk(path):
        if RECORDS in names or "pyvenv.cfg" in names:
            folders[:] = names = []
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        yield from (file for name in names if name[0] != "." and (file := Path(parent, name)).is_file())
