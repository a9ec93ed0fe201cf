"""One HTML page that needs nothing else: no script, no fetch."""

import base64
import html
from importlib.resources import files

from moebench.compare.document import Document
from moebench.report.blocks import TONES, Block, Bullets, Chart, Code, Column, Paragraph, Part, Rank, Table
from moebench.report.text import line, lines

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LONG_CELL = 24  # characters, beyond which a word may break anywhere


def to_html(document: Document, parts: list[Part], pictures: list[tuple[str, str]]) -> str:
    """Each picture is a description and an SVG document."""
    body = [_part(part) for part in parts]
    place = next((index for index, part in enumerate(parts) if part.rank == Rank.CHART), len(parts))
    body[place:place] = [_picture(*picture) for picture in pictures]
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>moebench: {_text(document.headline)}</title>\n<style>\n{style}</style>\n</head>\n<body>\n"
        f"<h1>{_text(document.headline)}</h1>\n{''.join(body)}</body>\n</html>\n"
    )


def _text(text: str) -> str:
    return html.escape(line(text))


def _picture(description: str, svg: str) -> str:
    # As an image, each SVG keeps its ids and styles to itself.
    return (
        f'<img alt="{_text(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">\n'
    )


def _part(part: Part) -> str:
    body = "".join(map(_block, part.blocks))
    if part.folded:
        return f"<details>\n<summary>{_text(part.name)}</summary>\n{body}</details>\n"
    return f"<h2>{_text(part.name)}</h2>\n{body}" if part.titled else body


def _block(block: Block) -> str:
    caption = f"<h3>{text}</h3>\n" if (text := _text(getattr(block, "caption", ""))) else ""
    match block:
        case Paragraph():
            return f"<p>{_text(block.text)}</p>\n"
        case Code():
            return f"{caption}<pre>{html.escape(lines(block.text))}</pre>\n"
        case Bullets():
            opening = '<ul class="warning">' if block.warning else "<ul>"
            return f"{caption}{opening}{''.join(f'<li>{_text(item)}</li>' for item in block.items)}</ul>\n"
        case Table():
            head = "".join(map(_heading, block.columns))
            rows = "".join(f"<tr>{''.join(map(_cell, row, block.columns))}</tr>\n" for row in block.rows)
            table = f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{rows}</tbody></table>"
            return f'{caption}<div class="scroll">{table}</div>\n'
        case Chart():
            return ""  # the plots say more


def _heading(column: Column) -> str:
    subtitle = f" <small>{_text(column.subtitle)}</small>" if column.subtitle else ""
    return f"<th{_classes('number' if column.numeric else '')}>{_text(column.title)}{subtitle}</th>"


def _cell(text: str, column: Column) -> str:
    layout = "number" if column.numeric else "long" if len(text) > _LONG_CELL else ""
    return f"<td{_classes(layout, TONES.get(text, '') if column.status else '')}>{_text(text)}</td>"


def _classes(*names: str) -> str:
    return f' class="{" ".join(filter(None, names))}"' if any(names) else ""
