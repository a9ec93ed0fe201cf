"""Backends down, in the order of their speed, and batch sizes across. One panel for each layer and format."""

import math
from itertools import accumulate

from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.patches import Rectangle

from moebench.compare.document import Document
from moebench.compare.ranking import ANCHOR, with_speeds
from moebench.report.plots.canvas import BAND, INK, MUTED, WIDTH, Plot, Sheet, label, short_count, style
from moebench.report.ranking.order import Ranking, rankings
from moebench.report.text import times

FEWEST_BACKENDS = 3  # of one run; two have the plot of their speedup
_MOST_ROWS, _MOST_COLUMNS = 64, 10
_LEFT, _HEADING, _ROW = 2.7, 0.42, 0.23  # inches
_SLOW_TO_FAST = LinearSegmentedColormap.from_list("speed", ["#eba371", "#fafafa", "#6fb3dc"])
_KEY = (
    "Higher is faster, and bold is the fastest. The mean is geometric, over the batch sizes that all of a panel's "
    "backends ran. * marks a backend that is emulated, or that declares other arithmetic than the format's."
)


def plots(document: Document) -> list[Plot]:
    """Of one run, or of a ranking of several."""
    of_one_run = "speed" not in document.rows[0]
    rows = with_speeds(document.rows) if of_one_run else document.rows
    found = [own for own in rankings([row for row in rows if row.get("tokens")]) if any(own.means.values())]
    if not found or (of_one_run and max(len(own.means) for own in found) < FEWEST_BACKENDS):
        return []
    ends = accumulate(len(own.means) for own in found)
    shown = [own for own, end in zip(found, ends, strict=True) if end <= _MOST_ROWS] or found[:1]
    height = Sheet.TOP + sum(_HEADING + _ROW * len(own.means) for own in shown)
    subtitle = f"{document.environment.device}. " if document.environment else ""
    footer = _KEY + f" Shows {len(shown)} of {len(found)} panels; the tables have them all." * (len(shown) < len(found))
    with style():
        sheet, top = Sheet(f"Speed over {ANCHOR}", f"{subtitle}Tokens across.", height + 0.1, footer), Sheet.TOP
        for ranking in shown:
            _paint(sheet, ranking, top)
            top += _HEADING + _ROW * len(ranking.means)
    return [Plot("ranking", "Backends in the order of their speed, by format and batch size", sheet.figure)]


def _paint(sheet: Sheet, ranking: Ranking, top: float) -> None:
    sweep = ranking.sweep
    counts = sweep.tokens[:: math.ceil(len(sweep.tokens) / _MOST_COLUMNS)]
    width = min(0.9, (WIDTH - _LEFT - 0.25) / (len(counts) + 1))
    lefts = [_LEFT, *(_LEFT + 0.1 + width * column for column in range(1, len(counts) + 1))]
    sheet.write(0.15, top + _HEADING - 0.05, label(sweep.name, 34, 2), va="bottom", weight="bold", size=8.5)
    for left, title in zip(lefts, ["mean", *(short_count(count or 0) for count in counts)], strict=True):
        sheet.write(left + width / 2, top + _HEADING - 0.05, title, va="bottom", ha="center", color=MUTED, size=8.5)
    for place, (backend, mean) in enumerate(ranking.means.items()):
        middle, rows = top + _HEADING + _ROW * (place + 0.5), [sweep.at(count, backend) for count in counts]
        departs = any(row.get("declared") or "emulated" in (row.get("notes") or ()) for row in rows)
        name = f"{f'{place + 1}.' if mean else '–'} {label(backend, 28)}{' *' * departs}"
        sheet.write(0.25, middle, name, va="center", size=8.5)
        cells = [(times(mean), mean, place == 0)]
        cells += [
            (ranking.text(backend, count), row.get("speed"), ranking.leader(count) == backend)
            for count, row in zip(counts, rows, strict=True)
        ]
        for left, (text, speed, leads) in zip(lefts, cells, strict=True):
            # Half the speed and twice it are the ends of the colours. A coloured cell keeps its ink in the dark.
            fill, ink = (to_hex(_SLOW_TO_FAST(0.5 + math.log2(speed) / 2)), "#111111") if speed else (BAND, INK)
            corner = (left / WIDTH, 1 - (middle + _ROW / 2 - 0.01) / sheet.height)
            extent = ((width - 0.02) / WIDTH, (_ROW - 0.02) / sheet.height)
            sheet.figure.add_artist(Rectangle(corner, *extent, facecolor=fill, linewidth=0, zorder=0))
            weight = "bold" if leads else "normal"
            sheet.write(left + width / 2, middle, text, va="center", ha="center", color=ink, size=8, weight=weight)
