"""A document in each of its forms. Each imports its libraries only when it is asked for."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from moebench.compare.document import Document
from moebench.errors import InputError, suggest
from moebench.files import write_whole
from moebench.report.blocks import Image, Part
from moebench.report.data import to_csv, to_json
from moebench.report.markdown import to_markdown
from moebench.report.outline import outline, with_plots
from moebench.report.page import to_html
from moebench.report.sections import section_plots
from moebench.report.terminal import to_terminal

if TYPE_CHECKING:
    from moebench.report.plots.canvas import Plot

FORMS = ("table", "markdown", "json", "csv", "html")
PAGES = ("report.md", "report.html")


class Report:
    """Lays out and draws a document once, however many forms are taken from it."""

    def __init__(self, document: Document) -> None:
        self.document = document

    def text(self, to: str) -> str:
        """It ends with a newline."""
        if to not in FORMS:
            raise InputError(f"unknown form of report '{to}'. {suggest(to, FORMS)}")
        if to in ("markdown", "html"):
            return self._markdown if to == "markdown" else self._page
        if to == "table":
            return to_terminal(self.document.headline, outline(self.document, terminal=True))
        return {"json": to_json, "csv": to_csv}[to](self.document)

    def write(self, folder: Path) -> list[Path]:
        """Writes report.md, report.html, and each plot that has something to show as PNG and SVG."""
        folder.mkdir(parents=True, exist_ok=True)
        markdown, page = (folder / name for name in PAGES)
        write_whole(markdown, self._markdown)
        written = [markdown, page]
        for plot, drawing in self._plots:
            png, svg = folder / f"{plot.name}.png", folder / f"{plot.name}.svg"
            png.write_bytes(plot.png())
            write_whole(svg, drawing)
            written += [png, svg]
        write_whole(page, self._page)
        return written

    def images(self, folder: Path) -> list[Image]:
        """Writes the plots there as PNG."""
        images = []
        for plot, _ in self._plots:
            images.append(Image(plot.description, folder / f"moebench-{plot.name}.png"))
            images[-1].file.write_bytes(plot.png())
        return images

    def markdown(self, limit: int, images: Sequence[Image]) -> str:
        """In at most that many bytes. Any images take the place of the Mermaid chart."""
        parts = with_plots(self._parts, images) if images else self._parts
        return to_markdown(self.document.headline, parts, limit)

    @cached_property
    def _parts(self) -> list[Part]:
        return outline(self.document)

    @cached_property
    def _markdown(self) -> str:
        return to_markdown(self.document.headline, self._parts)

    @cached_property
    def _plots(self) -> list[tuple["Plot", str]]:
        return [(plot, plot.svg()) for plot in section_plots(self.document)]

    @cached_property
    def _page(self) -> str:
        images = [Image(plot.description, Path(f"{plot.name}.svg"), svg) for plot, svg in self._plots]
        return to_html(self.document.headline, with_plots(self._parts, images, self.document.is_comparison))
