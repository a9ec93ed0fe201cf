"""Every worker, server and build runs as a ManagedProcess."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

LARGEST_LOG_BYTES = 2**26
_STOP_SECONDS = 60.0  # the driver can take long to release a killed process's memory
_recent_ports: deque[int] = deque(maxlen=1024)


class ManagedProcess:
    """A command whose output is kept in a capped log, and whose descendants all end with it or with moebench."""

    def __init__(
        self,
        command: Sequence[str],
        folder: Path,
        variables: Mapping[str, str],
        grace_seconds: float = 0.0,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """With `grace_seconds`, stopping sends SIGTERM and waits that long before it kills."""
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - it is read after the process ends
        self._status: int | None = None
        self._stopping = threading.Lock()
        reports, theirs = os.pipe()  # not its stdout, where Python's own start-up may print
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("supervisor.py")), str(theirs)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(theirs, *pass_fds),
            start_new_session=True,
        )
        os.close(theirs)
        assert self._supervisor.stdin
        self._input, self._reports = self._supervisor.stdin, os.fdopen(reports, "rb", 0)
        for file in (self._log, self._reports):  # both are read after the process has stopped
            weakref.finalize(self, file.close)
        request = {"args": list(command), "cwd": str(folder), "env": dict(variables), "pass_fds": list(pass_fds)}
        with suppress(BrokenPipeError), open(self._input.fileno(), "w", closefd=False) as stream:
            print(json.dumps(request | {"grace_seconds": grace_seconds}), file=stream)
        self.pid = int(self._reports.readline() or 0)  # 0 if it could not start; its log then says why

    @property
    def stopped(self) -> bool:
        return self._input.closed

    @property
    def resident_bytes(self) -> int:
        return _resident_bytes(self.pid)

    @property
    def tree_bytes(self) -> int:
        return sum(map(_resident_bytes, self.tree))

    @property
    def tree(self) -> list[int]:
        """Its id, and those of its descendants."""
        with suppress(psutil.Error):
            return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
        return []

    def exit_status(self, wait_seconds: float | None = 0.0) -> int | None:
        """None while it runs. Whoever waits for the process asks this often, which also caps its log."""
        if self._status is None and is_readable(self._reports, wait_seconds):
            self._status = int(self._reports.readline() or -signal.SIGKILL)
        if self._status is None and os.fstat(self._log.fileno()).st_size > LARGEST_LOG_BYTES:
            self.forget_output()
        return self._status

    def exit_reason(self, wait_seconds: float = 0.0) -> str | None:
        if (status := self.exit_status(wait_seconds)) is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in signal.Signals.__members__.values() else f"signal {-status}"
        hint = ", as when the machine is out of memory" if -status == signal.SIGKILL else ""
        return f"died of {name} ({signal.strsignal(-status)}){hint}"

    def log_tail(self, most_bytes: int = 2**20) -> str:
        """Whole lines only: a secret that was cut in half could not be scrubbed."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), most_bytes, max(0, size - most_bytes)).decode(errors="replace")
        return text.partition("\n")[2] if size > most_bytes else text

    def forget_output(self) -> None:
        self._log.truncate(0)

    def stop(self) -> None:
        """Returns when the whole tree is gone. Any thread may call it."""
        with self._stopping:
            if self.stopped:
                return
            self._input.close()
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(_STOP_SECONDS)
            if self._supervisor.returncode != 0 and self.pid:  # the supervisor itself was killed
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)


def is_readable(pipe: IO[bytes], wait_seconds: float | None) -> bool:
    with selectors.PollSelector() as selector:  # select() itself fails on descriptors from 1,024 on
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(wait_seconds))


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def free_port() -> int:
    """Not one that was handed out lately: a server may take minutes to bind its port."""
    while True:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            if (port := int(listener.getsockname()[1])) not in _recent_ports:
                _recent_ports.append(port)
                return port
