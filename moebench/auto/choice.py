"""An entry of the scenario that `ab auto` writes, with the reason for it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    reason: str
    keys: dict[str, Any]  # of a scenario, apart from the tokens
    tokens: list[int] = field(default_factory=list)  # none for a serving case
    reached_at: int | None = None  # a number of tokens that reaches the change; None for a control


@dataclass
class Plan:
    changed: list[Choice] = field(default_factory=list)
    controls: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what is left out
