"""A chart as Mermaid source. Names from rows stay out of it: they go in a key below, as Markdown."""

import json

from moebench.report.blocks import Chart
from moebench.report.text import number

# Told apart by lightness as well as hue, on white and on black; the key gives each an emoji and a word.
_COLOURS = {"🟦 Blue": "#55acee", "🟧 Orange": "#f4900c", "🟪 Purple": "#9a55c8", "🟫 Brown": "#96573c"}
_GREY = "#8b949e"


def mermaid(chart: Chart) -> tuple[str, list[tuple[str, str]]]:
    """The source, and the key as pairs of a mark and a name."""
    values = [value for line in chart.lines.values() for value in line] + chart.guides
    low, high = min(values), max(values)
    room = (high - low) * 0.08 or abs(high) * 0.08 or 1
    bars = len(chart.steps) == 1
    if bars:
        marks = [chr(ord("A") + index) for index in range(len(chart.lines))]
        axis, plots = f"x-axis {json.dumps(marks)}", [f"bar {_numbers(values)}"]
    else:
        marks = list(_COLOURS)
        lines = [[guide] * len(chart.steps) for guide in chart.guides] + list(chart.lines.values())
        axis, plots = f'x-axis "Tokens" {json.dumps(chart.steps)}', [f"line {_numbers(line)}" for line in lines]
    bottom = 0 if bars or (not chart.guides and low >= 0) else low - room
    palette = ", ".join([_GREY] * len(chart.guides) + list(_COLOURS.values()))
    settings = {"xyChart": {"width": 800, "height": 340}, "themeVariables": {"xyChart": {"plotColorPalette": palette}}}
    body = [f'title "{chart.title}"', axis, f'y-axis "{chart.y_label}" {bottom:.3f} --> {high + room:.3f}', *plots]
    source = "\n".join([f"%%{{init: {json.dumps(settings)}}}%%", "xychart-beta", *(f"  {line}" for line in body)])
    key = [
        (mark, f"{name} ({number(line[0], 4)})" if bars else name)
        for mark, (name, line) in zip(marks, chart.lines.items(), strict=False)
    ]
    return source, key


def _numbers(values: list[float]) -> str:
    return f"[{', '.join(f'{value:.3f}' for value in values)}]"
