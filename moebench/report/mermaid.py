"""A chart as Mermaid source. Names from rows go in a key below it, as Markdown, or else lose their punctuation."""

import json
import re
from collections.abc import Sequence

from moebench.report.blocks import Chart
from moebench.report.text import clip, number

# Told apart by lightness as well as hue, on white and on black; the key gives each an emoji and a word.
_COLOURS = {"🟦 Blue": "#55acee", "🟧 Orange": "#f4900c", "🟪 Purple": "#9a55c8", "🟫 Brown": "#96573c"}
_GREY, _PALE = "#8b949e", "66"  # the second is an opacity
_LONGEST_LABEL = 48


def mermaid(chart: Chart) -> tuple[str, list[tuple[str, str]]]:
    """The source, and the key as pairs of a mark and a name."""
    if chart.intervals:
        return _with_intervals(chart)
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
    palette = [_GREY] * len(chart.guides) + list(_COLOURS.values())
    source = _source(chart, [axis, _y_axis(chart, bottom, high + room), *plots], palette, 340)
    key = [
        (mark, f"{name} ({number(line[0], 4)})" if bars else name)
        for mark, (name, line) in zip(marks, chart.lines.items(), strict=False)
    ]
    return source, key


def _with_intervals(chart: Chart) -> tuple[str, list[tuple[str, str]]]:
    """Each line lies between two pale ones. Bars cannot show an interval: where they start depends on the version."""
    series = [
        [(y, *ends) for y, ends in zip(line, chart.intervals[name], strict=True)] for name, line in chart.lines.items()
    ]
    axis, key = f'x-axis "Tokens" {json.dumps(chart.steps)}', list(zip(_COLOURS, chart.lines, strict=False))
    if by_case := len(chart.steps) == 1:  # one line runs down the cases, in the order of their estimates
        points, names = zip(
            *sorted((line[0], name) for line, name in zip(series, chart.lines, strict=True)), strict=True
        )
        labels = _labels(names) + [" "] * (len(names) == 1)  # a line needs two points
        series, key = [list(points) * (len(labels) // len(names))], []
        axis = f"x-axis {json.dumps(labels, ensure_ascii=False)}"
    lines = [(_GREY, [guide] * len(series[0])) for guide in chart.guides]
    for own, colour in zip(series, _COLOURS.values(), strict=False):
        estimates, lows, highs = map(list, zip(*own, strict=True))
        lines += [(colour + _PALE, lows), (colour + _PALE, highs), (colour, estimates)]
    values = [value for _, line in lines for value in line]
    room = (max(values) - min(values)) * 0.08 or 1
    body = [
        axis,
        _y_axis(chart, min(values) - room, max(values) + room),
        *(f"line {_numbers(line)}" for _, line in lines),
    ]
    height = 190 + 18 * len(series[0]) if by_case else 300
    return _source(chart, body, [colour for colour, _ in lines], height, horizontal=by_case), key


def _labels(names: Sequence[str]) -> list[str]:
    """Mermaid would draw those that are alike in one place."""
    plain = [clip(" ".join(re.sub(r"[^\w.=+-]", " ", name).split()), _LONGEST_LABEL) for name in names]
    return plain if len({*plain, ""}) > len(plain) else [f"{place}. {name}" for place, name in enumerate(plain, 1)]


def _y_axis(chart: Chart, bottom: float, top: float) -> str:
    return f'y-axis "{chart.y_label}" {bottom:.3f} --> {top:.3f}'


def _source(chart: Chart, body: list[str], palette: list[str], height: int, horizontal: bool = False) -> str:
    colours = {"plotColorPalette": ", ".join(palette)}
    settings = {"xyChart": {"width": 800, "height": height}, "themeVariables": {"xyChart": colours}}
    lines = [f"%%{{init: {json.dumps(settings)}}}%%", "xychart-beta" + " horizontal" * horizontal]
    return "\n".join([*lines, *(f"  {line}" for line in (f'title "{chart.title}"', *body))])


def _numbers(values: list[float]) -> str:
    return f"[{', '.join(f'{value:.3f}' for value in values)}]"
