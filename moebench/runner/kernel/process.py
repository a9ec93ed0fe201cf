"""A worker process and its two pipes: one line of JSON asks, and one answers."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from moebench.errors import JobError
from moebench.host.process import ManagedProcess, is_readable
from moebench.sides.side import Side, process_environment

Message = dict[str, Any]
LOG_TAIL_BYTES = 3000
_POLL_SECONDS = 0.25
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}  # idle threads of one side would spin in the other's turn


class RequestFailed(Exception):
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
    return str(side.harness / "worker" / "boot.py"), json.dumps(setup | pipes)


class WorkerProcess(ManagedProcess):
    def __init__(self, side: Side) -> None:
        self.python, self._phase, self._unread = side.python, "import", b""
        (requests, to_worker), (from_worker, replies) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(to_worker, "wb", 0), os.fdopen(from_worker, "rb", 0)
        command = [side.python, *boot_arguments(side, requests=requests, replies=replies)]
        variables = _DEFAULTS | process_environment(side.python, side.variables)
        try:
            super().__init__(command, side.root, variables, pass_fds=(requests, replies))
        finally:
            os.close(requests)
            os.close(replies)
        if not self.pid:
            raise JobError(f"{self._last_lines().removeprefix('error: ')}. Check the interpreter.")

    def ask(self, request: Message, seconds: float, late: str) -> Message:
        """Raises RequestFailed. `late` is the reason if no reply comes in time."""
        deadline = time.monotonic() + seconds
        with suppress(BrokenPipeError):  # the read below finds out why
            self._requests.write(json.dumps(request).encode() + b"\n")
        while "phase" in (message := self._receive(deadline, late)):
            self._phase = message["phase"]
        if "reply" in message:
            return dict(message["reply"])
        facts = message["failure"]
        if facts["status"] == "crashed":
            facts["log"] = self._last_lines()
        if facts.pop("spoiled", False):
            self.stop()
        raise RequestFailed(facts)

    def ask_to_exit(self, seconds: float) -> None:
        """So that it runs its exit handlers."""
        self._requests.close()
        self.exit_status(seconds)
        self.stop()

    def _receive(self, deadline: float, late: str) -> Message:
        while b"\n" not in self._unread:
            readable = is_readable(self._replies, min(_POLL_SECONDS, deadline - time.monotonic()))
            if readable and (data := self._replies.read(2**20)):
                self._unread += data
            elif readable or self.exit_status() is not None:  # a child that it forked may hold the pipe open
                self.ask_to_exit(2)
                raise self._failure("crashed", f"the worker {self.exit_reason()}")
            elif time.monotonic() >= deadline:
                with suppress(ProcessLookupError):
                    os.kill(self.pid, signal.SIGUSR1)  # makes it print where it is
                time.sleep(0.1)
                self.stop()
                raise self._failure("timeout", late)
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def _failure(self, status: str, reason: str) -> RequestFailed:
        return RequestFailed({"status": status, "phase": self._phase, "reason": reason, "log": self._last_lines()})

    def _last_lines(self) -> str:
        lines = self.log_tail(8 * LOG_TAIL_BYTES).splitlines()
        lines = [line for line in lines if not line.startswith("Extension modules:")]  # faulthandler's long footer
        while len(lines) > 1 and sum(map(len, lines)) > LOG_TAIL_BYTES:
            del lines[0]
        return "\n".join(lines).strip()
