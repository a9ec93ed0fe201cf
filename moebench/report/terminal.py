"""Text for a terminal or a pipe. A table that is too wide goes on below itself, so nothing is cut."""

import io
import shutil
import sys
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from moebench.report.blocks import TONES, Block, Bullets, Code, Paragraph, Table
from moebench.report.document import Document
from moebench.report.outline import outline
from moebench.report.text import line, lines

_STYLES = {"bad": "bold red", "good": "bold blue", "open": "yellow"}
_PIPE_WIDTH, _LEAST_WIDTH = 160, 40
_GAP = 2
_LEAST_TEXT = 24  # a column of names or sentences wraps down to this


def to_terminal(document: Document) -> str:
    out, colour = io.StringIO(), sys.stdout is not None and sys.stdout.isatty()
    width = max(_LEAST_WIDTH, shutil.get_terminal_size((_PIPE_WIDTH, 24)).columns)
    console = Console(
        file=out, width=width, height=24, force_terminal=colour, force_jupyter=False,
        color_system="auto" if colour else None,
    )  # fmt: skip
    for part in outline(document, terminal=True):
        if part.titled:
            _say(console, line(part.name), "bold underline")
        for block in part.blocks:
            _show(console, block)
            console.print()
    _say(console, line(document.headline), "bold")  # last, where the eye is when a long table has scrolled by
    return "".join(f"{row.rstrip()}\n" for row in out.getvalue().rstrip("\n").split("\n"))


def _say(console: Console, text: str, style: str = "") -> None:
    """The terminal does the wrapping, so that a command can be copied and a sentence searched for."""
    console.print(Text(text, style), soft_wrap=True)


def _show(console: Console, block: Block) -> None:
    if caption := line(getattr(block, "caption", "")):
        _say(console, caption, "bold")
    match block:
        case Paragraph():
            _say(console, line(block.text))
        case Code():
            _say(console, "\n".join(f"  {row}" for row in lines(block.text).split("\n")))
        case Bullets():
            for item in block.items:
                _say(console, f"{'Warning: ' if block.warning else ''}{line(item)}", "yellow" if block.warning else "")
        case Table():
            _show_table(console, Table(block.columns, [[line(cell) for cell in row] for row in block.rows]))


def _show_table(console: Console, table: Table) -> None:
    if table.columns[-1].prose:
        for row in table.rows:
            facts = zip(table.columns[1:-1], row[1:-1], strict=True)
            said = ", ".join(f"{line(column.title)}: {cell}" for column, cell in facts)
            console.print(Text.assemble((row[0], _STYLES["bad"]), f"  ({said})\n  {row[-1]}"), soft_wrap=True)
        return
    heads = _heads(table)
    full = [max(cell_len(row[index]) for row in [*table.rows, *heads]) for index in range(len(table.columns))]
    least = [
        max([min(width, _LEAST_TEXT), *(cell_len(row[index]) for row in table.rows if column.numeric)])
        for index, (column, width) in enumerate(zip(table.columns, full, strict=True))
    ]
    for number, band in enumerate(_bands(table, least, console.width)):
        spare = console.width - sum(least[index] + _GAP for index in band) + _GAP
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), header_style="dim")
        for index in band:
            extra = max(0, min(spare, full[index] - least[index]))
            spare -= extra
            head = Text("\n".join(row[index] for row in heads).strip("\n"))
            justify = "right" if table.columns[index].numeric else "left"
            grid.add_column(head, justify=justify, width=least[index] + extra, overflow="fold")  # type: ignore[arg-type]
        for row in table.rows:
            grid.add_row(*(_cell(row[index], table.columns[index].status) for index in band))
        grid.width = console.width - spare  # never squeezed, even if one column alone is too wide
        if number:
            console.print()
        console.print(grid, crop=False)


def _heads(table: Table) -> list[list[str]]:
    return [[line(column.title) for column in table.columns], [line(column.subtitle) for column in table.columns]]


def _bands(table: Table, widths: list[int], room: int) -> list[list[int]]:
    """Indices of the columns of each table that fits. Each repeats the first, and keeps like columns together."""
    bands = [[0]]

    def fits(indices: list[int]) -> bool:
        return sum(widths[index] + _GAP for index in indices) - _GAP <= room

    for _, run in groupby(range(1, len(widths)), lambda index: table.columns[index].title):
        alike = list(run)
        for unit in [alike] if fits([0, *alike]) else [[index] for index in alike]:
            if len(bands[-1]) > 1 and not fits(bands[-1] + unit):
                bands.append([0])
            bands[-1] += unit
    return bands


def _cell(text: str, status: bool) -> Text:
    return Text(text, _STYLES[TONES[text]] if status and text in TONES else "")
