"""Chooses the lines of the chart that Markdown can hold."""

from collections.abc import Iterable

from moebench.common import counted
from moebench.compare.document import Document
from moebench.report.blocks import Block, Chart
from moebench.report.cases import shared_and_own
from moebench.report.ratios import chartable, interval_chart
from moebench.report.sweeps import Sweep, find_sweeps, interest
from moebench.report.text import known

_MOST_LINES, _MOST_BARS, _MOST_STEPS = 4, 12, 20
Lines = list[tuple[str, dict[int | None, float | None]]]


def change_chart(document: Document) -> list[Block]:
    """Lines against tokens, if the sweep that changed most can be one. Otherwise a point for each case."""
    rows = [row for row in document.rows if known(row.get("tokens")) and chartable(row)]
    if not (sweeps := sorted(find_sweeps(rows, is_comparison=True), key=lambda sweep: sweep.interest)):
        return []
    if len(sweeps[0].tokens) > 1:
        counts = [tokens for tokens in sweeps[0].tokens if tokens is not None]
        steps = sorted({*_steps(counts), min(counts, key=lambda tokens: interest(sweeps[0].at(tokens)))})
        full = [sweep for sweep in sweeps if set(sweep.tokens) >= set(steps)][:_MOST_LINES]
        shown, labels = [(sweep.name, [sweep.at(tokens) for tokens in steps]) for sweep in full], list(map(str, steps))
    else:
        shown, labels = [(row.get("case") or "", [row]) for row in sorted(rows, key=interest)[:_MOST_BARS]], [""]
    shared, own = shared_and_own([name for name, _ in shown])
    lines = {name or shared: [*filter(None, map(chartable, line))] for name, (_, line) in zip(own, shown, strict=True)}
    count, total = len(lines) * len(labels), sum(known(row.get("delta")) for row in document.rows)
    note = f"All are {shared}. " if shared and len(lines) > 1 else ""
    note += f"It shows {count} of {counted(total, 'timed case')}." if count < total else ""
    return interval_chart(lines, labels, document.margin, note)


def _steps(tokens: Iterable[int]) -> list[int]:
    ordered = sorted(tokens)
    return ordered[:: -(-len(ordered) // _MOST_STEPS)]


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
    note = "Ratios of medians from one run, which has no intervals."
    return _chart("Speed ratio (higher is faster)", "Times as fast", ratios, [1.0], note) or _chart(
        "Time of one call", "Microseconds", latencies, []
    )


def _chart(title: str, y_label: str, lines: Lines, guides: list[float], note: str = "") -> list[Block]:
    """A Mermaid line can have no gap, so the first line sets the steps, and only lines that have them all follow."""
    timed = [(name, {t: y for t, y in points.items() if t is not None and known(y)}) for name, points in lines]
    timed = [(name, points) for name, points in timed if points]
    if not timed:
        return []
    if first := next((points for _, points in timed if len(points) > 1), None):
        steps = _steps(first)
        full = [(name, [points[t] for t in steps]) for name, points in timed if points.keys() >= set(steps)]
        shown, labels = dict(full[:_MOST_LINES]), [str(tokens) for tokens in steps]
    else:
        bars = [(f"{name} tokens={t}", [y]) for name, points in timed for t, y in points.items()]
        shown, labels, guides = dict(bars[:_MOST_BARS]), [""], []
    count, total = len(shown) * len(labels), sum(len(points) for _, points in timed)
    if count < total:
        note = f"{note} The chart has room for {count} of {counted(total, 'point')}.".strip()
    return [Chart(title, y_label, labels, shown, guides, note)]
