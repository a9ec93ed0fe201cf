"""Starts a worker under a side's own interpreter, where moebench is not installed: `python boot.py SETUP_JSON`.

The built-in server starts the same way, with its flags after the JSON. The package is loaded by path, so nothing else
from the controller's environment becomes importable.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this folder, whose modules could shadow those of the code under test

import faulthandler
import importlib.util
import json
import os
import signal
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


def _load_harness() -> None:
    folder = Path(__file__).resolve().parents[1]
    spec = importlib.util.spec_from_file_location("moebench", folder / "__init__.py")
    assert spec and spec.loader
    sys.modules["moebench"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["moebench"])


class _KernelsOfCheckout:
    """When the repository is moebench itself, its kernels are the code under test; the rest is the harness."""

    def __init__(self, root: Path) -> None:
        self.package = root / "moebench"

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [str(self.package)]) if name == "moebench.kernels" else None


def _prefer_checkout(root: Path, start: Path, repository: "str | None", first: "list[str]") -> None:
    """Puts the side's files ahead of installed ones, wherever an editable install points into the repository."""
    entries = [Path(entry).resolve() for entry in sys.path if entry]
    mirrored = [
        root / entry.relative_to(repository) for entry in entries if repository and entry.is_relative_to(repository)
    ]
    # Inside a package, a folder's modules would shadow top-level ones.
    folders = [
        folder
        for folder in (start, *mirrored, root, root / "src", root / "python")
        if not (folder / "__init__.py").exists()
    ]
    sys.path[:0] = [*first, *dict.fromkeys(str(folder) for folder in folders if folder.is_dir())]
    if (root / "moebench" / "kernels" / "__init__.py").is_file():
        sys.meta_path.insert(0, _KernelsOfCheckout(root))


def main() -> None:
    setup = json.loads(sys.argv.pop(1))
    is_worker = "requests" in setup
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    _load_harness()
    from moebench.worker.importing import without_collection

    # `serve` and `trace` get the user's Ctrl-C, and torch's import would turn an exception into another error.
    usual = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    with without_collection():
        program = importlib.import_module("moebench.worker.main" if is_worker else "moebench.engine.main")
    signal.signal(signal.SIGINT, usual)
    _prefer_checkout(Path.cwd(), Path(setup["start"]), setup["repository"], setup["first_on_path"])
    if is_worker:
        program.serve(setup["requests"], setup["replies"])
    else:
        program.main(setup["repository"])


if __name__ == "__main__":
    main()
