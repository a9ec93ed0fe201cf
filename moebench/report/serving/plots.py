"""The plot of serving rows: TTFT and TPOT side by side, a line a case."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.markers import CARETLEFT, CARETRIGHT

from moebench.compare.document import Document, Row
from moebench.report.plots.canvas import BAND, COLOURS, MUTED, PAPER, Plot, Sheet, label, left_out, style
from moebench.report.plots.ratio_axis import change_ticks, limits, margin_band
from moebench.report.ratios import log_change
from moebench.report.serving.details import is_too_wide
from moebench.report.serving.load_plot import load_plot
from moebench.report.text import change, duration, known

_MOST_CASES, _ROW_INCHES = 24, 0.42
_METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_KEY = "Lines are intervals, which an arrow continues. The grey band is the margin. The axes are logarithmic. "
_ARROW: dict[str, Any] = {"color": MUTED, "markersize": 6, "clip_on": False}
_MARKS = {"slower": (COLOURS[1], ">"), "faster": (COLOURS[0], "<")}


def plots(document: Document) -> list[Plot]:
    keys = ("delta",) if document.is_comparison else tuple(_METRICS)
    timed = {row["case"]: row["labels"] for row in document.rows if any(known(row[key]) for key in keys)}
    if not (cases := list(timed)[:_MOST_CASES]):
        return []
    title = "Change in TTFT and TPOT (left is faster)" if document.is_comparison else "TTFT and TPOT"
    device = [document.environment.device] if document.environment else []
    subtitle = _subtitle(device, [timed[case] for case in cases])
    footer = _KEY if document.is_comparison else "Medians. "
    height = _ROW_INCHES * len(cases)
    with style():
        sheet = Sheet(title, subtitle, Sheet.TOP + height + 0.85, footer + left_out(len(cases), len(timed)))
        for index, (metric, name) in enumerate(_METRICS.items()):
            axes = sheet.axes(2.6 + 2.7 * index, Sheet.TOP + 0.1, 2.45, height)
            rows = {row["case"]: row for row in document.rows if row.get("metric", metric) == metric}
            if document.is_comparison:
                _changes(axes, [rows[case] for case in cases], document.margin or 0)
            else:
                _times(axes, [rows[case][metric] for case in cases])
            axes.set_yticks(range(len(cases)), [label(case, 34, 2) if index == 0 else "" for case in cases], size=8.5)
            axes.set_ylim(len(cases) - 0.5, -0.7)
            axes.set_xlabel(name if document.is_comparison else f"{name}, ms")
    return [Plot("serving", title, sheet.figure), *load_plot(document, subtitle)]


def _subtitle(device: list[str], labels: list[list[str]]) -> str:
    """`labels` are by case."""
    words = list(dict.fromkeys(word for own in labels for word in own))
    of_all = [word for word in words if all(word in own for own in labels)]
    of_some = ", ".join(word for word in words if word not in of_all)
    return ". ".join(filter(None, [", ".join([*device, *of_all]), of_some and f"In some cases: {of_some}"]))


def _changes(axes: Axes, rows: list[Row], margin: float) -> None:
    changes = [None if is_too_wide(row) else log_change(row) for row in rows]
    axes.axvspan(*margin_band(margin), color=BAND, linewidth=0)
    axes.axvline(0, color=MUTED, linewidth=0.6)
    low, high = limits([*filter(None, changes)], margin)
    change_ticks(axes.xaxis, low, high, 5, between="\n")
    axes.set_xlim(low, high)
    for place, (row, found) in enumerate(zip(rows, changes, strict=True)):
        if found is None:
            words = "too noisy" if is_too_wide(row) else "no interval" if known(row["delta"]) else row["verdict"]
            axes.text(
                (low + high) / 2, place, words, ha="center", va="center", size=8, color=MUTED, backgroundcolor=PAPER
            )
            continue
        colour, marker = _MARKS.get(row["verdict"], (MUTED, "o"))
        axes.plot([found.low, found.high], [place, place], color=colour)
        axes.plot(found.estimate, place, marker, color=colour)
        axes.text(found.estimate, place - 0.16, change(row["delta"], 1), ha="center", size=8)
        if found.low < low:
            axes.plot(low, place, marker=CARETLEFT, **_ARROW)
        if found.high > high:
            axes.plot(high, place, marker=CARETRIGHT, **_ARROW)


def _times(axes: Axes, times: list[float | None]) -> None:
    bars = axes.barh(range(len(times)), [time or 0 for time in times], height=0.5, color=COLOURS[0])
    axes.bar_label(bars, [duration(time) for time in times], padding=3, size=8)
    axes.margins(x=0.25)
