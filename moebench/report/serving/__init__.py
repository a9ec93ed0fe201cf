"""The section for rows of `kind: serving`, and the code that makes those rows."""

from moebench.report.blocks import Part
from moebench.report.document import Document
from moebench.report.serving.tables import comparison_parts, run_parts


def parts(document: Document, terminal: bool) -> list[Part]:
    return (comparison_parts if document.is_comparison else run_parts)(document)
