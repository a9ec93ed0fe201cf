"""Tokens by experts, one panel per format. Shapes with the same number of experts keep a row each."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from matplotlib.collections import PatchCollection
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_hex
from matplotlib.patches import Rectangle

from moebench.common import grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import TONES
from moebench.report.plots.canvas import BAND, INK, MUTED, PAPER, WIDTH, Plot, Sheet, label, left_out, short_count
from moebench.report.ratios import chartable, log_change
from moebench.report.sweeps import CHANGED, Sweep, interest, rivals
from moebench.report.text import change, interval, known, number, share, times

_MOST_PANELS, _MOST_ROWS, _MOST_COLUMNS = 8, 32, 14
_LEFT, _ROW_HEIGHT = 2.35, 0.32
_CENTRED = {"ha": "center", "va": "center"}
_BETTER_TO_WORSE = LinearSegmentedColormap.from_list("change", ["#0069a6", "#fafafa", "#c85400"])
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("level", ["#f4faf7", "#9ad6c0", "#00684d"])


@dataclass(frozen=True)
class _Cell:
    text: str
    value: float | None = None  # None is left grey
    cases: tuple[int, ...] = ()  # identities of the rows that it stands for
    below: str = ""  # in smaller type


@dataclass(frozen=True)
class _Strip:
    name: str
    sweep: Sweep
    cells: dict[int, _Cell]


@dataclass(frozen=True)
class _Map:
    title: str
    key: str
    strips: list[_Strip]
    colours: Colormap
    span: Callable[[list[float]], tuple[float, float]]  # the values at the two ends of the colours


def heatmap(document: Document, sweeps: list[Sweep], setting: str) -> Plot | None:
    content = _changes(sweeps) if document.is_comparison else _ratios(sweeps) or _single(sweeps)
    strips = _chosen(content.strips)
    counts = _columns(strips)
    cells = [strip.cells[count] for strip in strips for count in counts if count in strip.cells]
    if not cells:
        return None
    low, high = content.span([cell.value for cell in cells if cell.value is not None] or [0.0])
    panels = grouped(strips, lambda strip: strip.sweep.format)
    footer = f"{content.key} {left_out(len({case for cell in cells for case in cell.cases}), len(document.rows))}"
    height = Sheet.TOP + 0.42 * len(panels) + _ROW_HEIGHT * len(strips)
    subtitle = ". ".join(filter(None, [setting, "Tokens across, experts down."]))
    sheet = Sheet(content.title, subtitle, height + 0.05, footer)
    width = min(1.0, (WIDTH - _LEFT - 0.15) / len(counts))
    size = 8.5 if width > 0.55 else 7
    boxes, top = [], Sheet.TOP
    for format, panel in panels.items():
        sheet.write(0.15, top + 0.13, label(format, 18), weight="bold", va="center")
        for column, count in enumerate(counts):
            sheet.write(
                _LEFT + width * (column + 0.5), top + 0.13, short_count(count), color=MUTED, size=8.5, **_CENTRED
            )
        top += 0.26
        for strip in sorted(panel, key=lambda strip: strip.sweep.experts or 0):
            middle = top + _ROW_HEIGHT / 2
            sheet.write(0.15, middle, label(strip.name, 26, 2), size=8, va="center", color=MUTED, linespacing=1.0)
            sheet.write(_LEFT - 0.08, middle, f"E={strip.sweep.experts or '?'}", size=8.5, va="center", ha="right")
            for column, count in enumerate(counts):
                if cell := strip.cells.get(count):
                    fill, ink = _paints(content.colours, cell, low, high)
                    left = _LEFT + width * column
                    corner = ((left + 0.012) / WIDTH, 1 - (top + _ROW_HEIGHT - 0.012) / sheet.height)
                    extent = ((width - 0.024) / WIDTH, (_ROW_HEIGHT - 0.024) / sheet.height)
                    boxes.append(Rectangle(corner, *extent, facecolor=fill, linewidth=0))
                    fitting = min(size, 104 * width / max(1, len(cell.text)))
                    centre, lift = left + width / 2, 0.055 * bool(cell.below)
                    sheet.write(centre, middle - lift, cell.text, color=ink, size=fitting, **_CENTRED)
                    if cell.below:
                        fitting = min(6.5, 110 * width / len(cell.below))
                        sheet.write(centre, middle + 0.08, cell.below, color=ink, size=fitting, **_CENTRED)
            top += _ROW_HEIGHT
        top += 0.16
    sheet.figure.add_artist(PatchCollection(boxes, match_original=True, transform=sheet.figure.transFigure, zorder=0))
    return Plot("heatmap", f"{content.title}, by tokens and experts", sheet.figure)


def _paints(colours: Colormap, cell: _Cell, low: float, high: float) -> tuple[str, str]:
    """A cell's fill and ink. A coloured cell keeps both in the dark, so its ink is neither INK nor PAPER."""
    if cell.value is None:
        return (INK, PAPER) if TONES.get(cell.text) == "bad" else (BAND, INK)
    fill = colours((cell.value - low) / (high - low) if high > low else 0.5)
    return to_hex(fill), "#111111" if 0.3 * fill[0] + 0.59 * fill[1] + 0.11 * fill[2] > 0.5 else "#fefefe"


