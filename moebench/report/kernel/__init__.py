"""The section for rows of `kind: kernel`."""

from moebench.report.blocks import Part
from moebench.report.document import Document
from moebench.report.kernel.comparison import comparison_parts
from moebench.report.kernel.run import run_parts


def parts(document: Document, terminal: bool) -> list[Part]:
    return (comparison_parts if document.is_comparison else run_parts)(document, terminal)
