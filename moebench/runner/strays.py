"""Ends the processes that left their worker's process group, and cleans up after a command that was killed.

Whatever a command starts inherits a mark in its environment. A janitor, which is this file run as a script, waits for
the command to end in any way, then kills what still bears the mark and removes the command's scratch folder.
"""

import atexit
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

VARIABLE = "MOEBENCH_OWNER"
_numbers = itertools.count()
_starting = threading.Lock()


def scratch_folder() -> Path:
    """A new folder that lasts at most as long as this process."""
    return Path(tempfile.mkdtemp(dir=_own_folder()))


def new_mark() -> str:
    """A value for VARIABLE."""
    return f"{_own_folder().name}/{next(_numbers)}/"


def end_marked(prefix: str) -> None:
    """Only Linux shows environments; elsewhere the process group is all that can be found."""
    wanted, ended = os.fsencode(f"\0{VARIABLE}={prefix}"), set[int]()
    while found := {pid for pid in _process_ids() - ended if wanted in b"\0" + _environment(pid)}:
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        ended |= found  # look again: one of them may have forked meanwhile


def _process_ids() -> set[int]:
    return {int(entry.name) for entry in Path("/proc").glob("[0-9]*")}


def _environment(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:  # it is gone, or another user's
        return b""


def _own_folder() -> Path:
    with _starting:
        return _watched_folder()


@cache
def _watched_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="moebench-")
    janitor = subprocess.Popen(
        [sys.executable, "-IS", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,  # it closes when the janitor is done
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    janitor.wait()  # for its first process, which would stay a zombie
    atexit.register(janitor.communicate)
    return Path(folder)


if __name__ == "__main__":
    if os.fork():  # Ray kills an actor's children with it
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process of a job
    sys.stdin.read()
    end_marked(f"{Path(sys.argv[1]).name}/")
    shutil.rmtree(sys.argv[1], ignore_errors=True)
