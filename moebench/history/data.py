"""A history for programs. docs/history.md lists the keys."""

import json
from typing import Any

from moebench.history.outline import headline, warnings
from moebench.history.runs import Row
from moebench.history.timeline import Finding, History, Point


def rows_of(history: History) -> list[dict[str, Any]]:
    """In commit order."""
    points = [(track.row, point) for track in history.tracks for point in track.points]
    return [
        _place(row, point) | {"value": point.value, "status": point.status, "runs": len(point.values)}
        for row, point in sorted(points, key=lambda pair: pair[1].revision.place)
    ]


def to_json(history: History) -> str:
    """A line for each entry, as in a run's JSON."""
    lists: dict[str, list[Any]] = {
        "warnings": list(warnings(history)),
        "left_out": [{"run": each.run, "reason": each.reason} for each in history.left_out],
        "changes": list(map(_finding, history.changes)),
        "spikes": list(map(_finding, history.spikes)),
        "newest": list(map(_finding, history.newest)),
        "rows": rows_of(history),
    }
    members = [f'"headline": {json.dumps(headline(history))}', f'"margin": {history.margin}']
    for name, entries in lists.items():
        lines = ",".join(f"\n    {json.dumps(entry)}" for entry in entries)
        members.append(f'"{name}": [{lines}\n  ]' if lines else f'"{name}": []')
    return "{\n  " + ",\n  ".join(members) + "\n}\n"


def _place(row: Row, point: Point) -> dict[str, Any]:
    revision = point.revision
    when = {"commit": revision.commit, "dirty": revision.dirty, "date": revision.date.isoformat()}
    return {"case": row.case, "metric": row.metric, "device": row.device, **when}


def _finding(finding: Finding) -> dict[str, Any]:
    previous, change = finding.previous and finding.previous.revision, finding.change
    low, high = (change and change.bounds) or (None, None)
    return _place(finding.row, finding.point) | {
        "previous_commit": previous and previous.commit,
        "previous_date": previous and previous.date.isoformat(),
        "before": finding.before,
        "after": finding.after,
        "delta": change and change.delta,
        "low": low,
        "high": high,
        "verdict": finding.verdict,
        "reason": finding.point.reason,
        "differences": finding.differences,
        "command": finding.command,
    }
