"""A document in each of its forms."""

from pathlib import Path

from moebench.files import write_whole
from moebench.report.data import to_csv, to_json
from moebench.report.document import Document


def render(document: Document, to: str) -> str:
    if to == "json":
        return to_json(document)
    return to_csv(document) if to == "csv" else f"{document.headline}\n\n{to_csv(document)}"


def write_reports(document: Document, folder: Path) -> list[Path]:
    write_whole(folder / "report.md", render(document, "markdown"))
    return [folder / "report.md"]
