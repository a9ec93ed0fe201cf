"""Markdown for GitHub, always short enough for a pull request's description."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from moebench.report.blocks import TONES, Block, Bullets, Chart, Code, Column, Image, Paragraph, Part, Rank, Table
from moebench.report.mermaid import mermaid
from moebench.report.text import QUOTED_CODE, clip, line, lines

LIMIT = 65_536  # GitHub counts characters; we count UTF-8 bytes, which are never fewer
_ROOM_FOR_NOTICE = 1_500
_FIRST_HELPING = 8  # pieces that each important part gets before any part gets more
_LONGEST_CELL, _LONGEST_SENTENCE = 400, 1_000

_HARMLESS = re.compile(r"(?:[^\W_]|[-+.,;:()%/='\"?!×±–→…\ufffd]|(?<=[^\W_])_(?=[^\W_]))+")
_LINKED = re.compile(r"://|www\.|gh-\d|:[\w+-]+:", re.IGNORECASE)
_BLOCK_MARK = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|(?<!\d)[-+=](?=[-= ]|$))")


def escape(text: str, limit: int = _LONGEST_SENTENCE) -> str:
    """What a message has in backticks stays code."""
    whole, pieces, start = clip(line(text), limit), [], 0
    for quoted in QUOTED_CODE.finditer(whole):
        pieces += [_prose(whole[start : quoted.start()]), quoted[0]]
        start = quoted.end()
    return " ".join(filter(None, [*pieces, _prose(whole[start:])]))


def _prose(text: str) -> str:
    """Words that could mean something go in code spans: a backslash stops neither a mention nor a reference."""
    runs = groupby(text.split(), _is_harmless)
    return " ".join(" ".join(words) if harmless else _span(" ".join(words)) for harmless, words in runs)


def _is_harmless(word: str) -> bool:
    return bool(_HARMLESS.fullmatch(word)) and not _LINKED.search(word)


def _span(text: str) -> str:
    ticks, pad = _backticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def _backticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _sentence(text: str) -> str:
    """For the start of a line, where a dash or a number would open a list."""
    return _BLOCK_MARK.sub(r"\1\\\2", escape(text))


def _fenced(text: str, language: str) -> str:
    fence = _backticks(text, 3)
    return f"{fence}{language}\n{text}\n{fence}\n"


def _heading(column: Column) -> str:
    words = [escape(text, 80) for text in (column.title, column.subtitle) if text]
    return "<br>".join(words).replace("|", "\\|")


def _cell(text: str, column: Column) -> str:
    if column.status and TONES.get(text) in ("good", "bad"):
        return f"**{text}**"
    as_code = column.code and clip(line(text), _LONGEST_CELL).strip()
    escaped = (_span(as_code) if as_code else escape(text, _LONGEST_CELL)).replace("|", "\\|")
    return escaped.replace(" to ", "\u00a0to\u00a0") if column.numeric else escaped


def _pieces(block: Block) -> Iterator[str]:
    """The block in pieces, such that any first few of them are whole Markdown."""
    caption = getattr(block, "caption", "")
    opening = f"\n**{escape(caption, _LONGEST_CELL)}**\n\n" if line(caption) else "\n"
    match block:
        case Paragraph():
            yield f"\n{_sentence(block.text)}\n"
        case Code():
            yield opening + _fenced(lines(block.text), "text")
        case Bullets():
            opening += "> [!WARNING]\n" if block.warning else ""
            for item in block.items:
                yield f"{opening}{'> ' if block.warning else ''}- {_sentence(item)}\n"
                opening = ""
        case Table():
            opening += _row([_heading(column) for column in block.columns])
            opening += _row(["--:" if column.numeric else ":--" for column in block.columns])
            for row in block.rows:
                yield opening + _row([_cell(*pair) for pair in zip(row, block.columns, strict=True)])
                opening = ""
        case Image():
            description = re.sub(r"[^\w ,.:%-]", "", line(block.description))
            yield f"\n![{description}](./{block.file.name})\n"
        case Chart():
            source, key = mermaid(block)
            entries = [*(f"{mark}: {escape(name, 120)}" for mark, name in key), escape(block.note)]
            between = " · " if block.intervals else "<br>"  # a comparison has one screen
            yield f"\n{_fenced(source, 'mermaid')}\n{between.join(filter(None, entries))}\n"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


@dataclass
class _Draft:
    """A part, of which the first pieces are kept."""

    part: Part
    waiting: Iterator[str]
    kept: list[str]
    cut: bool = False

    def frame(self, body: str) -> str:
        if self.part.folded:
            return f"\n<details>\n<summary>{html.escape(self.part.name)}</summary>\n{body}\n</details>\n"
        return f"\n#### {escape(self.part.name)}\n{body}" if self.part.titled else body

    def take(self, room: int, most: int | None = None) -> int:
        """Keeps pieces while they fit, and returns the room that is left."""
        while not self.cut and len(self.kept) != most and (piece := next(self.waiting, None)):
            size = len((piece if self.kept else self.frame(piece)).encode())
            self.cut = size > room
            if not self.cut:
                self.kept.append(piece)
                room -= size
        return room


def to_markdown(title: str, parts: list[Part], limit: int = LIMIT, page: str = "report.html") -> str:
    """`page` is where a reader finds what did not fit in `limit` bytes."""
    headline = f"### {escape(title)}\n"
    drafts = [_Draft(part, (p for block in part.blocks for p in _pieces(block)), []) for part in parts]
    ranked = sorted(drafts, key=lambda draft: draft.part.rank)
    room = limit - _ROOM_FOR_NOTICE - len(headline.encode())
    for draft in ranked:
        if draft.part.rank <= Rank.LOGS:  # so that a thousand broken cases do not hide every slower one
            room = draft.take(room, _FIRST_HELPING)
    for draft in ranked:
        room = draft.take(room)
    body = "".join(draft.frame("".join(draft.kept)) for draft in drafts if draft.kept)
    return headline + _notice([draft for draft in drafts if draft.cut], page) + body


def _notice(drafts: list[_Draft], page: str) -> str:
    if not drafts:
        return ""
    names = "; ".join(("the end" if draft.kept else "all") + f' of "{draft.part.name}"' for draft in drafts)
    return (
        f"\n> [!NOTE]\n> Shortened to fit GitHub's {LIMIT:,} characters. Left out: {escape(names, 600)}. "
        f"`{page}` and `--to json` have everything.\n"
    )
