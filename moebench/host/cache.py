"""moebench's own folder, for checkouts, builds and compile caches. All of it can be deleted between commands."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moebench.errors import JobError

KEPT_ENTRIES = 12  # of each kind


def cache_folder(*parts: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moebench"
    folder = Path(os.environ.get("MOEBENCH_CACHE") or default).resolve().joinpath(*parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"cannot create {folder}: {error.strerror}. Set MOEBENCH_CACHE to a writable folder.") from None
    return folder


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


@contextmanager
def locked(file: Path, mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Whoever has it exclusively may remove the file."""
    while True:
        with file.open("a") as stream:
            fcntl.flock(stream, mode)
            if _is_at(file, os.fstat(stream.fileno())):
                yield
                return


def _is_at(path: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(opened, path.stat())
    except FileNotFoundError:
        return False


def cached(kind: str, key: str, fill: Callable[[Path], None], exit_stack: ExitStack) -> Path:
    """A folder that `fill` completed once. It is safe from pruning until `exit_stack` closes.

    It is filled in place, since builds record their own path; a marker says that it is whole.
    """
    parent = cache_folder(kind)
    entry, whole = parent / key, parent / f"{key}.whole"
    exit_stack.enter_context(locked(parent / f"{key}.use", fcntl.LOCK_SH))
    with locked(parent / f"{key}.fill"):
        if not (whole.exists() and entry.is_dir()):
            whole.unlink(missing_ok=True)
            shutil.rmtree(entry, ignore_errors=True)
            entry.mkdir()
            try:
                fill(entry)
            except BaseException:
                shutil.rmtree(entry, ignore_errors=True)
                raise
        whole.write_text(f"{time.time():f}")
    _prune(parent)
    return entry


def reserved_folder(kind: str, key: str, exit_stack: ExitStack) -> Path:
    """An entry that starts empty, for its users to fill as they go."""
    return cached(kind, key, lambda _: None, exit_stack)


def _prune(parent: Path) -> None:
    with suppress(FileNotFoundError):  # another command is pruning
        for whole in sorted(parent.glob("*.whole"), key=lambda file: -file.stat().st_mtime)[KEPT_ENTRIES:]:
            with suppress(BlockingIOError), locked(whole.with_suffix(".use"), fcntl.LOCK_EX | fcntl.LOCK_NB):
                whole.unlink(missing_ok=True)
                shutil.rmtree(whole.with_suffix(""), ignore_errors=True)
                for lock in (".fill", ".use"):
                    whole.with_suffix(lock).unlink(missing_ok=True)
