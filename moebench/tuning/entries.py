"""The lines of a tuning's journal. A search keeps no other state, so it can go on from any line."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from moebench.backends.tuned import Config
from moebench.results import Stored
from moebench.results.records import Status

Key = tuple[tuple[str, Any], ...]
Time = Annotated[float, Field(gt=0)]


def key_of(config: Config) -> Key:
    return tuple(sorted(config.items()))


class Line(Stored):
    target: str
    card: str = ""  # as in a run's records


class Survey(Line):
    """How the backend stood before the search. A resumed search must find the same."""

    kind: Literal["survey"] = "survey"
    file: str
    steps: list[tuple[int, Config | None]]  # from each batch size on, the entry in force; None is the backend's rule
    keys: list[int]  # the batch sizes of the tuned file in force
    starts: list[Config]  # what runs at each of the target's sizes
    facts: dict[str, Any]
    shared_bytes: int  # of one program
    arch: str  # 90, gfx942
    code: str  # a hash of the kernels' source
    warning: str | None = None


class Trial(Line):
    """One config at one size: checked, then timed."""

    kind: Literal["trial"] = "trial"
    stage: Literal["compile", "search", "duel", "soak"]
    tokens: int
    config: Config | None  # None is what ran before, and an empty one the backend's own rule
    status: Status
    reason: str | None = None
    samples_us: list[Time] = Field(default_factory=list)
    seconds: float = 0.0  # of wall time


class PairedTrial(Line):
    """Configs that took turns with what ran before, on draws that the search never saw."""

    kind: Literal["duel"] = "duel"
    tokens: int
    configs: list[Config]  # the challengers
    times_us: list[list[Time]]  # by turn: what ran before, then each challenger


class Tuned(Line):
    """How a search ended. Without a file, a warning says why."""

    kind: Literal["tuned"] = "tuned"
    file: str | None = None  # its name
    table: dict[int, Config | None] = Field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # for the report
    exhausted: bool = False  # it ran out of candidates, and not of time


Entry = Annotated[Survey | Trial | PairedTrial | Tuned, Field(discriminator="kind")]


class Log:
    """One target's entries so far, as one GPU sees them. Each new one is also handed to `record`."""

    def __init__(self, entries: Iterable[Entry], record: Callable[[Entry], None], card: str) -> None:
        self.entries, self._record, self._card = list(entries), record, card
        trials = [entry for entry in self.entries if isinstance(entry, Trial)]
        self.trials = [trial for trial in trials if trial.card == card]
        self.elsewhere = [trial for trial in trials if trial.card != card]  # never to be ranked with this GPU's
        self.failures = [trial for trial in self.trials if trial.status != "ok"]

    def add(self, *entries: Entry) -> None:
        for entry in entries:
            entry.card = self._card
            self._record(entry)
            self.entries.append(entry)
            if isinstance(entry, Trial):
                self.trials.append(entry)
                self.failures += [entry] if entry.status != "ok" else []

    def paired_trial(self, tokens: int, configs: list[Config]) -> PairedTrial | None:
        own = (entry for entry in self.entries if isinstance(entry, PairedTrial) and entry.card == self._card)
        return next((trial for trial in own if (trial.tokens, trial.configs) == (tokens, configs)), None)
