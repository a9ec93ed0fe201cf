"""Everything that a report says, before it is given a form."""

from dataclasses import dataclass, field
from typing import Any

from moebench.results.records import Environment, Header, Roofline, SideRecord

Row = dict[str, Any]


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
    details: list[Row] = field(default_factory=list)  # finer than the rows, with a 5% of error of their own

    @classmethod
    def heading(cls, header: Header) -> "Document":
        """What a stored run's report says apart from its rows and findings."""
        margin, about = header.rule.margin if header.rule else None, (header.sides, header.environment, header.roofline)
        return cls(
            bool(header.rule), "", [], *about, command=header.shell_line, margin=margin, scenarios=header.scenarios
        )
