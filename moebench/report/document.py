"""Everything that a report says, before it is given a form."""

from dataclasses import dataclass, field
from typing import Any

from moebench.results.records import Environment, Roofline, SideRecord

Row = dict[str, Any]
NOT_MEASURED = "not measured yet"  # the reason of a comparison's row without a record


@dataclass(frozen=True)
class Document:
    """The rows are those of `--to json`; docs/results.md lists their keys."""

    is_comparison: bool
    headline: str  # one line of plain text: the verdict, or a count of statuses
    rows: list[Row]
    sides: list[SideRecord]
    environment: Environment | None
    roofline: Roofline | None = None
    warnings: list[str] = field(default_factory=list)  # plain text that must stand beside the table
    notes: list[str] = field(default_factory=list)  # plain text on the method, below the table
    command: str | None = None  # a shell line that repeats the measurement
    margin: float | None = None
    geomean: dict[str, float | None] | None = None  # delta, low, high and rows, over the timed kernel rows
    scenarios: dict[str, str] = field(default_factory=dict)  # the text of the files that `command` names
