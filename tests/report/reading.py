"""Reads a Markdown report back as a person would, with names and footnotes filled in."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt

PARSER = MarkdownIt("commonmark").enable("table")
_MARK = re.compile(r"(?<!\S)\(\d+\)(?!\S)")


def above_the_fold(markdown):
    return re.sub(r"<details>.*?</details>", "", markdown, flags=re.DOTALL)


def _text(token):
    return "".join(child.content for child in token.children).replace("\u00a0", " ")


def sentences(markdown):
    """Paragraphs, items of lists and blocks of code, but no captions, and no chart or its key."""
    tokens = PARSER.parse(re.sub(r"```mermaid\n.*?```\n\n.*?\n", "", markdown, flags=re.DOTALL))
    prose = [token for before, token in pairwise(tokens) if before.type == "paragraph_open"]
    found = [_text(token) for token in prose if not token.content.startswith("**")]
    return found + [token.content for token in tokens if token.type == "fence"]


def rows(markdown):
    """Each maps its columns to its cells. Under `name` are the sorted words that say which row it is."""
    found, caption = [], ""
    for before, token in pairwise(PARSER.parse(markdown)):
        if token.type == "table_open":
            heads, above, notes = [], {}, _footnotes(markdown, token.map[0])
        elif token.type == "tr_open":
            cells = []
        elif before.type in ("th_open", "td_open"):
            (heads if before.type == "th_open" else cells).append(_text(token))
        elif token.type == "tr_close" and cells:
            row = dict(zip(heads, cells, strict=True))
            above |= {key: cell for key in ("Case", "Format", "Launch") if (cell := row.pop(key, ""))}
            tokens = f"tokens={row.pop('Tokens')}" if row.get("Tokens") else ""
            words = " ".join([caption, *above.values(), tokens]).split()
            found.append({key: _filled(cell, notes) for key, cell in row.items()} | {"name": sorted(words)})
        elif token.type in ("table_close", "heading_open", "html_block"):
            caption = ""
        elif before.type == "paragraph_open" and token.content.startswith("**"):
            caption = _text(token)
    return found


def _footnotes(markdown, line):
    """For a table at that line: the next footnote of each number, or else the last one before it."""
    lines = markdown.splitlines()
    nearest_last = [*lines[:line], *reversed(lines[line:])]
    return dict(sentences(text)[0].split(" ", 1) for text in nearest_last if re.match(r"- \(\d+\) ", text))


def _filled(cell, notes):
    """Footnotes may be numbered in any order."""
    return " ".join([_MARK.sub("", cell).strip(), *sorted(f"[{notes[mark]}]" for mark in _MARK.findall(cell))]).strip()
