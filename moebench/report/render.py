"""A document in each of its forms. Each imports its libraries only when it is asked for."""

from pathlib import Path

from moebench.errors import InputError, suggest
from moebench.files import write_whole
from moebench.report.data import to_csv, to_json
from moebench.report.document import Document
from moebench.report.markdown import to_markdown
from moebench.report.page import to_html
from moebench.report.sections import section_plots


def _to_table(document: Document) -> str:
    from moebench.report.terminal import to_terminal

    return to_terminal(document)


def _to_page(document: Document) -> str:
    return to_html(document, [(plot.description, plot.svg()) for plot in section_plots(document)])


FORMS = {"table": _to_table, "markdown": to_markdown, "json": to_json, "csv": to_csv, "html": _to_page}


def render(document: Document, to: str) -> str:
    """The text ends with a newline."""
    if to not in FORMS:
        raise InputError(f"unknown form of report '{to}'. {suggest(to, FORMS)}")
    return FORMS[to](document)


def write_reports(document: Document, folder: Path) -> list[Path]:
    """Writes report.md, report.html, and each plot that has something to show as PNG and SVG."""
    folder.mkdir(parents=True, exist_ok=True)
    markdown, page = folder / "report.md", folder / "report.html"
    write_whole(markdown, to_markdown(document))
    written, pictures = [markdown, page], []
    for plot in section_plots(document):
        png, svg = folder / f"{plot.name}.png", folder / f"{plot.name}.svg"
        png.write_bytes(plot.png())
        pictures.append((plot.description, plot.svg()))
        write_whole(svg, pictures[-1][1])
        written += [png, svg]
    write_whole(page, to_html(document, pictures))
    return written
