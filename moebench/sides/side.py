"""A side: the code, interpreter and environment that one column of a result was measured with."""

import os
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from moebench.backends import EVERY_BACKEND
from moebench.errors import InputError
from moebench.files import user_path
from moebench.host.cache import digest, reserved_folder
from moebench.results.records import BASE, SideRecord
from moebench.scenario.case import SideCase

HARNESS = Path(__file__).resolve().parents[1]
_AITER_CACHE = "AITER_JIT_DIR"


@dataclass(frozen=True)
class Side:
    record: SideRecord
    python: str
    root: Path  # the worker's folder, first on its path
    variables: dict[str, str] = field(default_factory=dict)  # on top of the controller's own
    repository: Path | None = None  # the user's checkout, when `root` is a copy of it
    foreign: tuple[Path, ...] = ()  # checkouts of the other sides
    caches: Path | None = None
    harness: Path = HARNESS
    own_natives: bool = False  # its native sources are not those that the user's binaries were built from
    changed_packages: tuple[str, ...] = ()  # that the PR touches; their files are hashed wherever they come from
    mirror: Path | None = None  # on a cluster's node: the folder that stands for the controller's "/"
    former_paths: dict[str, str] = field(default_factory=dict)  # of the base: its paths of files that the PR renames

    @property
    def name(self) -> str:
        return self.record.name

    def for_replicate(self, number: int) -> "Side":
        """An autotuner's choice is a draw. In a cache that all replicates shared, its luck would become a bias."""
        names = (name for info in EVERY_BACKEND for name in info.autotuned_variables if name in self.variables)
        ours = [name for name in names if Path(self.variables[name]).parent == self.caches]  # not one the user named
        return replace(self, variables=self.variables | {name: f"{self.variables[name]}-{number}" for name in ours})

    def own(self, path: Path) -> Path | None:
        """This side's copy of a path in the user's repository."""
        inside = self.repository and path.is_relative_to(self.repository)
        return self.root / path.relative_to(self.repository) if self.repository and inside else None

    def at_home(self, path: Path) -> Path:
        """The path on the controller's machine, if it is one of a node's mirror."""
        return "/" / path.relative_to(self.mirror) if self.mirror and path.is_relative_to(self.mirror) else path

    def backend_of(self, case: SideCase) -> str:
        """With the side's own copy of a kernel file."""
        written, folder = case.spec.backend or "", case.folders.get("backend")
        source, _, name = written.rpartition(":")
        if not source.endswith(".py"):
            return written
        path = user_path(source)
        here, beside = (start.resolve() / path for start in (Path.cwd(), folder or Path.cwd()))
        copies = [*self._copies(here), None if path.is_absolute() else self.root / path, *self._copies(beside)]
        renamed = {self.root / new: self.root / old for new, old in self.former_paths.items()}
        if found := next((own for file in copies if file and (own := renamed.get(file, file)).is_file()), None):
            return f"{found}:{name}"
        # The base may borrow an adapter that the PR adds. A PR that removes the base's kernel has none.
        for lost in (file for file in copies if file and self.name != BASE):
            if any((root / lost.relative_to(self.root)).is_file() for root in self.foreign):
                return f"{lost}:{name}"
        return next((f"{file.resolve()}:{name}" for file in (beside, here) if file.is_file()), written)

    def _copies(self, path: Path) -> list[Path | None]:
        """A link leads where it does on this side, and only then where it does in the user's tree."""
        own = self.own(Path(os.path.normpath(path)))
        target = own and own.resolve()
        if target and not target.is_relative_to(self.root):
            target = self.own(target) or own
        return [target, self.own(path.resolve())]


def find_interpreter(option: str, given: str | None) -> str:
    """Links are not followed: a virtual environment's python is one."""
    if given is None:
        return sys.executable
    path = user_path(given)
    found = shutil.which(str(path / "bin" / "python") if path.is_dir() else os.path.expanduser(given))  # noqa: PTH111
    if found is None:
        raise InputError(f"{option} {given}: no such interpreter. Give a python executable or a virtual environment.")
    return str(Path(found).absolute())


def process_environment(python: str, variables: dict[str, str]) -> dict[str, str]:
    inherited = dict(os.environ)
    inherited["PATH"] = os.pathsep.join([str(Path(python).parent), inherited.get("PATH", os.defpath)])
    if inherited.get("PYTHONPATH"):  # workers start in another folder
        entries = inherited["PYTHONPATH"].split(os.pathsep)
        inherited["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in entries)
    return inherited | variables


def own_caches(side: str, place: Path, python: str, per_checkout: Path, exit_stack: ExitStack) -> dict[str, str]:
    """Most caches are keyed by version or path. Triton's is keyed by content, so a side keeps it across edits."""
    variables = {name: str(per_checkout / name.lower()) for info in EVERY_BACKEND for name in info.cache_variables}
    if not _may_differ_in_aiter(place):
        del variables[_AITER_CACHE]
    return variables | {
        "SGLANG_DG_CACHE_DIR": variables["DG_JIT_CACHE_DIR"],  # SGLang overwrites DeepGEMM's variable with its own
        "TRITON_CACHE_DIR": str(reserved_folder("triton", f"{side}-{digest(place, python)}", exit_stack)),
        # A remembered winner would hide the autotuner's own variance from the replicates.
        "TRITON_CACHE_AUTOTUNING": "0",
    }


def _may_differ_in_aiter(place: Path) -> bool:
    """Given a folder, AITER ignores its prebuilt modules. Without one, each installation keeps its own apart."""
    in_repository = any(any(place.glob(f"{'*/' * depth}aiter/jit/core.py")) for depth in range(3))
    return in_repository or _AITER_CACHE in os.environ  # two installations would share the folder that they inherit


def sources_in(folder: Path) -> list[Path]:
    """What decides how a part of moebench behaves: its code, and the kernels' tuned tables."""
    return sorted([*folder.rglob("*.py"), *folder.rglob("*.json")])