def _chosen(strips: list[_Strip]) -> list[_Strip]:
    ranked = sorted(strips, key=lambda strip: strip.sweep.interest)
    formats = list(dict.fromkeys(strip.sweep.format for strip in ranked))[:_MOST_PANELS]
    kept = {id(strip) for strip in [strip for strip in ranked if strip.sweep.format in formats][:_MOST_ROWS]}
    return [strip for strip in strips if id(strip) in kept]


def _columns(strips: list[_Strip]) -> list[int]:
    counts = sorted({count for strip in strips for count in strip.cells})
    if len(counts) <= _MOST_COLUMNS:
        return counts
    spread = {counts[round(index * (len(counts) - 1) / (_MOST_COLUMNS - 1))] for index in range(_MOST_COLUMNS)}
    counts.sort(key=lambda count: (min(interest(strip.sweep.at(count)) for strip in strips), count not in spread))
    return sorted(counts[:_MOST_COLUMNS])


def _around_zero(least: float) -> Callable[[list[float]], tuple[float, float]]:
    """The least span keeps a small difference from taking the strongest colour."""
    return lambda values: (-(reach := max(least, *map(abs, values))), reach)


def _changes(sweeps: list[Sweep]) -> _Map:
    strips = [
        _Strip(sweep.name, sweep, {tokens or 0: _change(row) for (tokens, _), row in sweep.cells.items()})
        for sweep in sweeps
    ]
    key = "Blue: faster. Orange: slower. Grey: not shown to have changed; ? is unresolved."
    key += " Small type: the interval, in %."
    return _Map("Change in time, PR against base", key, strips, _BETTER_TO_WORSE, _around_zero(0.05))


def _change(row: Row) -> _Cell:
    delta, verdict = row.get("delta"), row.get("verdict")
    if not known(delta):
        return _Cell(verdict or "not run", None, (id(row),))
    if (found := log_change(row)) is None:
        return _Cell("no interval", None, (id(row),))
    if not chartable(row):
        return _Cell("too noisy", None, (id(row),))
    text = change(delta, 1) + ("" if verdict in (*CHANGED, "same") else "?")
    bounds = interval(row["low"], row["high"], 1).replace("%", "")
    return _Cell(text, found.estimate if verdict in CHANGED else None, (id(row),), bounds)


def _ratios(sweeps: list[Sweep]) -> _Map | None:
    first, other, pairs = rivals(sweeps)
    if not pairs:
        return None
    strips = [
        _Strip(name, sweep, {tokens or 0: _ratio(sweep, tokens, peer) for tokens in sweep.tokens})
        for name, sweep, peer in pairs
    ]
    title = f"Speed of {first} against {other}"
    key = f"Blue: {first} is faster. Orange: it is slower. No intervals."
    return _Map(title, key, strips, _BETTER_TO_WORSE, _around_zero(0.4))


def _ratio(sweep: Sweep, tokens: int | None, peer: str) -> _Cell:
    rows = [sweep.at(tokens, backend) for backend in (sweep.backends[0], peer)]
    cases, ratio = tuple(id(row) for row in rows if row), sweep.speedup(tokens, peer)
    if ratio:
        return _Cell(times(ratio), -math.log(ratio), cases)
    return _Cell(next((row.get("status") or "not run" for row in rows if row.get("status") != "ok"), "–"), None, cases)


def _single(sweeps: list[Sweep]) -> _Map:
    """With no two backends to compare: the share of the roofline or, without one, the time."""
    shares = any(known(row.get("roofline_share")) for sweep in sweeps for row in sweep.cells.values())
    several = len({backend for sweep in sweeps for backend in sweep.backends}) > 1
    strips = [
        _Strip(
            f"{sweep.name} {backend}" if several else sweep.name,
            sweep,
            {tokens or 0: _measured(row, shares) for tokens in sweep.tokens if (row := sweep.at(tokens, backend))},
        )
        for sweep in sweeps
        for backend in sweep.backends
    ]
    of = "" if several else f", {sweeps[0].backends[0]}".rstrip(", ")
    colours = _LOW_TO_HIGH
    if shares:
        return _Map(f"Share of the measured roofline{of}", "Darker is closer to it.", strips, colours, lambda _: (0, 1))
    return _Map(f"Microseconds per call{of}", "Darker is slower.", strips, colours, lambda ys: (min(ys), max(ys)))


def _measured(row: Row, shares: bool) -> _Cell:
    value = row.get("roofline_share" if shares else "time_us")
    if not known(value) or value <= 0:
        return _Cell("–" if row.get("status") == "ok" else row.get("status") or "not run", None, (id(row),))
    return _Cell(share(value), value, (id(row),)) if shares else _Cell(number(value), math.log(value), (id(row),))
