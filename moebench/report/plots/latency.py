"""Time against tokens, above the least that the roofline allows. One panel per shape and format."""

import math

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from moebench.common import grouped
from moebench.compare.document import Document
from moebench.report.plots.canvas import COLOURS, MARKERS, MUTED, WIDTH, Plot, Sheet, label, left_out, token_axis
from moebench.report.ratios import log_change
from moebench.report.sweeps import Sweep
from moebench.report.text import known

_MOST_PANELS = 9
_TICKS = ((3.2, (1,)), (1.8, (1, 3)), (0.9, (1, 2, 5)), (0, (1, 1.5, 2, 3, 5, 7)))  # by the decades that an axis spans
_Source = tuple[str, str]  # a backend, and the key of its rows that holds the time


def latency_plot(document: Document, sweeps: list[Sweep], setting: str) -> Plot | None:
    sources: dict[str, _Source] = {"base": ("", "base"), "PR": ("", "pr")}
    if not document.is_comparison:
        timed = (backend for sweep in sweeps for (_, backend), row in sweep.cells.items() if row.get("time_us"))
        sources = {backend: (backend, "time_us") for backend in list(dict.fromkeys(timed))[: len(COLOURS)]}
    sweeps = [sweep for sweep in sweeps if any(known(y) for s in sources.values() for y in _logs(sweep, s))]
    if not sweeps:
        return None
    if len(sweeps) > _MOST_PANELS:
        sweeps = sorted(sweeps, key=lambda sweep: sweep.interest)[:_MOST_PANELS]
    sweeps = [sweep for alike in grouped(sweeps, lambda sweep: sweep.format).values() for sweep in alike]
    backends = {backend for backend, _ in sources.values()}
    shown = sum(backend in backends for sweep in sweeps for _, backend in sweep.cells)

    columns = 2 if len(sweeps) == 4 else min(3, len(sweeps))
    pitch, height = (WIDTH - 0.2) / columns, {1: 2.8, 2: 2.0, 3: 1.6}[columns]
    start = Sheet.TOP + 0.05 + 0.2 * math.ceil((len(sources) + 1) / 4)
    title = "Time of one call"
    subtitle = ". ".join(filter(None, [setting, "Microseconds against tokens; both axes are logarithmic."]))
    bottom = start + (height + 0.75) * math.ceil(len(sweeps) / columns) + 0.2
    has_bars = any(log_change(row) for sweep in sweeps for row in sweep.cells.values())
    key = "Bars, where they are longer than their mark: the PR's interval against the base. " * has_bars
    sheet = Sheet(title, subtitle, bottom, key + left_out(shown, len(document.rows)))
    has_floor = False
    for number, sweep in enumerate(sweeps):
        left, top = 0.7 + pitch * (number % columns), start + (height + 0.75) * (number // columns) + 0.4
        name = label(f"{sweep.name} {sweep.format}", int((pitch - 0.3) * 12), 2)
        sheet.write(left - 0.3, top - 0.06, name, weight="bold", size=8.5, va="bottom")
        axes = sheet.axes(left, top, pitch - 0.65, height)
        has_floor |= _paint(axes, sweep, list(sources.values()), pitch - 0.65)
        axes.set_xlabel("Tokens" if number + columns >= len(sweeps) else "")
        axes.set_ylabel("µs" if number % columns == 0 else "")
        axes.xaxis.set_label_coords(0.5, -0.27 / height)  # else every tick is measured once more
        axes.yaxis.set_label_coords(-0.42 / (pitch - 0.65), 0.5)
    entries: list[tuple[Artist, str]] = [
        (Line2D([], [], color=COLOURS[pen], marker=MARKERS[pen]), label(name, 22)) for pen, name in enumerate(sources)
    ]
    entries += [(Line2D([], [], color=MUTED, linestyle="--", linewidth=1), "measured roofline")] if has_floor else []
    sheet.legend(0.15, Sheet.TOP - 0.04, entries, columns=4)
    return Plot("latency", f"{title} against tokens, with the roofline", sheet.figure)


def _logs(sweep: Sweep, source: _Source) -> list[float]:
    values = (sweep.at(tokens, source[0]).get(source[1]) for tokens in sweep.tokens)
    return [math.log10(value) if known(value) and value > 0 else math.nan for value in values]


def _paint(axes: Axes, sweep: Sweep, sources: list[_Source], inches: float) -> bool:
    """Returns whether it drew a roofline."""
    places = list(token_axis(axes, (tokens or 0 for tokens in sweep.tokens), inches).values())
    # A backend that declares other operands has another floor. The lowest is a bound for all.
    floors = zip(*(_logs(sweep, (backend, "floor_us")) for backend, _ in sources), strict=True)
    floor = [(x, min(found)) for x, own in zip(places, floors, strict=True) if (found := list(filter(known, own)))]
    if floor:
        marker = "_" if len(floor) == 1 else ""
        axes.plot(*zip(*floor, strict=True), color=MUTED, linestyle="--", linewidth=1, marker=marker, markersize=16)
    for pen, source in enumerate(sources):
        size, weight = (5.5, 2.0) if pen == 0 else (3.0, 1.0)  # the first stays in sight under an equal second
        axes.plot(
            places, _logs(sweep, source), color=COLOURS[pen], marker=MARKERS[pen], markersize=size, linewidth=weight
        )
    low, high = axes.dataLim.ymin - 0.15, axes.dataLim.ymax + 0.15
    _paint_intervals(axes, sweep, places)
    multiples = next(multiples for decades, multiples in _TICKS if high - low > decades)
    ticks = [multiple * 10.0**power for power in range(math.floor(low), math.ceil(high)) for multiple in multiples]
    ticks = [tick for tick in ticks if low <= math.log10(tick) <= high]
    axes.set_yticks([math.log10(tick) for tick in ticks], [_tick(tick) for tick in ticks])
    axes.set_ylim(low, high)
    return bool(floor)


def _paint_intervals(axes: Axes, sweep: Sweep, places: list[float]) -> None:
    """Of a comparison: where the PR's time lies, given the base's. They do not stretch the axis."""
    bars = [
        (x, base + found.low / math.log(10), base + found.high / math.log(10))
        for x, tokens, base in zip(places, sweep.tokens, _logs(sweep, ("", "base")), strict=True)
        if known(base) and (found := log_change(sweep.at(tokens)))
    ]
    if bars:
        axes.vlines(*zip(*bars, strict=True), color=COLOURS[1], linewidth=1)


def _tick(value: float) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k" if value >= 1e4 else f"{value:g}"
