"""Which cards a row was measured on, and what a report says when there were several."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from moebench.report.document import Document
from moebench.results.records import Record
from moebench.results.store import Run


def cards_of(records: Iterable[Record]) -> list[str] | None:
    return sorted({record.card for record in records if record.card}) or None


def with_cards(document: Document, runs: Sequence[Run]) -> Document:
    """Kernel rows come with their cards, which spares a large run a second reading. Other rows get theirs here."""

    def look_up(case: str) -> list[str] | None:
        return cards_of(record for run in runs for record in run.records.get(case, []))

    rows = [row if "cards" in row else row | {"cards": look_up(row["case"])} for row in document.rows]
    count = len({card for row in rows for card in row["cards"] or ()})
    interleaved = any(run.header.rule for run in runs)
    meaning = "each pair shared one card" if interleaved else "a difference between times may be one between cards"
    notes = [f"Measured on {count} cards; {meaning}."] if count > 1 else []
    return replace(document, rows=rows, notes=[*document.notes, *notes])
