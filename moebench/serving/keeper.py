"""Stands between moebench and a server, so that no process of the server outlives either: `python keeper.py`.

It reads the command as one line of JSON from stdin, and writes the server's exit status to stdout. When stdin closes,
as it does however moebench ends, or when the server exits, it ends every descendant. Orphans are reparented to it, so
a worker that started a session of its own is found too.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_SECONDS = 5.0  # for a server to free its shared memory and stop its containers
_POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36


def _signal_descendants(number: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.send_signal(number)


def _any_left() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_descendants() -> None:
    _signal_descendants(signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while _any_left():
        time.sleep(_POLL_SECONDS)
        if time.monotonic() > deadline:
            _signal_descendants(signal.SIGKILL)


def main() -> None:
    with suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    asked_to_stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: asked_to_stop.append(number))
    if not (line := sys.stdin.readline()):
        return
    order = json.loads(line)
    try:
        server = subprocess.Popen(
            order["command"], cwd=order["folder"], env=order["variables"], stdin=subprocess.DEVNULL, stdout=sys.stderr
        )
    except OSError as error:
        sys.exit(f"error: cannot start {order['command'][0]}: {error.strerror}")
    try:
        while server.poll() is None and not asked_to_stop and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        if server.returncode is not None:
            print(server.returncode, flush=True)
    finally:
        _end_descendants()


if __name__ == "__main__":
    main()
