"""Finds the files outside the sides' checkouts that a command's cases need."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from moebench.errors import InputError
from moebench.runner.cache import cache_folder
from moebench.runner.side import Side
from moebench.scenario.case import Case, local_path

LARGEST_SENT_BYTES = 2**33
SMALL_FILES, SMALL_BYTES = 1000, 2**24  # what a variable names is sent if it is this small, as tuned configs are
ENGINES = ("vllm", "sglang", "transformers", "triton", "moebench")
_BESIDE_CODE = {".py", ".sh", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".json", ".yaml", ".toml"}


@dataclass
class Needs:
    sent: set[Path] = field(default_factory=set)
    expected: set[Path] = field(default_factory=set)  # too large to send: every node must have them, at these paths
    _searched: set[tuple[Path, str | None]] = field(default_factory=set)

    def add_side(self, side: Side) -> None:
        self.sent |= {Path.cwd().resolve(), side.repository or side.root}
        if not side.repository:
            for name in ENGINES:
                self._add_code(side.root, name)
        for part in (part for value in side.variables.values() for part in value.split(os.pathsep) if part):
            path = Path(os.path.abspath(side.root / part))  # noqa: PTH100 - a link keeps its name
            if os.path.exists(path) and not path.is_relative_to(cache_folder()):  # noqa: PTH110 - it may be too long
                files = list(islice(_files(path), SMALL_FILES + 1))
                if len(files) <= SMALL_FILES and sum(file.stat().st_size for file in files) <= SMALL_BYTES:
                    self.sent |= {path, *files} if path.is_dir() else set(files)
                else:
                    self.expected.add(path)

    def add_case(self, case: Case, side: Side) -> None:
        self.sent |= {folder.resolve() for folder in case.folders.values()}
        self.sent |= {path for key, path in named_files(case).items() if key != "model"}
        self.expected |= {path for key, path in named_files(case).items() if key == "model"}
        if case.checkpoint and Path(case.checkpoint).is_absolute():
            self.expected.add(Path(case.checkpoint))
        source = side.backend(case.settings.get("backend") or "", case.folders.get("backend")).rpartition(":")[0]
        command = "{port}" in case.settings.get("server", "")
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

    def _add_code(self, folder: Path, only: str | None = None) -> None:
        """What Python could import from the folder: its scripts, the files beside them, and its packages."""
        if (folder, only) in self._searched:
            return
        self._searched.add((folder, only))
        for place in (place for place in (folder, folder / "src", folder / "python") if place.is_dir()):
            for entry in place.iterdir():
                if entry.is_dir() and (entry.name == only or (only is None and (entry / "__init__.py").is_file())):
                    self.sent.update(_files(entry))
                elif only is None and entry.suffix in _BESIDE_CODE and entry.is_file() and entry.name[0] != ".":
                    self.sent.add(entry)


def named_files(case: Case) -> dict[str, Path]:
    """The keys whose value is a file of this machine, such as prompts; and a local model."""
    texts = {key: text for key, text in case.settings.items() if key in case.folders and isinstance(text, str)}
    paths = {
        key: local_path(text, case.folders[key]) for key, text in texts.items() if key not in ("backend", "server")
    }
    return {key: path.resolve() for key, path in paths.items() if path and (path.is_file() or key == "model")}


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        yield from (file for name in names if name[0] != "." and (file := Path(parent, name)).is_file())
