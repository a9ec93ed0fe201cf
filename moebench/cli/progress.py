"""Progress on stderr: a bar with the time left on a terminal, a line now and then in a log."""

import math
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Column

from moebench.results.records import Record

LOG_EVERY_SECONDS = 10.0


class ProgressDisplay:
    def __init__(self, has_budget: bool = False) -> None:
        self._left = "left, or less with the budget" if has_budget else "left"  # the estimate is for all planned pairs
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn(self._left + "  {task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing takes a core from CPU timings
            speed_estimate_period=math.inf,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None)
        self._logged, self._logged_count = time.monotonic(), 0.0
        self._failed: set[str] = set()

    def __enter__(self) -> "ProgressDisplay":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(_printable(text))

    def plan(self, replicates: int) -> None:
        self._bar.update(self._task, total=self._bar.tasks[0].completed + replicates)
        self._bar.advance(self._task, 0)  # or the speed would be that at which one batch's records arrive

    def working_on(self, text: str) -> None:
        """A log gets its line here, since a batch's records come together and the first would give too low a count."""
        self._bar.update(self._task, description=_printable(text))
        task = self._bar.tasks[0]
        is_due = task.completed > self._logged_count and time.monotonic() - self._logged > LOG_EVERY_SECONDS
        if is_due and not self._console.is_terminal:
            self._logged, self._logged_count = time.monotonic(), task.completed
            left = f", about {task.time_remaining:.0f} s {self._left}" if task.time_remaining else ""
            self.say(f"{task.completed:.0f} of {task.total:.0f} measured{left}")

    def under_way(self, cases: list[str]) -> None:
        """Only an agent beside another GPU has anybody to tell."""

    def recorded(self, record: Record) -> None:
        self._bar.advance(self._task)
        for side, outcome in record.sides.items():
            if outcome.status not in ("ok", "skipped") and record.case not in self._failed:
                self._failed.add(record.case)
                self.say(f"{record.case}: {outcome.status}" + (f" on {side}" if len(record.sides) > 1 else ""))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
