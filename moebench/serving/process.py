"""A server process, seen from the controller."""

import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_STOP_SECONDS = 60.0  # the driver can take long to release a killed process's memory
_READ_BYTES, _LARGEST_LOG_BYTES = 2**20, 2**26
_LOG_LINES, _LONGEST_LINE = 14, 500
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*(?:Error|Exception)(?:: .+|$)")
_COMPLAINT = re.compile(r"\berror\b|\bfailed\b|\bfatal\b|assert|out of memory", re.IGNORECASE)
# What a parent process says once its engine has died of something else.
_ECHO = re.compile(r"WARNING|root cause|EngineDeadError|initialization failed|Received sigquit|CancelledError")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


class ServerProcess:
    def __init__(self, command: list[str], folder: Path, variables: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as the server
        self._ending: str | None = None
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("keeper.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        assert self._keeper.stdin and self._keeper.stdout
        self._lifeline, self._statuses = self._keeper.stdin, self._keeper.stdout
        order = {"command": command, "folder": str(folder), "variables": variables}
        with suppress(BrokenPipeError):  # `ending` then finds out why
            self._lifeline.write(json.dumps(order).encode() + b"\n")
            self._lifeline.flush()

    def ending(self, wait_seconds: float = 0.0) -> str | None:
        """How the server ended, if it has."""
        if self._ending is None and select.select([self._statuses], [], [], wait_seconds)[0]:
            line = self._statuses.readline()
            self._ending = _describe(int(line)) if line else "ended"
        if self._ending is None and os.fstat(self._log.fileno()).st_size > _LARGEST_LOG_BYTES:
            self.forget_output()
        return self._ending

    def forget_output(self) -> None:
        self._log.truncate(0)

    def last_words(self) -> tuple[str | None, str]:
        """The line that names the cause of a failure, if there is one, and the output that leads up to it."""
        return find_cause(self._output())

    def last_line(self) -> str:
        return next(reversed(_lines(self._output())), "none yet")

    def stop(self) -> None:
        """Returns when the whole tree is gone."""
        with suppress(BrokenPipeError):
            self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):  # in case the keeper itself was killed
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._statuses.close()
        self._log.close()

    def _output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _READ_BYTES, max(0, size - _READ_BYTES)).decode(errors="replace")
        return text.partition("\n")[2] if size > _READ_BYTES else text


def find_cause(output: str) -> tuple[str | None, str]:
    lines = _lines(output)
    telling = [(index, line) for index, line in enumerate(lines) if not _ECHO.search(line)]
    raised = [(index, match[0]) for index, line in telling if (match := _EXCEPTION.search(line))]
    complaints = [(index, line.strip()) for index, line in telling[-_LOG_LINES:] if _COMPLAINT.search(line)]
    end, cause = raised[-1] if raised else complaints[0] if complaints else (None, None)
    return cause, "\n".join(lines[: end + 1 if raised and end is not None else None][-_LOG_LINES:])


def _lines(output: str) -> list[str]:
    return [_shortened(line.rstrip()) for line in _COLOURS.sub("", output).splitlines() if line.strip()]


def _shortened(line: str) -> str:
    """Between words: half of a secret could not be scrubbed."""
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE].rpartition(' ')[0]} …"


def _describe(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
