"""The table of what lm-eval found."""

from moebench.compare.accuracy import ACCURACY
from moebench.compare.document import Document, Row
from moebench.compare.launches import NOT_THE_MODELS
from moebench.report.blocks import Column, Footnotes, Paragraph, Part, Rank, Table
from moebench.report.text import MISSING, change, interval, known

_NAMES = [Column(title, numeric=False) for title in ("Case", "Task")]
_MEASURE = "lm-eval's measure is {}"
_COMPARED = "The change is the PR's accuracy over the base's, less one. Its interval covers the choice of questions."


def run_accuracy(rows: list[Row], footnotes: Footnotes) -> Part:
    cells = []
    for row, score in ((own, score) for own in rows for score in own.get("scores", ())):
        others = [f"by {measure}: {value:.2%}" for measure, value in score["other_measures"].items()]
        notes = [_MEASURE.format(score["measure"]), *others]
        labels = [label for label in row["labels"] if label in NOT_THE_MODELS]
        names = [_case(row["case"], labels, notes, footnotes), score["task"]]
        bounds = interval(score["low"], score["high"]).replace("+", "")
        cells.append([*names, _count(score["questions"]), _percent(score["accuracy"]), bounds])
    table = Table([*_NAMES, *map(Column, ("Questions", "Accuracy", "95% interval"))], cells)
    return Part("Accuracy", Rank.RESULTS, [table, *footnotes.blocks()] if cells else [])


def compared_accuracy(document: Document, footnotes: Footnotes) -> Part:
    cells = []
    for detail in (detail for detail in document.details if detail["metric"] == ACCURACY):
        notes = [detail["reason"] or _MEASURE.format(detail["measure"]), *detail["notes"]]
        names = [_case(detail["case"], detail["labels"], notes, footnotes), detail["name"]]
        shares = [_percent(detail["base"]), _percent(detail["pr"]), change(detail["delta"])]
        counts = [_count(detail[key]) for key in ("questions", "lost", "gained")]
        cells.append([*names, *counts, *shares, interval(detail["low"], detail["high"]), detail["verdict"]])
    columns = [*_NAMES, Column("Questions"), Column("Turned", "wrong"), Column("Turned", "right")]
    columns += [*map(Column, ("Base", "PR", "Change", "Interval")), Column("Verdict", numeric=False, status=True)]
    table = Table(columns, cells).without_blank_columns(MISSING)
    return Part("Accuracy", Rank.RESULTS, [table, *footnotes.blocks(), Paragraph(_COMPARED)] if cells else [])


def _case(name: str, labels: list[str], notes: list[str], footnotes: Footnotes) -> str:
    unreal = [f"with {label}, the replies are not a real model's, and neither is the accuracy" for label in labels]
    return " ".join(filter(None, [name, f"({', '.join(labels)})" if labels else "", footnotes.marks(unreal + notes)]))


def _percent(share: float | None) -> str:
    return f"{share:.2%}" if known(share) else MISSING


def _count(count: int | None) -> str:
    return MISSING if count is None else f"{count:,}"
