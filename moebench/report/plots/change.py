"""Against tokens: the change with its interval or, for a run, the ratio between backends. One panel per format."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.markers import CARETDOWN, CARETUP

from moebench.common import grouped
from moebench.compare.document import Document
from moebench.report.kernel.stages import stage_sweeps
from moebench.report.plots.canvas import BAND, COLOURS, MARKERS, MUTED, PAPER, Plot, Sheet, label, left_out, token_axis
from moebench.report.plots.ratio_axis import change_ticks, limits, margin_band, speed_ticks
from moebench.report.ratios import log_change
from moebench.report.sweeps import CHANGED, Sweep, rivals
from moebench.report.text import known

_MOST_PANELS = 6
_LEFT, _PANEL_WIDTH = 0.95, 5.0


@dataclass(frozen=True)
class _Line:
    name: str
    sweep: Sweep
    peer: str = ""

    @property
    def tokens(self) -> list[int]:
        return [tokens for tokens in self.sweep.tokens if tokens is not None]


_Painter = Callable[[Axes, _Line, list[float], int], None]  # given the line's places and the index of its colour


def stage_plot(document: Document, sweeps: list[Sweep], setting: str) -> Plot | None:
    stages = stage_sweeps(document, sweeps)
    rows = [row for sweep in stages for row in sweep.cells.values()]
    return change_plot(replace(document, rows=rows), stages, setting, "stages", "a stage's time")


def overview_plot(document: Document, sweeps: list[Sweep], setting: str) -> Plot | None:
    """Where the change plot has several panels, one that fits a screen: the sweeps that changed most."""
    if len(_panels(lines := _change_lines(sweeps))) < 2:
        return None
    most = sorted((line.sweep for line in lines), key=lambda sweep: sweep.interest)[: len(COLOURS)]
    merged = [replace(sweep, name=f"{sweep.name} {sweep.format}".strip(), format="") for sweep in most]
    return change_plot(document, merged, setting, "overview")


def change_plot(
    document: Document, sweeps: list[Sweep], setting: str, name: str = "change", of: str = "time"
) -> Plot | None:
    """A case without an interval is left out."""
    panels = _panels(_change_lines(sweeps))
    rows = [[row for line in panel for row in line.sweep.cells.values()] for panel in panels]
    changes = [[*filter(None, map(log_change, own))] for own in rows]
    if not any(changes):
        return None
    margin, broke = document.margin or 0, sum(row.get("verdict") == "broke" for own in rows for row in own)
    key = [
        "Bars: intervals, which an arrow continues. Filled: slower or faster. Hollow: not shown to have changed.",
        f"Band: the ±{100 * margin:g}% margin." if margin else "",
        "×: broke." if broke else "",
        left_out(sum(map(len, changes)) + broke, len(document.rows)),
    ]
    title = f"Change in {of}, PR against base"
    subtitle = ". ".join(filter(None, [setting, "Below zero is faster. The axis is logarithmic."]))
    sheet, all_axes = _draw(title, subtitle, " ".join(filter(None, key)), panels, _paint_change)
    for axes, own in zip(all_axes, changes, strict=True):
        axes.axhline(0, color=MUTED, linewidth=0.8, zorder=1)
        axes.axhspan(*margin_band(margin), color=BAND, linewidth=0, zorder=0)
        low, high = limits(own, margin)
        change_ticks(axes.yaxis, low, high, 6 if len(panels) > 1 else 9)
        axes.set_ylim(low, high)
        _mark_cut_intervals(axes, low, high)
    return Plot(name, f"{title}, with its interval, against tokens", sheet.figure)


def _change_lines(sweeps: list[Sweep]) -> list[_Line]:
    """A sweep with nothing to draw gets no colour, panel or name in the legend."""
    return [
        _Line(sweep.name, sweep)
        for sweep in sweeps
        if any(log_change(row) or row.get("verdict") == "broke" for row in sweep.cells.values())
    ]


def _mark_cut_intervals(axes: Axes, low: float, high: float) -> None:
    for bars in (each for each in axes.collections if isinstance(each, LineCollection)):
        for (x, bottom), (_, top) in bars.get_segments():
            for is_cut, edge, arrow in ((bottom < low, low, CARETDOWN), (top > high, high, CARETUP)):
                if is_cut:
                    axes.plot(x, edge, marker=arrow, color=bars.get_edgecolor()[0], clip_on=False)


def speedup_plot(document: Document, sweeps: list[Sweep], setting: str) -> Plot | None:
    first, other, pairs = rivals(sweeps)
    if not pairs:
        return None
    panels = _panels([_Line(*pair) for pair in pairs])
    cases = {
        id(row) for panel in panels for line in panel for (_, backend), row in line.sweep.cells.items()
        if backend in (line.peer, line.sweep.backends[0])
    }  # fmt: skip
    title = f"Speed of {first} against {other}"
    subtitle = ". ".join(filter(None, [setting, f"Above 1×, {first} is faster. The axis is logarithmic."]))
    footer = f"Ratios of medians from one run, without intervals. {left_out(len(cases), len(document.rows))}"
    sheet, all_axes = _draw(title, subtitle, footer, panels, _paint_speedup)
    for axes in all_axes:
        axes.axhline(0, color=MUTED, linewidth=0.8, zorder=1)
        low, high = min(axes.dataLim.ymin, 0), max(axes.dataLim.ymax, 0)
        room = max(0.12 * (high - low), 0.05)
        speed_ticks(axes.yaxis, low - room, high + room, 6 if len(panels) > 1 else 9)
        axes.set_ylim(low - room, high + room)
    return Plot("speedup", f"{title}, against tokens", sheet.figure)


def _panels(lines: list[_Line]) -> list[list[_Line]]:
    """As many lines as there are colours. If there is no room for all, those that changed most stay."""
    size = len(COLOURS)
    panels = []
    for alike in grouped(lines, lambda line: line.sweep.format).values():
        alike = sorted(alike, key=lambda line: line.sweep.interest) if len(alike) > size else alike
        panels += [(start, alike[start : start + size]) for start in range(0, len(alike), size)]
    if len(panels) > _MOST_PANELS:
        panels.sort(key=lambda panel: (min(line.sweep.interest for line in panel[1]), panel[0]))
    return [panel for _, panel in panels[:_MOST_PANELS]]


def _draw(
    title: str, subtitle: str, footer: str, panels: list[list[_Line]], paint: _Painter
) -> tuple[Sheet, list[Axes]]:
    height = 2.6 if len(panels) == 1 else 1.7
    pitch = height + 0.6
    sheet = Sheet(title, subtitle, Sheet.TOP + pitch * len(panels) + 0.25, footer)
    names = list(dict.fromkeys(line.name for panel in panels for line in panel))
    counts = {tokens for panel in panels for line in panel for tokens in line.tokens}
    all_axes = []
    for number, panel in enumerate(panels):
        top = Sheet.TOP + pitch * number + 0.25
        sheet.write(_LEFT, top - 0.22, label(panel[0].sweep.format, 60), weight="bold")
        axes = sheet.axes(_LEFT, top, _PANEL_WIDTH, height)
        axes.xaxis.set_label_coords(0.5, -0.27 / height)  # else every tick is measured once more
        axes.yaxis.set_label_coords(0, 0.5)
        places = token_axis(axes, counts, _PANEL_WIDTH)
        entries: list[tuple[Artist, str]] = []
        step = _stagger(list(places.values()), len(panel)) if paint is _paint_change else 0
        for index, line in enumerate(panel):
            pen = names.index(line.name) if len(names) <= len(COLOURS) else index
            paint(axes, line, [places[tokens] + step * (index - (len(panel) - 1) / 2) for tokens in line.tokens], pen)
            handle = Line2D([], [], color=COLOURS[pen], marker=MARKERS[pen])
            entries.append((handle, label(line.name, 22, 2 if len(panel) > 3 else 3)))
        sheet.legend(_LEFT + _PANEL_WIDTH + 0.1, top, entries)
        all_axes.append(axes)
    all_axes[-1].set_xlabel("Tokens")
    return sheet, all_axes


def _stagger(places: list[float], lines: int) -> float:
    """How far apart lines stand, so that one interval hides no other, yet each stays nearest its own token count."""
    least_gap = min((right - left for left, right in pairwise(places)), default=1.0)
    return min(0.016 * (places[-1] - places[0] + 1.2), 0.9 * min(least_gap, 1.0) / lines)


def _paint_change(axes: Axes, line: _Line, places: list[float], pen: int) -> None:
    rows = [line.sweep.at(tokens) for tokens in line.tokens]
    delta, low, high = zip(*(log_change(row) or (math.nan,) * 3 for row in rows), strict=True)
    colour = COLOURS[pen]
    axes.plot(places, delta, color=colour, linewidth=1.1, alpha=0.7)
    bars = [(x, bottom, top) for x, bottom, top in zip(places, low, high, strict=True) if known(bottom + top)]
    if bars:
        axes.vlines(*zip(*bars, strict=True), color=colour, linewidth=1.4, zorder=3)
    for changed in (False, True):
        chosen = [
            y if (row.get("verdict") in CHANGED) == changed else math.nan for y, row in zip(delta, rows, strict=True)
        ]
        face = colour if changed else PAPER
        axes.plot(places, chosen, linestyle="", marker=MARKERS[pen], color=colour, markerfacecolor=face, zorder=4)
    for x, row in zip(places, rows, strict=True):
        if row.get("verdict") == "broke":
            axes.text(x, 1, "×", transform=axes.get_xaxis_transform(), color=colour, size=14, weight="bold",
                      ha="center", va="center")  # fmt: skip


def _paint_speedup(axes: Axes, line: _Line, places: list[float], pen: int) -> None:
    ratios = [math.log(line.sweep.speedup(tokens, line.peer) or math.nan) for tokens in line.tokens]
    axes.plot(places, ratios, color=COLOURS[pen], marker=MARKERS[pen])
