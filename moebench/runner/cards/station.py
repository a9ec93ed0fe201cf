"""The process that stands beside one card and does the controller's jobs there."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from moebench.errors import InputError, JobError
from moebench.runner.bench import Bench

Job = Callable[["Station"], Any]  # a function of a module, or a partial of one, so that it can be pickled
Event = tuple[str, Any]
RETURNED, RAISED = "returned", "raised"  # the last event of a job
UNDER_WAY = "under_way"  # sending it returns only when the loss of the card could no longer swallow it


class Station:
    bench: Bench  # set by the first job

    def __init__(self, send: Callable[[Event], None]) -> None:
        self.send, self.held = send, ExitStack()

    def do(self, job: Job) -> None:
        try:
            self.send((RETURNED, job(self)))
        except (InputError, JobError, OSError) as error:
            self.send((RAISED, error))
        except Exception:
            self.send((RAISED, RuntimeError(f"a card's process failed:\n{traceback.format_exc()}")))

    def say(self, text: str) -> None:
        self.send(("say", text))

    def working_on(self, text: str) -> None:
        self.send(("working_on", text))

    def under_way(self, cases: list[str]) -> None:
        """Called before their code runs, so that the controller knows what the card was doing if it is lost."""
        self.send((UNDER_WAY, cases))

    def plan(self, replicates: int) -> None:
        """The controller counts for all cards."""

    def recorded(self, record: object) -> None:
        """It is recorded when the controller has it."""


class CardLost(Exception):
    """Its process or its node is gone."""


class Card(Protocol):
    """A station, seen from the controller."""

    host: str  # the same for cards that share cores and a disk

    def start(self, job: Job) -> None: ...

    def receive(self) -> Event:
        """Waits for the job's next event. Raises CardLost."""

    def close(self) -> None:
        """Ends the station and all that it started, whatever it is doing."""
