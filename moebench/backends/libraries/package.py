"""A library as it is installed: whether it is there, what its errors may mean, and the sources that it compiles."""

import fcntl
import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from moebench.backends import BACKENDS

_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
_OTHER_PROJECTS = ("cute", "cutlass")  # hundreds of headers, which a library only vendors


class Package:
    def __init__(self, backend: str) -> None:
        """Skips the case if the library is missing. Nothing is imported yet."""
        info = BACKENDS[backend]
        assert info.library and info.checkout_marker
        self.facts, self._name = info.library, info.packages[0]
        spec = find_spec(self._name)
        self.folder = Path(spec.origin).parent if spec and spec.origin else Path()
        # Unrelated projects have taken some of these names.
        if not (spec and spec.origin and (self.folder.parent / info.checkout_marker).is_file()):
            raise NotImplementedError(f"{self.facts.title} is not installed. {self.facts.how_to_get}")

    def load(self, *modules: str) -> None:
        with self.known_interface():
            for module in (self._name, *modules):
                importlib.import_module(module)

    @contextmanager
    def known_interface(self) -> Iterator[None]:
        """It stays a crash: as a skip, it would hide a PR that breaks the library."""
        try:
            yield
        except (AttributeError, ImportError, TypeError) as error:
            version = getattr(sys.modules.get(self._name), "__version__", None)
            raise RuntimeError(
                f"{type(error).__name__}: {error}. {self.facts.title}{f' {version}' if version else ''} may be "
                f"unbuilt, or have another interface than moebench knows: that of {self.facts.versions}."
            ) from error


def nvidia_architecture(package: Package) -> int:
    """Such as 90."""
    from moebench.kernels import find_target, start_triton

    target = find_target()
    if not isinstance(target.arch, int):
        raise NotImplementedError(f"{package.facts.title} needs an NVIDIA GPU")
    start_triton()
    return target.arch


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Among the workers of this machine. `path` is a file or a folder that exists."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def read_sources(files: Iterable[Path], include_folders: Iterable[Path]) -> None:
    """Opens these files and all that they include from those folders, so that the run records their hashes.

    A library's compiler reads them where the worker cannot see it, and not at all once they are in its cache.
    """
    folders, waiting, seen = list(include_folders), list(files), set[Path]()
    while waiting:
        file = waiting.pop().resolve()
        if file not in seen and file.is_file():
            seen.add(file)
            names = (name.decode(errors="replace") for name in _INCLUDE.findall(file.read_bytes()))
            own = (name for name in names if name.partition("/")[0] not in _OTHER_PROJECTS)
            waiting += [folder / name for name in own for folder in (file.parent, *folders)]
