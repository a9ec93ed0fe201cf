"""A report's content, laid out but not yet Markdown, HTML or terminal text. All strings are plain text."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path


class Rank(IntEnum):
    """What a form with a size limit keeps longest comes first."""

    CONTEXT = 0
    WARNINGS = 1
    FAILURES = 2
    RESULTS = 3
    NOTES = 4
    CHART = 5
    LOGS = 6
    MORE_RESULTS = 7
    EXPLANATION = 8
    REST = 9
    DETAIL = 10


@dataclass(frozen=True)
class Column:
    title: str
    subtitle: str = ""  # neighbours that share a title are one quantity side by side
    numeric: bool = True  # aligned right, and never wrapped
    status: bool = False  # its cells may be verdicts or statuses, to be coloured
    prose: bool = False  # a last column of sentences, which a terminal puts on lines of their own
    code: bool = False  # its cells are identifiers


@dataclass(frozen=True)
class Table:
    """The first column names the row."""

    columns: list[Column]
    rows: list[list[str]]
    caption: str = ""

    def without_blank_columns(self, *blanks: str) -> "Table":
        kept = [i for i in range(len(self.columns)) if i == 0 or any(row[i] not in blanks for row in self.rows)]
        return Table([self.columns[i] for i in kept], [[row[i] for i in kept] for row in self.rows], self.caption)


@dataclass(frozen=True)
class Bullets:
    items: list[str]
    caption: str = ""
    warning: bool = False


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Code:
    text: str
    caption: str = ""


@dataclass(frozen=True)
class Chart:
    """Markdown's stand-in for the plots. Every line has a value at every step; with one step they are bars."""

    title: str
    y_label: str
    steps: list[str]
    lines: dict[str, list[float]]
    guides: list[float]  # levels drawn in grey
    note: str = ""
    intervals: dict[str, list[tuple[float, float]]] = field(default_factory=dict)  # of every line's values, or of none


@dataclass(frozen=True)
class Image:
    """A plot. Markdown refers to its file, and a page holds its SVG."""

    description: str
    file: Path
    svg: str = ""


Block = Table | Bullets | Paragraph | Code | Chart | Image


@dataclass(frozen=True)
class Part:
    name: str  # moebench's own words, never a row's
    rank: Rank
    blocks: list[Block]
    titled: bool = True
    folded: bool = False


@dataclass
class Footnotes:
    """Gives each distinct note one number."""

    numbers: dict[str, int] = field(default_factory=dict)
    listed: int = 0

    def marks(self, notes: Iterable[str]) -> str:
        numbers = {self.numbers.setdefault(note, len(self.numbers) + 1) for note in notes}
        return " ".join(f"({number})" for number in sorted(numbers))

    def blocks(self) -> list[Block]:
        """Lists the notes that are new since the last call."""
        items = [f"({number}) {note}" for note, number in self.numbers.items() if number > self.listed]
        self.listed = len(self.numbers)
        return [Bullets(items)] if items else []


TONES = {
    **dict.fromkeys(("slower", "worse", "broke", "failed", "wrong", "crashed", "timeout"), "bad"),
    **dict.fromkeys(("faster", "better", "fixed"), "good"),
    **dict.fromkeys(("unresolved", "unmatched", "skipped", "not run"), "open"),
}
