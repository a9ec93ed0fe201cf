"""What all plots share: size, colours, axes, and saving as PNG and SVG."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moebench.report.text import clip, line

WIDTH = 8.0  # inches; shown 800 pixels wide, 9 points are 12.5 pixels
PAPER, INK, MUTED, GRID, BAND = "#ffffff", "#1f2328", "#59636e", "#e6e9ed", "#e4e4e4"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's, for any eyes
MARKERS = ("o", "s", "^", "D", "v", "P")
_IN_THE_DARK = {
    PAPER: "#0d1117", INK: "#e6edf3", MUTED: "#9aa4af", GRID: "#21262d", BAND: "#303236", COLOURS[0]: "#2f96d8",
}  # fmt: skip
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,
    "text.hinting": "none",
    "figure.facecolor": PAPER,
    "axes.facecolor": "none",
    "axes.edgecolor": MUTED,
    "axes.labelcolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.titley": 1.0,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "svg.hashsalt": "moebench",  # else ids are random
}


@contextmanager
def style() -> Iterator[None]:
    """Around all drawing and saving. It also shuts out the user's own matplotlibrc."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    description: str
    figure: Figure

    def png(self) -> bytes:
        """On its own white card, which reads the same on a light page and a dark one."""
        out = io.BytesIO()
        with style():
            self.figure.savefig(
                out, format="png", dpi=200, metadata={"Software": None}, pil_kwargs={"compress_level": 3}
            )
        return out.getvalue()

    def svg(self) -> str:
        """Turns dark with the page. A viewer that ignores the rule for that shows the white card."""
        out = io.StringIO()
        with style():
            self.figure.savefig(out, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        rules = "".join(
            f'[style*="{paint}: {light}"]{{{paint}:{dark}!important}}'
            for light, dark in _IN_THE_DARK.items()
            for paint in ("fill", "stroke")
        )
        svg = out.getvalue()
        svg = svg[svg.index("<svg") :]  # without the DOCTYPE, which names a URL
        return svg.replace("</style>", f"@media (prefers-color-scheme: dark){{{rules}}}</style>", 1)


class Sheet:
    """A figure laid out in inches from its top left. Fixed places draw several times faster than a layout engine."""

    TOP = 0.72  # where the heading ends

    def __init__(self, title: str, subtitle: str, height: float, footer: str = "") -> None:
        footer = label(footer, 130, 3)
        self.height = height + (0.15 * (footer.count("\n") + 1) + 0.05 if footer else 0)
        self.figure = Figure(figsize=(WIDTH, self.height))
        self.write(0.15, 0.14, label(title, 72), size=12, weight="bold")
        self.write(0.15, 0.40, label(subtitle, 118), size=8.5, color=MUTED)
        self.write(0.15, height - 0.03, footer, size=8, color=MUTED)

    def write(self, left: float, top: float, text: str, va: str = "top", **font: Any) -> None:
        self.figure.text(left / WIDTH, 1 - top / self.height, text, va=va, **font)

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        return self.figure.add_axes(
            (left / WIDTH, 1 - (top + height) / self.height, width / WIDTH, height / self.height)
        )

    def legend(self, left: float, top: float, entries: Sequence[tuple[Artist, str]], columns: int = 1) -> None:
        # Labels are set afterwards, since matplotlib drops one that starts with an underscore.
        legend = self.figure.legend(
            [handle for handle, _ in entries], ["-"] * len(entries), loc="upper left", ncols=columns, fontsize=8.5,
            bbox_to_anchor=(left / WIDTH, 1 - top / self.height), borderaxespad=0, borderpad=0, handlelength=1.8,
        )  # fmt: skip
        for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
            text.set_text(name)


def label(text: str, width: int, rows: int = 1) -> str:
    text = line(text)
    wrapped = textwrap.wrap(clip(text, width * rows), width, break_on_hyphens=False)
    if len(wrapped) > rows:
        wrapped[rows - 1 :] = [clip(" ".join(wrapped[rows - 1 :]), width)]
    return "\n".join(wrapped)


def short_count(count: int) -> str:
    return f"{count // 1024}k" if count >= 1024 and count % 1024 == 0 else str(count)


def token_axis(axes: Axes, counts: Iterable[int], inches: float) -> dict[int, float]:
    """Sets a logarithmic axis, with zero one step left of the least other count. Returns each count's place."""
    ordered = sorted(set(counts))
    first = next((math.log2(count) for count in ordered if count > 0), 0.0)
    places = {count: math.log2(count) if count > 0 else first - 1 for count in ordered}
    low, high = places[ordered[0]] - 0.6, places[ordered[-1]] + 0.6
    size, ticks = 8.5 if inches > 3 else 7.5, ordered[:1]
    for count in ordered[1:]:
        gap = (places[count] - places[ticks[-1]]) * inches / (high - low)
        digits = len(short_count(count)) + len(short_count(ticks[-1]))
        if gap >= 0.0044 * size * digits + 0.04:  # half of each label, and a space
            ticks.append(count)
    axes.set_xticks([places[count] for count in ticks], [short_count(count) for count in ticks])
    axes.set_xlim(low, high)
    axes.tick_params(labelsize=size)
    axes.grid(axis="y")
    return places


def left_out(shown: int, total: int) -> str:
    return f"Shows {shown:,} of {total:,} cases; the tables have them all." if shown < total else ""
