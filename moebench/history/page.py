"""A history as one HTML page. The charts are drawn here; the script only filters them and reads values off them."""

import html
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from urllib.parse import quote

from moebench.history.outline import UNITS, headline, outline, row_names
from moebench.history.timeline import REGRESSIONS, History, Revision, Track
from moebench.report.blocks import TONES, Rank
from moebench.report.page import part_html, whole_page
from moebench.report.text import change, duration, line

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 150, 54, 410, 10, 126
_LEAST_RANGE = 0.05  # so that the noise of a steady case does not fill its chart
_MOST_DOTS = 120
_KINDS = {"regressed": "with a regression", "improved": "with only improvements", "steady": "without a change"}


@dataclass(frozen=True)
class _Axes:
    """Revisions are evenly spaced, and times are on a logarithmic axis."""

    revisions: int
    low: float
    high: float

    def x(self, revision: Revision) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * (revision.place + 0.5) / self.revisions:.1f}"

    def y(self, value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (math.log(value) - self.low) / (self.high - self.low):.1f}"


def to_html(history: History, address: str | None) -> str:
    """`address` is the repository's on the web."""
    names, parts = row_names(history), outline(history)
    urls = [address and each.commit and f"{address}/commit/{quote(each.commit, safe='')}" for each in history.revisions]
    links = {each.label: url for each, url in zip(history.revisions, urls, strict=True) if url}
    tracks = sorted(history.tracks, key=lambda track: list(_KINDS).index(_kind(track)))
    links |= {names[track.row]: f"#chart-{number}" for number, track in enumerate(tracks)}
    figures = "".join(_figure(number, names[track.row], track, history) for number, track in enumerate(tracks))
    known = [[each.label, f"{each.date:%Y-%m-%d}", url] for each, url in zip(history.revisions, urls, strict=True)]
    data = _text(json.dumps({"revisions": known, "left": _LEFT, "right": _RIGHT}))
    charts = f'<h2>Charts</h2>\n{_filters(history)}<div id="charts" data-axis="{data}">\n{figures}</div>\n'
    body = [part_html(part, links) for part in parts]
    body.insert(next(index for index, part in enumerate(parts) if part.rank == Rank.NOTES), charts)
    style, script = (files(__package__).joinpath(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    return whole_page(headline(history), "".join(body), style, script)


def _text(text: str) -> str:
    return html.escape(line(text))


def _kind(track: Track) -> str:
    if any(finding.verdict in REGRESSIONS for finding in track.changes):
        return "regressed"
    return "improved" if track.changes else "steady"


def _filters(history: History) -> str:
    def select(name: str, everything: str, choices: dict[str, str]) -> str:
        options = (f'<option value="{_text(value)}">{_text(label)}</option>' for value, label in choices.items())
        return (
            f'<select id="{name}" aria-label="{name}"><option value="">{everything}</option>{"".join(options)}</select>'
        )

    devices = {track.row.device: track.row.device for track in history.tracks}
    return (
        '<div id="filters"><input id="words" type="search" aria-label="words" placeholder="Words of a case\'s name">'
        + select("kind", "All cases", {kind: f"Cases {label}" for kind, label in _KINDS.items()})
        + (select("device", "All devices", devices) if len(devices) > 1 else "")
        + '<output id="count"></output></div>\n'
    )


def _figure(number: int, name: str, track: Track, history: History) -> str:
    unit, readings = UNITS[track.row.metric], [""] * len(history.revisions)
    for point in track.points:
        readings[point.revision.place] = duration(point.value) if point.value else point.status
    last, levels = track.points[-1], track.levels
    summary = f"Last: {duration(last.value)} {unit}" if last.value else f"Last: {last.status}"
    if len(levels) > 1:
        summary += f". Its level has moved by {change(levels[-1].value / levels[0].value - 1, 1)} in all"
    data = {"kind": _kind(track), "device": track.row.device, "unit": unit, "readings": ";".join(readings)}
    attributes = "".join(f' data-{key}="{_text(value)}"' for key, value in data.items())
    drawing = "".join(_drawing(track, history.revisions))
    return (
        f'<figure id="chart-{number}"{attributes}><figcaption>{_text(name)}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{unit} by commit">{drawing}</svg>'
        f"<p>{summary}</p></figure>\n"
    )


def _drawing(track: Track, revisions: list[Revision]) -> Iterator[str]:
    timed = [(point.revision, value) for point in track.points if (value := point.value)]
    logs = [math.log(value) for _, value in timed] or [0.0]
    middle, half = (max(logs) + min(logs)) / 2, max(max(logs) - min(logs), _LEAST_RANGE) / 2
    axes = _Axes(len(revisions), middle - 1.1 * half, middle + 1.1 * half)
    for tick in (math.exp(middle + side * half) for side in (-1, 0, 1) if timed):
        yield f'<path class="grid" d="M{_LEFT} {axes.y(tick)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 5}" y="{axes.y(tick)}" dy="4" text-anchor="end">{duration(tick)}</text>'
    for x, anchor, revision in ((_LEFT, "start", revisions[0]), (_RIGHT, "end", revisions[-1])):
        yield f'<text x="{x}" y="{_HEIGHT - 4}" text-anchor="{anchor}">{revision.date:%Y-%m-%d}</text>'
    for finding in track.changes:
        yield f'<path class="step {TONES[finding.verdict]}" d="M{axes.x(finding.point.revision)} {_TOP}V{_BOTTOM}"/>'
    places = [f"{axes.x(revision)} {axes.y(value)}" for revision, value in timed]
    yield f'<polyline class="times" points="{" ".join(places)}"/>'
    for level in track.levels:
        yield f'<path class="level" d="M{axes.x(level.first)} {axes.y(level.value)}H{axes.x(level.last)}"/>'
    dots = places if len(places) <= _MOST_DOTS else places[-1:]
    yield '<path class="dots" d="{}"/>'.format("".join(f"M{place}h0" for place in dots))
    failures = (point for point in track.points if TONES.get(point.status) == "bad")
    crosses = "".join(f"M{axes.x(point.revision)} {_BOTTOM}m-3-3l6 6m0-6l-6 6" for point in failures)
    yield f'<path class="failures" d="{crosses}"/>'
    yield '<path class="cursor"/>'
