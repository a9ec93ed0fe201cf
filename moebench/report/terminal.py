"""Text for a terminal or a pipe. A table that is too wide goes on below itself, so nothing is cut."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, zip_longest

import click

from moebench.report.blocks import TONES, Block, Bullets, Code, Column, Paragraph, Part, Table
from moebench.report.text import line, lines

_STYLES = {
    "bad": click.style("{}", "red", bold=True),
    "good": click.style("{}", "blue", bold=True),
    "open": click.style("{}", "yellow"),
    "title": click.style("{}", bold=True, underline=True),
    "caption": click.style("{}", bold=True),
    "head": click.style("{}", dim=True),
}
_PIPE_WIDTH, _LEAST_WIDTH = 160, 40
_GAP = 2
_LEAST_TEXT = 24  # a column of names or sentences wraps down to this


@dataclass(frozen=True)
class _Screen:
    width: int
    colour: bool

    def paint(self, text: str, style: str | None) -> str:
        return _STYLES[style].format(text) if self.colour and style and text else text


def to_terminal(headline: str, parts: list[Part]) -> str:
    """Sentences are left for the terminal to wrap, so that a command can be copied and a sentence searched for."""
    colour = sys.stdout is not None and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    width = max(_LEAST_WIDTH, shutil.get_terminal_size((_PIPE_WIDTH, 24)).columns)
    screen, out = _Screen(width, colour and os.environ.get("TERM") != "dumb"), []
    for part in parts:
        if part.titled:
            out.append(screen.paint(line(part.name), "title"))
        for block in part.blocks:
            out += [*_block(screen, block), ""]
    out.append(screen.paint(line(headline), "caption"))  # last, where the eye is after a long table
    return "".join(f"{row.rstrip()}\n" for row in out)


def _block(screen: _Screen, block: Block) -> Iterator[str]:
    if caption := line(getattr(block, "caption", "")):
        yield screen.paint(caption, "caption")
    match block:
        case Paragraph():
            yield line(block.text)
        case Code():
            yield from (f"  {row}".expandtabs() for row in lines(block.text).split("\n"))
        case Bullets():
            for item in block.items:
                yield screen.paint(f"Warning: {line(item)}", "open") if block.warning else line(item)
        case Table():
            table = Table(block.columns, [list(map(line, row)) for row in block.rows])
            yield from (_sentences if table.columns[-1].prose else _table)(screen, table)


def _sentences(screen: _Screen, table: Table) -> Iterator[str]:
    for row in table.rows:
        facts = zip(table.columns[1:-1], row[1:-1], strict=True)
        yield f"{screen.paint(row[0], 'bad')}  ({', '.join(f'{line(column.title)}: {cell}' for column, cell in facts)})"
        yield f"  {row[-1]}"


def _table(screen: _Screen, table: Table) -> Iterator[str]:
    """Laid out here, a column at a time: rich's tables take milliseconds for each row."""
    heads = list(zip(*_heads(table), strict=True))
    cells = [[row[index] for row in table.rows] for index in range(len(heads))]
    longest = [max(map(_width, column), default=0) for column in cells]
    full = [max(most, *map(_width, head)) for most, head in zip(longest, heads, strict=True)]
    least = [
        max(min(width, _LEAST_TEXT), most if column.numeric else 0, 1)
        for column, width, most in zip(table.columns, full, longest, strict=True)
    ]
    for number, band in enumerate(_bands(table, least, screen.width)):
        spare = screen.width - sum(least[index] + _GAP for index in band) + _GAP
        titles, bodies = [], []
        for index in band:
            column, width = table.columns[index], least[index] + max(0, min(spare, full[index] - least[index]))
            spare -= width - least[index]
            head = [piece for text in heads[index] if text for piece in _cell(screen, text, width, column, "head")]
            titles.append(head or [" " * width])
            tones = TONES if column.status else {}
            bodies.append([_cell(screen, text, width, column, tones.get(text)) for text in cells[index]])
        blanks = [" " * _width(click.unstyle(title[0])) for title in titles]
        yield from [""] if number else []
        yield from reversed(list(_side_by_side([title[::-1] for title in titles], blanks)))  # on the rule
        yield "─" * (screen.width - spare)
        for row in zip(*bodies, strict=True):
            yield from _side_by_side(row, blanks)


def _side_by_side(cells: Sequence[list[str]], blanks: list[str]) -> Iterator[str]:
    for pieces in zip_longest(*cells):
        yield (" " * _GAP).join([piece or blank for piece, blank in zip(pieces, blanks, strict=True)])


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


def _cell(screen: _Screen, text: str, width: int, column: Column, style: str | None) -> list[str]:
    """Its lines, each padded to the width."""
    if (room := width - _width(text)) >= 0:
        text = screen.paint(text, style)
        return [" " * room + text if column.numeric else text + " " * room]
    letters = width if _width(text) == len(text) else max(1, width // 2)
    pieces = textwrap.wrap(text, letters, break_on_hyphens=False)
    return [_cell(screen, piece, max(width, _width(piece)), column, style)[0] for piece in pieces]


def _width(text: str) -> int:
    return len(text) if text.isascii() else _wide_width(text)


@lru_cache(maxsize=4096)
def _wide_width(text: str) -> int:
    from rich.cells import cell_len

    return cell_len(text)
