"""Proves what ran: the modules, binaries and data files that this process loaded, and its autotuners' choices."""

import os
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from moebench.backends import locate
from moebench.backends.tuned import content_hash

HARNESS = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_NOT_CODE_UNDER_TEST = ("sitecustomize", "_remote_module_", "torch._inductor.")  # the last two write temporary files
_LARGEST_DATA_FILE = 2**26


class Provenance:
    """Each report holds what is new since the last.

    Files are hashed if they belong to the backend's own packages or to no installed one. Other installed packages
    are known by their versions.
    """

    def __init__(self, packages: set[str], repository: str | None = None) -> None:
        self._packages = packages
        self._root, self._repository = Path.cwd(), {Path(repository)} if repository else set()
        # Triton and Inductor import what they generate. That follows from the other files, and holds its own path.
        folders = (os.environ.get("TRITON_CACHE_DIR", "~/.triton"), os.environ.get("TORCHINDUCTOR_CACHE_DIR"))
        self._generated = {Path(os.path.expanduser(folder)).resolve() for folder in folders if folder}  # noqa: PTH111
        self._seen_modules: set[str] = set()
        self._seen_files: set[Path] = set()
        self._opened: set[str] = set()
        self._opened_library = False
        self._executed: set[str] = set()  # runpy and a loader's exec_module leave nothing in sys.modules
        self.reference_files: set[str | None] = set()  # files that the harness executes, alike on all sides
        sys.addaudithook(self._note_open)

    def report(self) -> dict[str, dict[str, str]]:
        modules_before = len(self._seen_modules)
        code, packages = self._new_modules()
        folders = {self._root, *self._package_folders()}
        places = folders | self._repository  # a path in the code, or a library path, can lead to the user's own tree
        executed, self._executed = [Path(name).resolve() for name in self._executed - self.reference_files], set()
        code += [file for file in executed if _under(file, places) and self._is_own(file)]
        if self._opened_library or len(self._seen_modules) > modules_before:
            code += [file for file in _mapped_libraries() if _under(file, places) and self._is_own(file)]
        self._opened_library = False
        opened, self._opened = [Path(name).resolve() for name in self._opened], set()
        data = [file for file in opened if _under(file, folders) and self._is_own(file) and _is_data(file)]
        return {"code": self._hashes(code), "data": self._hashes(data), "packages": packages}

    def _note_open(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            self._opened.add(str(arguments[0]))
        elif event == "exec" and (name := getattr(arguments[0], "co_filename", "")).endswith(".py"):
            self._executed.add(name)
        elif event == "ctypes.dlopen":
            self._opened_library = True

    def _new_modules(self) -> tuple[list[Path], dict[str, str]]:
        files, packages = [], {}
        for name in sys.modules.keys() - self._seen_modules:
            self._seen_modules.add(name)
            members = _members(name)
            if not isinstance(members.get("__file__"), str):
                continue
            self._executed.discard(members["__file__"])
            file, top = Path(members["__file__"]).resolve(), name.partition(".")[0]
            if top in ("moebench", "__main__", "__mp_main__"):
                files += [file] if name.startswith("moebench.kernels") else []
            elif _under(file, self._generated) or name.startswith(_NOT_CODE_UNDER_TEST):
                continue
            elif top in self._packages or not _is_installed(file.parent):
                files.append(file)
            elif name == top and top not in sys.stdlib_module_names and isinstance(members.get("__version__"), str):
                packages[top] = str(members["__version__"])
        return files, packages

    def _package_folders(self) -> list[Path]:
        return [Path(folder).resolve() for name in self._packages for folder in _members(name).get("__path__", ())]

    def _is_own(self, file: Path) -> bool:
        """A virtual environment may lie inside the checkout, and so may the harness."""
        return not _under(file, {HARNESS, *self._generated}) and (
            not _is_installed(file.parent) or _under(file, set(self._package_folders()))
        )

    def _hashes(self, files: list[Path]) -> dict[str, str]:
        hashes = {}
        for file in set(files) - self._seen_files:
            self._seen_files.add(file)
            with suppress(OSError):  # generated modules name files that do not exist
                hashes[str(file)] = content_hash(file)
        return hashes


def watch_backend(backend: str, repository: str | None, changed: Collection[str] = ()) -> Provenance:
    """Call it before the backend is imported. `changed` names the packages that a PR touches."""
    own = {*changed, *([backend.partition(":")[0].partition(".")[0]] if ":" in backend else ())}
    return Provenance({*locate(backend)[0].packages, *own} - {"torch", "triton", "moebench"}, repository)


def use_own_neighbours(backend: str, repository: str | None) -> None:
    """A kernel file may be borrowed from the user's tree, but the modules beside it are this side's own."""
    if repository and (file := Path(backend.rpartition(":")[0])).is_relative_to(repository):
        sys.path.append(str(Path.cwd() / file.parent.relative_to(repository)))


class AutotunerWatch:
    """Notes the config that each Triton autotuner launches with, whether it searched or remembered."""

    def __init__(self) -> None:
        self.choices: dict[str, str] = {}

    def __enter__(self) -> "AutotunerWatch":
        self._class = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
        if self._class is not None:
            self._run = self._class.run

            def run(tuner: Any, *arguments: Any, **options: Any) -> Any:
                result = self._run(tuner, *arguments, **options)
                name, config = tuner.base_fn.__name__, str(tuner.best_config)
                if config not in self.choices.setdefault(name, config):
                    self.choices[name] += f" | {config}"
                return result

            self._class.run = run
        return self

    def __exit__(self, *_: object) -> None:
        if self._class is not None:
            self._class.run = self._run


def _members(module: str) -> dict[str, Any]:
    """Without attribute access, which makes lazy modules import things."""
    try:
        return dict(object.__getattribute__(sys.modules[module], "__dict__"))
    except (KeyError, AttributeError):
        return {}


def _under(file: Path, folders: set[Path]) -> bool:
    return any(file.is_relative_to(folder) for folder in folders)


@cache
def _is_installed(folder: Path) -> bool:
    """Whether it lies in the standard library or in a folder that pip installs to."""
    if folder == _STANDARD_LIBRARY or folder.name in ("site-packages", "dist-packages"):
        return True
    if folder == Path.cwd() or folder == folder.parent:
        return False
    return (str(folder) in sys.path and any(folder.glob("*.dist-info"))) or _is_installed(folder.parent)


def _is_data(file: Path) -> bool:
    if file.suffix in (".py", ".pyc") or any(part.endswith((".egg-info", ".dist-info")) for part in file.parts):
        return False
    return file.is_file() and file.stat().st_size <= _LARGEST_DATA_FILE


def _mapped_libraries() -> set[Path]:
    """Covers extensions that were loaded without an import, as `torch.ops.load_library` does."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return {Path(name) for name in {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}}
