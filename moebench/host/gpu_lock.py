"""Makes moebench commands on one GPU take turns, whichever user started them."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moebench.host.cache import digest

LOCKS = Path("/tmp")  # not TMPDIR, which is often one user's or one job's


@contextmanager
def gpu_lock(uuid: str, on_wait: Callable[[], None]) -> Iterator[None]:
    file = LOCKS / f"moebench-card-{digest(uuid)}.lock"
    with suppress(FileExistsError):
        file.touch(exist_ok=False)
        file.chmod(0o444)
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW)  # a lock needs no right to write
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
