"""What each kind of row adds to a report. A new kind is one new module and one line in `SECTIONS`."""

from collections.abc import Iterator
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from moebench.common import grouped
from moebench.compare.document import Document
from moebench.report.blocks import Column, Part, Rank, Table
from moebench.report.cases import MOST_SHOWN, MOST_SHOWN_OF_EACH
from moebench.report.text import MISSING, known, number

if TYPE_CHECKING:
    from moebench.report.plots.canvas import Plot

# Kind to the functions that give the parts of a run, the parts of a comparison, and the plots.
# Each is handed a document with the rows of its kind only, and is imported only then.
# That of a comparison is also told how many rows a page has room for above its fold.
SECTIONS = {
    "kernel": ("kernel.run:run_parts", "kernel.comparison:comparison_parts", "plots.kernel:plots"),
    "serving": ("serving.tables:run_parts", "serving.tables:comparison_parts", "serving.plots:plots"),
    "ranking": ("ranking.tables:parts", "", "ranking.plot:plots"),  # of runs, and never a comparison
}


def section_parts(document: Document, terminal: bool) -> Iterator[Part]:
    kinds = dict(_by_kind(document))
    room = [MOST_SHOWN if len(kinds) == 1 else MOST_SHOWN_OF_EACH] * document.is_comparison
    for kind, own in kinds.items():
        name = SECTIONS[kind][document.is_comparison] if kind in SECTIONS else None
        yield from resolve_name(f"{__package__}.{name}")(own, terminal, *room) if name else [_plain(own)]


def section_plots(document: Document) -> Iterator["Plot"]:
    for kind, own in _by_kind(document):
        yield from resolve_name(f"{__package__}.{SECTIONS[kind][2]}")(own) if kind in SECTIONS else ()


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
