"""Keeps a full disk from being recorded as the fault of the code under test."""

import shutil
import tempfile

from moebench.errors import JobError
from moebench.host.cache import cache_folder

_SIGNS = ("No space left on device", "Disk quota exceeded")
_FULL_BYTES = 2**16


def require_disk_space(reason: str, log: str) -> None:
    """Call it on a failure. A process that cannot write its log may not get to say why it ended."""
    full = [
        str(folder)
        for folder in (tempfile.gettempdir(), cache_folder())
        if shutil.disk_usage(folder).free < _FULL_BYTES
    ]
    said = [line for line in (reason, *log.splitlines()) if any(sign in line for sign in _SIGNS)]
    if full or said:
        raise JobError(
            f"a disk is full ({', '.join(full) or said[0]}), so this case was not recorded. "
            "Make room, or point TMPDIR and MOEBENCH_CACHE elsewhere; then use --resume."
        )
