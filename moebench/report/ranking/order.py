"""Who is faster than whom, on one layer in one format."""

from dataclasses import dataclass

from moebench.compare.document import Row
from moebench.compare.interval import geometric_mean
from moebench.report.sweeps import Sweep, find_sweeps
from moebench.report.text import MISSING, times


@dataclass(frozen=True)
class Ranking:
    sweep: Sweep
    # The fastest first, by the geometric mean of the speeds at the batch sizes that all backends with a speed have.
    # One that was skipped everywhere is left out.
    means: dict[str, float | None]

    def text(self, backend: str, tokens: int | None) -> str:
        row = self.sweep.at(tokens, backend)
        if row.get("speed"):
            return times(row["speed"])
        return MISSING if not row or row["status"] == "ok" else row["status"] or "not run"

    def leader(self, tokens: int | None) -> str | None:
        speeds = {backend: speed for backend in self.means if (speed := self.sweep.at(tokens, backend).get("speed"))}
        return max(speeds, key=speeds.__getitem__, default=None)


def rankings(rows: list[Row]) -> list[Ranking]:
    """From rows that have a `speed`."""
    found = (_ranking(sweep) for sweep in find_sweeps(rows, is_comparison=False))
    return [ranking for ranking in found if ranking.means]


def _ranking(sweep: Sweep) -> Ranking:
    ran = dict.fromkeys(backend for (_, backend), row in sweep.cells.items() if row["status"] != "skipped")
    speeds = {cell: row["speed"] for cell, row in sweep.cells.items() if row["speed"]}
    timed = {backend for _, backend in speeds}
    shared = [tokens for tokens in sweep.tokens if all((tokens, backend) in speeds for backend in timed)]
    means = {
        backend: geometric_mean([speeds[tokens, backend] for tokens in shared]) if shared and backend in timed else None
        for backend in ran
    }
    return Ranking(sweep, dict(sorted(means.items(), key=lambda item: -(item[1] or 0))))
