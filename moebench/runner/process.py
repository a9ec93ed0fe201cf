"""A worker process, seen from the controller."""

import fcntl
import json
import os
import selectors
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from moebench.errors import JobError
from moebench.runner import strays
from moebench.runner.side import Side, process_environment

Message = dict[str, Any]
LOG_TAIL_BYTES = 3000
LARGEST_LOG_BYTES = 2**26
_POLL_SECONDS = 0.25
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # idle threads of one side would spin in the other's turn


class Failed(Exception):
    """A request ended in a status other than `ok`. `facts` holds the fields of an Outcome."""

    def __init__(self, facts: Message) -> None:
        super().__init__(facts["reason"])
        self.facts = facts


def boot_arguments(side: Side, **pipes: int) -> tuple[str, str]:
    """For the side's interpreter. Without pipes, they start the built-in server."""
    setup = {
        "repository": side.repository and str(side.repository),
        "first_on_path": [entry for entry in side.variables.get("PYTHONPATH", "").split(os.pathsep) if entry],
        "start": str(side.own(Path.cwd().resolve()) or side.root),
    }
    return str(side.harness / "layer" / "boot.py"), json.dumps(setup | pipes)


class WorkerProcess:
    def __init__(self, side: Side) -> None:
        self.python = side.python
        self._phase = "import"
        self._unread = b""
        self._mark = strays.new_mark()
        self._stopping = threading.Lock()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as the worker
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # so that writes follow a truncation
        (requests, to_worker), (from_worker, replies), (lifeline, held_end) = os.pipe(), os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(to_worker, "wb", 0), os.fdopen(from_worker, "rb", 0)
        self._lifeline = os.fdopen(held_end, "wb", 0)
        try:
            self._process = subprocess.Popen(
                [side.python, *boot_arguments(side, requests=requests, replies=replies, lifeline=lifeline)],
                cwd=side.root,
                env=_DEFAULTS | process_environment(side.python, side.variables) | {strays.VARIABLE: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=(requests, replies, lifeline),
                start_new_session=True,
            )
        except OSError as error:
            raise JobError(f"cannot start {side.python}: {error.strerror}. Check the interpreter.") from None
        finally:
            for descriptor in (requests, replies, lifeline):
                os.close(descriptor)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    @property
    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).memory_info().rss
        return 0

    def ask(self, request: Message, seconds: float, late: str) -> Message:
        """Raises Failed. `late` is the reason if no reply comes in time."""
        deadline = time.monotonic() + seconds
        with suppress(BrokenPipeError):  # the read below finds out why
            self._requests.write(json.dumps(request).encode() + b"\n")
        while "phase" in (message := self._receive(deadline, late)):
            self._phase = message["phase"]
        if "reply" in message:
            return dict(message["reply"])
        facts = message["failure"]
        if facts["status"] == "crashed":
            facts["log"] = self._log_tail()
        if facts.pop("spoiled", False):
            self.stop()
        raise Failed(facts)

    def forget_output(self) -> None:
        self._log.truncate(0)

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Ends the worker and whatever it started. With some grace it runs its exit handlers first."""
        with self._stopping:
            if self._lifeline.closed:
                return
            if grace_seconds:
                self._requests.close()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(grace_seconds)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            strays.end_marked(self._mark)
            self._lifeline.close()

    def _receive(self, deadline: float, late: str) -> Message:
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                if os.fstat(self._log.fileno()).st_size > LARGEST_LOG_BYTES:
                    self.forget_output()
                if selector.select(max(0.0, min(_POLL_SECONDS, deadline - time.monotonic()))):
                    if not (data := self._replies.read(2**20)):
                        raise self._died()
                    self._unread += data
                elif self._process.poll() is not None:  # a child that it forked may hold the pipe open
                    raise self._died()
                elif time.monotonic() >= deadline:
                    raise self._timed_out(late)
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def _timed_out(self, reason: str) -> Failed:
        with suppress(ProcessLookupError):
            self._process.send_signal(signal.SIGUSR1)  # makes it print where it is
        time.sleep(0.1)
        self.stop()
        return Failed({"status": "timeout", "phase": self._phase, "reason": reason, "log": self._log_tail()})

    def _died(self) -> Failed:
        self.stop(grace_seconds=2)
        code = self._process.returncode
        if code >= 0:
            reason = f"the worker exited with status {code}"
        else:
            name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
            reason = f"the worker died of {name} ({signal.strsignal(-code)})"
            reason += ", as when the machine is out of memory" if -code == signal.SIGKILL else ""
        return Failed({"status": "crashed", "phase": self._phase, "reason": reason, "log": self._log_tail()})

    def _log_tail(self) -> str:
        """Whole lines only: a secret that was cut in half could not be scrubbed."""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), 8 * LOG_TAIL_BYTES, max(0, size - 8 * LOG_TAIL_BYTES))
        lines = text.decode(errors="replace").splitlines()[size > 8 * LOG_TAIL_BYTES :]
        lines = [line for line in lines if not line.startswith("Extension modules:")]  # faulthandler's long footer
        while len(lines) > 1 and sum(map(len, lines)) > LOG_TAIL_BYTES:
            del lines[0]
        return "\n".join(lines).strip()
