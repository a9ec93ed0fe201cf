"""Lines runs up by commit, and judges each row along them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from moebench.common import grouped
from moebench.compare.differences import environment_differences
from moebench.compare.interval import Change, geometric_mean
from moebench.compare.verdict import classify, status_verdict
from moebench.history.levels import Step, find_levels
from moebench.history.runs import LeftOut, Row, RunSummary
from moebench.results.records import shell_line

REGRESSIONS, IMPROVEMENTS = ("slower", "broke"), ("faster", "fixed")


@dataclass(frozen=True)
class Revision:
    """The code that some runs measured: a commit, or else what one run found in its working tree."""

    place: int  # in the history
    commit: str | None
    dirty: bool
    date: datetime
    is_newest: bool  # it is the newest commit, with or without edits

    @property
    def label(self) -> str:
        return self.commit[:10] + "+dirty" * self.dirty if self.commit else f"{self.date:%Y-%m-%d %H:%M:%S}"


class Point(NamedTuple):
    """One row at one revision."""

    revision: Revision
    status: str
    reason: str | None
    values: list[float]  # of each run
    run: RunSummary  # the last

    @property
    def value(self) -> float | None:
        return self.values[0] if len(self.values) == 1 else geometric_mean(self.values) if self.values else None


@dataclass(frozen=True)
class Finding:
    row: Row
    previous: Point | None
    point: Point
    verdict: str
    before: float | None = None  # the levels on each side
    after: float | None = None
    change: Change | None = None

    @property
    def differences(self) -> list[str]:
        """In the machine and its software, which may be the cause."""
        old, new = (self.previous or self.point).run, self.point.run
        cpus = [f"CPU {old.cpu} → {new.cpu}"] if old.cpu and new.cpu and old.cpu != new.cpu else []
        harness = [f"moebench {old.version} → {new.version}"] if old.version != new.version else []
        return [*cpus, *harness, *environment_differences(old.environment, new.environment)]

    @property
    def command(self) -> str | None:
        """The `ab` that confirms it. Of uncommitted edits, only the present ones can be measured again."""
        old, new = self.previous and self.previous.revision, self.point.revision
        if not (old and old.commit and new.commit) or (old.commit == new.commit and old.dirty):
            return None
        pr, run = [] if new.dirty and new.is_newest else ["--pr", new.commit[:12]], self.point.run
        return shell_line(run.folder, ["moebench", "ab", *run.command[2:], "--base", old.commit[:12], *pr])


class Span(NamedTuple):
    """A level, from its first revision to its last."""

    first: Revision
    last: Revision
    value: float


@dataclass
class Track:
    """One row through the whole history."""

    row: Row
    points: list[Point]
    levels: list[Span] = field(default_factory=list)
    changes: list[Finding] = field(default_factory=list)
    spikes: list[Finding] = field(default_factory=list)
    newest: Finding | None = None  # if the newest commit has this row


@dataclass(frozen=True)
class History:
    revisions: list[Revision]
    tracks: list[Track]
    runs: list[RunSummary]
    left_out: list[LeftOut]
    margin: float
    across_branches: Sequence[tuple[Revision, Revision]] = ()  # a change's ends, if the first is no ancestor

    @property
    def changes(self) -> list[Finding]:
        found = (change for track in self.tracks for change in track.changes)
        return sorted(found, key=lambda change: change.point.revision.place)

    @property
    def spikes(self) -> list[Finding]:
        return [spike for track in self.tracks for spike in track.spikes]

    @property
    def newest(self) -> list[Finding]:
        return [track.newest for track in self.tracks if track.newest]

    @property
    def unjudged(self) -> list[str]:
        """The commits after the last revision, whose only runs are left out."""
        read, last = {run.commit for run in self.runs}, self.revisions[-1].date
        later = (each.commit for each in self.left_out if each.date and each.date > last)
        return [commit for commit in dict.fromkeys(later) if commit and commit not in read]


def build_history(runs: list[RunSummary], left_out: list[LeftOut], ancestry: Sequence[str], margin: float) -> History:
    """`ancestry` has the commits whose order git knows."""
    revisions, points = list[Revision](), dict[Row, list[Point]]()
    ordered = list(_in_order(runs, ancestry))
    for place, own in enumerate(ordered):
        is_newest = _commit_or_name(own[0]) == _commit_or_name(ordered[-1][0])
        revisions.append(Revision(place, own[0].commit, own[0].dirty, own[0].date, is_newest))
        for row in dict.fromkeys(row for run in own for row in run.readings):
            points.setdefault(row, []).append(_point(revisions[-1], row, [run for run in own if row in run.readings]))
    rows = sum(sum(bool(point.values) for point in own) > 1 for own in points.values())
    tracks = [_track(row, own, max(rows, 1), margin) for row, own in points.items()]
    return History(revisions, tracks, runs, left_out, margin)


def _commit_or_name(run: RunSummary) -> str:
    return run.commit or run.name


def _in_order(runs: list[RunSummary], ancestry: Sequence[str]) -> Iterator[list[RunSummary]]:
    """The runs of each revision. Commits that git knows trade places among themselves."""
    dates = [(run.date, run.created) for run in runs]
    committed, measured = max((pair for pair, run in zip(dates, runs, strict=True) if run.commit), default=max(dates))

    def place(run: RunSummary) -> tuple[datetime, datetime]:
        """A commit can arrive long after its date. So the newest follows every run that was made before its own."""
        return min(run.date, committed) if run.created < measured else run.date, run.created

    by_commit = grouped(sorted(runs, key=place), _commit_or_name)
    known, parents_first = set(ancestry), iter(ancestry)
    for name in by_commit:
        own = by_commit[next(parents_first) if name in known else name]
        if clean := [run for run in own if not run.dirty]:
            yield clean
        yield from ([run] for run in own if run.dirty)


def _point(revision: Revision, row: Row, runs: list[RunSummary]) -> Point:
    """As in a comparison, one failure in any run fails the commit. A run that skipped the case has no say."""
    readings = [run.readings[row] for run in runs]
    deciding = min(readings, key=lambda reading: {"ok": 1, "skipped": 2}.get(reading.status, 0))
    values = [reading.value for reading in readings if reading.value and deciding.status == "ok"]
    return Point(revision, deciding.status, deciding.reason, values, runs[-1])


def _track(row: Row, points: list[Point], rows: int, margin: float) -> Track:
    """A commit is judged by its first point, so that edits made on it can neither hide a change nor bring one.

    Only those on the newest commit are judged, after it.
    """
    commits = list(grouped(points, lambda point: _commit_or_name(point.run)).values())
    firsts = [own[0] for own in commits]
    track = replace(_judged(row, firsts, rows, margin), points=points)
    if track.newest and (edits := commits[-1][1:]):
        whole, places = _judged(row, [*firsts, *edits], rows, margin), {point.revision for point in edits}
        changes = [change for change in whole.changes if change.point.revision in places]
        track.changes += changes
        track.spikes += [spike for spike in whole.spikes if spike.point.revision in places]
        track.levels = whole.levels
        if track.newest.verdict not in REGRESSIONS:
            track.newest = max(changes, key=_recency, default=whole.newest)
    return track


def _recency(change: Finding) -> tuple[int, bool]:
    return change.point.revision.place, change.verdict in REGRESSIONS


def _judged(row: Row, points: list[Point], rows: int, margin: float) -> Track:
    track, timed, last = Track(row, points), [point for point in points if point.values], points[-1]

    def of_status(old: Point | None, new: Point) -> Finding:
        before = old.status if old else None if new.status == "ok" else new.status  # a first failure is one too
        verdict = status_verdict(before, new.status) or "skipped"  # with nothing to time
        return Finding(row, old, new, verdict, old.value if old else None, new.value)

    def of_time(step: Step) -> Finding:
        ends, levels = (timed[step.before.stop - 1], timed[step.after.start]), (step.before.centre, step.after.centre)
        before, after = map(math.exp, levels)
        return Finding(row, *ends, classify(step.change, margin), before, after, step.change)

    findings = [of_status(old, new) for old, new in pairwise(points) if old.status != new.status]
    newest = of_status(points[-2] if len(points) > 1 else None, last)
    if timed:
        found = find_levels([list(map(math.log, point.values)) for point in timed], rows, margin)
        findings += map(of_time, found.steps)
        track.spikes = [spike for spike in map(of_time, found.spikes) if spike.verdict in ("slower", "faster")]
        track.levels = [
            Span(timed[level.start].revision, timed[level.stop - 1].revision, math.exp(level.centre))
            for level in found.levels
        ]
        if last.values and found.newest:
            judged = of_time(found.newest)
            newest = newest if newest.verdict == "fixed" and judged.verdict != "slower" else judged
    track.changes = [finding for finding in findings if finding.verdict in (*REGRESSIONS, *IMPROVEMENTS)]
    track.newest = newest if last.revision.is_newest else None
    return track
