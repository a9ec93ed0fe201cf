"""The plots of kernel rows."""

from dataclasses import replace
from typing import TYPE_CHECKING

from moebench.compare.document import Document
from moebench.report.sweeps import find_sweeps, shared_words, without
from moebench.report.text import known

if TYPE_CHECKING:
    from moebench.report.plots.canvas import Plot


def plots(document: Document) -> list["Plot"]:
    rows = [row for row in document.rows if known(row.get("tokens"))]
    keys = ("base", "pr", "time_us")
    if not any(known(row.get(key)) for row in rows for key in keys):
        return []
    # matplotlib is slow to import, so not before there is something to draw.
    from moebench.report.plots.canvas import style
    from moebench.report.plots.change import change_plot, overview_plot, speedup_plot, stage_plot
    from moebench.report.plots.heatmap import heatmap
    from moebench.report.plots.latency import latency_plot
    from moebench.report.ranking.plot import plots as ranking_plots

    sweeps = find_sweeps(rows, document.is_comparison)
    shared = shared_words(sweeps)
    sweeps = [replace(sweep, name=without(sweep.name, sweep.format, *shared)) for sweep in sweeps]
    device = document.environment.device if document.environment else ""
    setting = ", ".join(filter(None, [device, " ".join(shared)]))
    with style():
        leading = (overview_plot, change_plot) if document.is_comparison else (speedup_plot,)
        painters = (*leading, stage_plot, latency_plot, heatmap)
        found = [plot for paint in painters if (plot := paint(document, sweeps, setting))]
    return found if document.is_comparison else [*ranking_plots(document), *found]
