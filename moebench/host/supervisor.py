"""Stands between moebench and a command, so that no process of the command outlives either.

It reads the command as a line of JSON from stdin. It writes its process id, and later its exit status, to the
descriptor that is its argument. When stdin closes, as it does however moebench ends, or when the command exits, it ends
every descendant. Orphans are reparented to it, so a process that started a session of its own is found too.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

_POLL_SECONDS = 0.01
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    reports, request = int(sys.argv[1]), json.loads(sys.stdin.readline() or sys.exit())
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # a job scheduler signals every process, and this one must end last
    if os.fork():  # Ray kills an actor's children with it, so a grandchild does the work
        _close([0, reports, *request["pass_fds"]])
        os._exit(os.wait()[1] != 0)
    with suppress(AttributeError):  # only Linux has it
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, notifier = os.pipe()
    os.set_blocking(notifier, False)
    signal.set_wakeup_fd(notifier, warn_on_full_buffer=False)
    grace_seconds = request.pop("grace_seconds")
    try:
        child = subprocess.Popen(**request, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
    except OSError as error:
        print(f"error: cannot start {request['args'][0]}: {error.strerror}", file=sys.stderr)
        os.write(reports, b"0\n1\n")
        return
    try:
        _close(request["pass_fds"])
        os.write(reports, b"%d\n" % child.pid)
        while not (ended := _reap().get(child.pid, b"")) and 0 not in select.select([0, signals], [], [])[0]:
            os.read(signals, 512)
        if ended:
            os.write(reports, ended)
    finally:
        _end_descendants(child.pid, grace_seconds)


def _end_descendants(group: int, grace_seconds: float) -> None:
    deadline = time.monotonic() + grace_seconds
    if grace_seconds:
        _signal_descendants(signal.SIGTERM)
    while 0 in _reap() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    while 0 in _reap():
        _signal_descendants(signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _signal_descendants(number: int) -> None:
    import psutil  # only now, so that a command starts without waiting for it

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.send_signal(number)


def _reap() -> dict[int, bytes]:
    """The exit status of each child that has ended. The key 0 is there while any other is left."""
    statuses: dict[int, bytes] = {}
    with suppress(ChildProcessError):
        while 0 not in statuses:
            pid, status = os.waitpid(-1, os.WNOHANG)
            statuses[pid] = b"%d\n" % os.waitstatus_to_exitcode(status)
    return statuses


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


if __name__ == "__main__":
    main()
