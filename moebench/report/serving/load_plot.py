"""Latency against throughput, for cases that differ only in their concurrency."""

from moebench.common import grouped
from moebench.compare.document import Document, Row
from moebench.report.plots.canvas import COLOURS, MARKERS, MUTED, Plot, Sheet, label, style
from moebench.report.sweeps import without
from moebench.report.text import known

_METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}


def load_plot(document: Document, subtitle: str) -> list[Plot]:
    sides = {"base_": "base", "pr_": "PR"} if document.is_comparison else {"": ""}
    cases = {row["case"]: row for row in document.rows if row["concurrency"]}.values()
    lines = {
        f"{name} {word}".strip(): (prefix, timed)
        for name, rows in grouped(cases, _sweep).items()
        for prefix, word in sides.items()
        if len(timed := [row for row in rows if known(row[f"{prefix}tokens_per_second"])]) > 1
    }
    if not lines:
        return []
    title, shown = "Latency against throughput", list(lines.items())[: len(COLOURS)]
    left_out = f" Shows {len(shown)} of {len(lines)} lines." if len(shown) < len(lines) else ""
    with style():
        legend_inches = 0.2 * -(-len(shown) // 2)
        sheet = Sheet(
            title, subtitle, Sheet.TOP + legend_inches + 3.3, f"Medians. Numbers are the concurrency.{left_out}"
        )
        for index, (metric, name) in enumerate(_METRICS.items()):
            axes, entries = sheet.axes(0.75 + 3.8 * index, Sheet.TOP + legend_inches + 0.15, 3.1, 2.6), []
            for (text, (prefix, rows)), colour, marker in zip(shown, COLOURS, MARKERS, strict=False):
                rows = sorted((row for row in rows if known(row[prefix + metric])), key=lambda row: row["concurrency"])
                rates, times = ([row[prefix + key] for row in rows] for key in ("tokens_per_second", metric))
                entries.append((axes.plot(rates, times, color=colour, marker=marker)[0], label(text, 52)))
                for row, *point in zip(rows, rates, times, strict=True) if prefix != "pr_" else ():
                    axes.annotate(
                        f"{row['concurrency']:g}",
                        tuple(point),
                        (0, 5),
                        textcoords="offset points",
                        size=7.5,
                        color=MUTED,
                    )
            axes.set(xlabel="Output tokens a second", ylabel=f"{name}, ms", xlim=(0, None), ylim=(0, None))
            axes.grid(axis="y")
        sheet.legend(0.75, Sheet.TOP, entries, columns=2)
    return [Plot("load", title, sheet.figure)]


def _sweep(row: Row) -> str:
    """A name gives the number of requests only where it is not the default, which depends on the concurrency."""
    requests = next(filter(None, (row.get(f"{prefix}requests") for prefix in ("", "base_", "pr_"))), None)
    return without(row["case"], f"concurrency={row['concurrency']:g}", f"requests={requests}")
