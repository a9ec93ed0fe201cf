"""Temporary folders that are removed however the command ends."""

import atexit
import os
import tempfile
from functools import cache
from pathlib import Path

from moebench.host.process import ManagedProcess

# Its supervisor sends SIGTERM when this process ends, even by SIGKILL.
_REMOVE_WHEN_STOPPED = """trap 'rm -rf "$0" || { sleep 1; rm -rf "$0"; }; exit' TERM; sleep 2147483647 & wait"""


def scratch_folder() -> Path:
    """A new folder that lasts at most as long as this process."""
    return Path(tempfile.mkdtemp(dir=_own_folder()))


@cache
def _own_folder() -> str:
    folder = tempfile.mkdtemp(prefix="moebench-")
    atexit.register(ManagedProcess(["/bin/sh", "-c", _REMOVE_WHEN_STOPPED, folder], Path("/"), os.environ, 60).stop)
    return folder
