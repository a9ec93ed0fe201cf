"""One HTML page that needs nothing else: it fetches nothing."""

import base64
import hashlib
import html
from collections.abc import Mapping
from functools import partial
from importlib.resources import files

from moebench.report.blocks import TONES, Block, Bullets, Chart, Code, Column, Image, Paragraph, Part, Table
from moebench.report.text import QUOTED_CODE, line, lines

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LONG_CELL = 24  # characters, beyond which a word may break anywhere


def to_html(headline: str, parts: list[Part]) -> str:
    return whole_page(headline, "".join(part_html(part, {}) for part in parts))


def whole_page(headline: str, body: str, more_style: str = "", script: str = "") -> str:
    """The browser is told to run that script and no other."""
    style, policy = files(__package__).joinpath("page.css").read_text(encoding="utf-8") + more_style, _POLICY
    if script:
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
        body += f"<script>{script}</script>\n"
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>moebench: {_text(headline)}</title>\n<style>\n{style}</style>\n</head>\n<body>\n"
        f"<h1>{_text(headline)}</h1>\n{body}</body>\n</html>\n"
    )


def _text(text: str) -> str:
    return html.escape(line(text))


def _prose(text: str) -> str:
    return QUOTED_CODE.sub(r"\1<code>\2</code>\3", _text(text))


def _picture(description: str, svg: str) -> str:
    # As an image, each SVG keeps its ids and styles to itself.
    return (
        f'<img alt="{_text(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}">\n'
    )


def _linked(text: str, links: Mapping[str, str]) -> str:
    return f'<a href="{html.escape(links[text])}">{_text(text)}</a>' if text in links else _prose(text)


def part_html(part: Part, links: Mapping[str, str]) -> str:
    """A cell, or a word of a caption, that is in `links` leads to that address."""
    body = "".join(_block(block, links) for block in part.blocks)
    if part.folded:
        return f"<details>\n<summary>{_text(part.name)}</summary>\n{body}</details>\n"
    return f"<h2>{_text(part.name)}</h2>\n{body}" if part.titled else body


def _block(block: Block, links: Mapping[str, str]) -> str:
    words = [_linked(word, links) for word in line(getattr(block, "caption", "")).split()]
    caption = f"<h3>{' '.join(words)}</h3>\n" if words else ""
    match block:
        case Paragraph():
            return f"<p>{_prose(block.text)}</p>\n"
        case Code():
            return f"{caption}<pre>{html.escape(lines(block.text))}</pre>\n"
        case Bullets():
            opening = '<ul class="warning">' if block.warning else "<ul>"
            return f"{caption}{opening}{''.join(f'<li>{_prose(item)}</li>' for item in block.items)}</ul>\n"
        case Table():
            head = "".join(map(_heading, block.columns))
            cell = partial(_cell, links=links)
            rows = "".join(f"<tr>{''.join(map(cell, row, block.columns))}</tr>\n" for row in block.rows)
            table = f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{rows}</tbody></table>"
            return f'{caption}<div class="scroll">{table}</div>\n'
        case Image():
            return _picture(block.description, block.svg)
        case Chart():
            return ""  # the plots say more


def _heading(column: Column) -> str:
    subtitle = f" <small>{_text(column.subtitle)}</small>" if column.subtitle else ""
    return f"<th{_classes('number' if column.numeric else '')}>{_text(column.title)}{subtitle}</th>"


def _cell(text: str, column: Column, links: Mapping[str, str]) -> str:
    layout = "number" if column.numeric else "long" if len(text) > _LONG_CELL else ""
    return f"<td{_classes(layout, TONES.get(text, '') if column.status else '')}>{_linked(text, links)}</td>"


def _classes(*names: str) -> str:
    return f' class="{" ".join(filter(None, names))}"' if any(names) else ""
