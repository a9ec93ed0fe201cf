"""The backends whose code is in a repository."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from moebench.backends import BACKENDS

_KERNEL = re.compile(rb"^(?:(?:def|class) +fused_moe\b|fused_moe *[:=])", re.MULTILINE)
_EXPORT = re.compile(rb"^[^#\n]*\w +as +fused_moe\b", re.MULTILINE)
_SOURCE_FOLDERS = ("", "src/", "python/")
_MOST_KERNEL_FILES = 4


def backends_in(root: Path, files: Collection[str], changed: Collection[str]) -> list[str]:
    """An engine with each of its kernels, or else the files that define `fused_moe`.

    Of those, every changed one counts. The others fill the room that is left, the nearest to a change first.
    """
    if registered := list(_registered(files)):
        return registered
    folders = {folder for path in changed for folder in PurePosixPath(path).parents}

    def remoteness(path: str) -> tuple[bool, int]:
        return path not in changed, -len(folders.intersection(PurePosixPath(path).parents))

    found = sorted(_kernel_files(root, files), key=remoteness)
    most = max(_MOST_KERNEL_FILES, sum(path in changed for path in found))
    return [f"{path}:fused_moe" for path in found[:most]]


def _registered(files: Collection[str]) -> Iterator[str]:
    for name, info in BACKENDS.items():
        packages = [*info.packages, *([f"moebench/{info.harness_folder}"] if info.harness_folder else [])]
        if any(f"{folder}{package}/__init__.py" in files for package in packages for folder in _SOURCE_FOLDERS):
            yield from (name, *(f"{name}-{variant}" for variant in info.variants))


def _kernel_files(root: Path, files: Collection[str]) -> Iterator[str]:
    for path in sorted(path for path in files if path.endswith(".py") and not is_test(path)):
        source = (root / path).read_bytes() if (root / path).is_file() else b""
        # Any other file that imports a kernel is a script or a caller, which a probe must not run.
        if _KERNEL.search(source) or (PurePosixPath(path).name == "__init__.py" and _EXPORT.search(source)):
            yield path


def is_test(path: str) -> bool:
    return PurePosixPath(path).name.startswith("test_") or "tests" in PurePosixPath(path).parts
