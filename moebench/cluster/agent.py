"""The process that stands beside one GPU and does the controller's calls there."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from moebench.errors import InputError, JobError
from moebench.runner.local import LocalExecutor

Call = Callable[["GpuAgent"], Any]  # a function of a module, or a partial of one, so that it can be pickled
Event = tuple[str, Any]
RETURNED, RAISED = "returned", "raised"  # the last event of a call
UNDER_WAY = "under_way"  # sending it returns only when the loss of the GPU could no longer swallow it


class GpuAgent:
    executor: LocalExecutor  # set by the first call

    def __init__(self, send: Callable[[Event], None]) -> None:
        self.send, self.exit_stack = send, ExitStack()

    def do(self, call: Call) -> None:
        try:
            self.send((RETURNED, call(self)))
        except (InputError, JobError, OSError) as error:
            self.send((RAISED, error))
        except Exception:
            self.send((RAISED, RuntimeError(f"a GPU's process failed:\n{traceback.format_exc()}")))

    def emit(self, result: object) -> None:
        """Hands the controller a record or an entry to store."""
        self.send(("emit", result))

    def say(self, text: str) -> None:
        self.send(("say", text))

    def working_on(self, text: str) -> None:
        self.send(("working_on", text))

    def under_way(self, cases: list[str]) -> None:
        """Called before their code runs, so that the controller knows what the GPU was doing if it is lost."""
        self.send((UNDER_WAY, cases))

    def plan(self, replicates: int) -> None:
        """The controller counts for all GPUs."""

    def recorded(self, record: object) -> None:
        """It is recorded when the controller has it."""


class GpuLost(Exception):
    """Its process or its node is gone."""


class AgentClient(Protocol):
    """An agent, seen from the controller."""

    host: str  # the same for GPUs that share cores and a disk

    def start(self, call: Call) -> None: ...

    def receive(self) -> Event:
        """Waits for the call's next event. Raises GpuLost."""

    def close(self) -> None:
        """Ends the agent and all that it started, whatever it is doing."""
