"""What each kind of row adds to a report. A new kind is one new module and one line in `SECTIONS`."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from moebench.report.blocks import Column, Part, Rank, Table
from moebench.report.document import Document
from moebench.report.sweeps import grouped
from moebench.report.text import MISSING, known, number

if TYPE_CHECKING:
    from moebench.report.plots.canvas import Plot

# Kind to two modules: one with `parts(document, terminal)`, and one with `plots(document)` or None.
# Each is handed a document with the rows of its kind only, and is imported only then.
SECTIONS: dict[str, tuple[str, str | None]] = {
    "kernel": ("moebench.report.kernel", "moebench.report.plots.kernel"),
    "serving": ("moebench.report.serving", "moebench.report.serving.plots"),
}


def section_parts(document: Document, terminal: bool) -> Iterator[Part]:
    for kind, own in _by_kind(document):
        yield from import_module(SECTIONS[kind][0]).parts(own, terminal) if kind in SECTIONS else [_plain(own)]


def section_plots(document: Document) -> Iterator["Plot"]:
    for kind, own in _by_kind(document):
        if kind in SECTIONS and (module := SECTIONS[kind][1]):
            yield from import_module(module).plots(own)


def _by_kind(document: Document) -> Iterator[tuple[str, Document]]:
    for kind, rows in grouped(document.rows, lambda row: row.get("kind") or "kernel").items():
        yield kind, replace(document, rows=rows)


def _plain(document: Document) -> Part:
    """Rows of a kind that has no section are still shown."""
    scalars = (key for row in document.rows for key, value in row.items() if isinstance(value, str | int | float))
    keys = [key for key in dict.fromkeys(["case", *scalars]) if key != "log"]
    columns = [Column(key, numeric=any(known(row.get(key)) for row in document.rows)) for key in keys]
    cells = [[_cell(key, row.get(key)) for key in keys] for row in document.rows]
    return Part("Other cases", Rank.RESULTS, [Table(columns, cells)])


def _cell(key: str, value: object) -> str:
    if isinstance(value, float) and key not in ("low", "high"):  # rounding could narrow an interval
        return number(value, 4)
    return MISSING if value is None else str(value)
