"""Chooses the lines of the chart that Markdown can hold."""

from moebench.common import counted
from moebench.compare.document import Document
from moebench.report.blocks import Block, Chart
from moebench.report.sweeps import Sweep, find_sweeps, interest
from moebench.report.text import known

_MOST_LINES, _MOST_BARS, _MOST_STEPS = 4, 12, 16
Lines = list[tuple[str, dict[int | None, float | None]]]


def change_chart(document: Document) -> list[Block]:
    sweeps = sorted(find_sweeps(document.rows, is_comparison=True), key=_largest_change)
    lines: Lines = [
        (sweep.name, {t: 100 * delta for t in sweep.tokens if known(delta := sweep.at(t).get("delta"))})
        for sweep in sweeps
    ]
    if all(len(points) < 2 for _, points in lines):  # bars start at the axis, so they cannot show a sign
        ratios: Lines = [(name, {t: 100 + (y or 0) for t, y in points.items()}) for name, points in lines]
        return _chart("PR time against base (lower is faster)", "% of base time", ratios, [])
    margin = 100 * (document.margin or 0)
    note = "Estimates only; the tables have the intervals." + (f" Grey: the ±{margin:g}% margin." if margin else "")
    return _chart("Change in time (lower is faster)", "Change, %", lines, sorted({-margin, margin}), note)


def _largest_change(sweep: Sweep) -> float:
    return min(interest(row)[1] for row in sweep.cells.values())


def run_chart(sweeps: list[Sweep]) -> list[Block]:
    ratios: Lines = [
        (f"{sweep.name}: {sweep.backends[0]} vs {peer}", {t: sweep.speedup(t, peer) for t in sweep.tokens})
        for sweep in sweeps
        for peer in sweep.backends[1:]
    ]
    latencies: Lines = [
        (f"{sweep.name} {backend}", {t: sweep.at(t, backend).get("time_us") for t in sweep.tokens})
        for sweep in sweeps
        for backend in sweep.backends
    ]
    return _chart("Speed ratio (higher is faster)", "Times as fast", ratios, [1.0]) or _chart(
        "Time of one call", "Microseconds", latencies, []
    )


def _chart(title: str, y_label: str, lines: Lines, guides: list[float], note: str = "") -> list[Block]:
    """A Mermaid line can have no gap, so the first line sets the steps, and only lines that have them all follow."""
    timed = [(name, {t: y for t, y in points.items() if t is not None and known(y)}) for name, points in lines]
    timed = [(name, points) for name, points in timed if points]
    if not timed:
        return []
    if first := next((points for _, points in timed if len(points) > 1), None):
        steps = sorted(first)[:: -(-len(first) // _MOST_STEPS)]
        full = [(name, [points[t] for t in steps]) for name, points in timed if points.keys() >= set(steps)]
        shown, labels = dict(full[:_MOST_LINES]), [str(tokens) for tokens in steps]
    else:
        bars = [(f"{name} tokens={t}", [y]) for name, points in timed for t, y in points.items()]
        shown, labels, guides = dict(bars[:_MOST_BARS]), [""], []
    count, total = len(shown) * len(labels), sum(len(points) for _, points in timed)
    if count < total:
        note = f"{note} The chart has room for {count} of {counted(total, 'point')}.".strip()
    return [Chart(title, y_label, labels, shown, guides, note)]
