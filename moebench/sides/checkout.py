"""A side's cached copy of the repository, with the built files that it needs to run."""

import filecmp
import os
import re
import shlex
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from moebench.backends import BACKENDS
from moebench.common import some
from moebench.errors import InputError, JobError
from moebench.host.cache import cached, digest
from moebench.host.process import ManagedProcess
from moebench.sides.git import Snapshot
from moebench.sides.libraries import link_sources, without_stale

_NATIVE_SUFFIXES = {
    *(".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".rs", ".pyx", ".pxd", ".ptx", ".s"),
    *(".h", ".hh", ".hpp", ".cuh", ".inc", ".inl", ".cmake"),
}
_NATIVE_NAMES = {"CMakeLists.txt", "Makefile", "meson.build", "setup.py", "Cargo.toml", "Cargo.lock"}
_BINARY = re.compile(r".*\.(so(\.\d+)*|a|pyd|dylib|cubin|fatbin|hsaco|co)")
_NEVER_BUILT = {".py", ".pyi", ".ipynb", ".json", ".yaml", ".yml", ".md", ".rst", ".png", ".jpg", ".svg"}


def native_sources(snapshot: Snapshot) -> dict[str, str]:
    def is_native(path: PurePosixPath) -> bool:  # csrc also holds the scripts that generate kernels
        return path.suffix.lower() in _NATIVE_SUFFIXES or path.name in _NATIVE_NAMES or "csrc" in path.parts

    return {path: content for path, content in snapshot.files.items() if is_native(PurePosixPath(path))}


def jit_folders(snapshot: Snapshot) -> tuple[str, ...]:
    own = (info for info in BACKENDS.values() if info.checkout_marker in snapshot.files)
    return tuple(folder for info in own for folder in info.jit_folders)


def built_sources(snapshot: Snapshot) -> dict[str, str]:
    """The native sources that only a build compiles."""
    folders = jit_folders(snapshot)
    return {path: content for path, content in native_sources(snapshot).items() if not path.startswith(folders)}


def build_inputs(snapshot: Snapshot) -> dict[str, str]:
    """A build may read templates and settings of any name, so only Python, data and prose are taken to be unread."""
    others = {path: content for path, content in snapshot.files.items() if Path(path).suffix not in _NEVER_BUILT}
    folders = jit_folders(snapshot)
    return {path: content for path, content in others.items() if not path.startswith(folders)} | built_sources(snapshot)


@dataclass(frozen=True)
class Checkouts:
    """Makes the checkouts of one command."""

    working: Snapshot  # the user's own tree, to which the ignored built files belong
    build: str | None
    exit_stack: ExitStack
    say: Callable[[str], None]

    def make(self, side: str, snapshot: Snapshot, python: str, environment: dict[str, str]) -> Path:
        built = self._build(side, snapshot, python, environment) if self.build else self._reuse(side, snapshot)

        def fill(folder: Path) -> None:
            snapshot.export(folder)
            link_sources(snapshot, folder)
            for path in without_stale(snapshot, list(_files_under(built))):
                target = folder / path
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.hardlink_to(built / path)

        return cached("checkouts", f"{side}-{digest(snapshot.tree, snapshot.files, built.name)}", fill, self.exit_stack)

    def _reuse(self, side: str, snapshot: Snapshot) -> Path:
        root, files = self.working.repository.root, self._ignored_built_files
        ours, theirs = built_sources(self.working), built_sources(snapshot)
        changed = sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))
        binaries = [path for path in files if _BINARY.fullmatch(path)]
        if changed and binaries:
            raise InputError(
                f"native sources of the {side} side differ from your working tree ({some(changed, 3)}), so its built "
                f"files ({some(binaries, 3)}) do not belong to that side. Say how to build a side, such as "
                "--build 'python setup.py build_ext --inplace'; each build is cached."
            )

        def fill(folder: Path) -> None:
            for path in files:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(root / path, folder / path)

        stamps = [(path, (status := (root / path).stat()).st_size, status.st_mtime_ns) for path in files]
        return cached("built", digest(root, stamps), fill, self.exit_stack)

    @cached_property
    def _ignored_built_files(self) -> list[str]:
        """What git ignores inside a Python package or as package metadata, and binaries beside tracked files."""
        root = self.working.repository.root
        inits = (PurePosixPath(path) for path in self.working.files if path.endswith("/__init__.py"))
        packages = {path.parent for path in inits}
        found: list[str] = []
        for listed in self.working.repository.ignored():
            path = PurePosixPath(listed)
            if packages.intersection(path.parents) or path.suffix == ".egg-info" or _BINARY.fullmatch(listed):
                found += [f"{path}/{inner}" for inner in _files_under(root / path)] if listed[-1] == "/" else [listed]
        found = without_stale(self.working, found)
        return sorted({path for path in found if (root / path).is_file() and not path.endswith(".pyc")})

    def _build(self, side: str, snapshot: Snapshot, python: str, environment: dict[str, str]) -> Path:
        command = self.build or ""

        def fill(folder: Path) -> None:
            self.say(f"Building the {side} side: {command}")
            snapshot.export(folder)
            before = _contents(folder, snapshot)
            # The copy has no history, from which setuptools_scm would take the version.
            version = {"SETUPTOOLS_SCM_PRETEND_VERSION": self.working.repository.last_version()}
            _run_build(side, command, folder, version | environment)
            if edited := sorted(path for path, _ in before.items() - _contents(folder, snapshot).items()):
                raise InputError(
                    f"--build changed files that git tracks ({some(edited, 3)}), and only its new files can be cached. "
                    "Commit that change, or have git ignore those files."
                )
            for path in snapshot.files:  # what is left is the build's own output, for any side with these sources
                with suppress(OSError):
                    (folder / path).unlink()

        try:
            scripts = [snapshot.files.get(word.removeprefix("./")) for word in shlex.split(command)]
        except ValueError as error:
            raise InputError(f"--build {command}: {error}. Check its quotes.") from None
        own_variables = sorted(environment.items() - os.environ.items())
        key = digest(
            self.working.repository.root,
            sorted(build_inputs(snapshot).items()),
            command,
            scripts,
            python,
            own_variables,
        )
        return cached("built", key, fill, self.exit_stack)


def same_binaries(one: Path, other: Path) -> bool:
    """False if either checkout has none."""
    first, second = ({path for path in _files_under(root) if _BINARY.fullmatch(path)} for root in (one, other))
    return bool(first) and first == second and all(filecmp.cmp(one / p, other / p, shallow=False) for p in first)


def _run_build(side: str, command: str, folder: Path, environment: dict[str, str]) -> None:
    build = ManagedProcess(["/bin/sh", "-c", command], folder, environment)
    try:
        status = build.exit_status(None)
    finally:
        build.stop()
    if status:
        tail = build.log_tail()[-3000:].strip()
        raise JobError(f"--build failed on the {side} side with status {status}. It ended with:\n{tail}")


def _contents(folder: Path, snapshot: Snapshot) -> dict[str, int]:
    return {path: zlib.crc32((folder / path).read_bytes()) for path in snapshot.files if (folder / path).is_file()}


def _files_under(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
        yield from (str(Path(parent, name).relative_to(folder)) for name in names if Path(parent, name).is_file())
