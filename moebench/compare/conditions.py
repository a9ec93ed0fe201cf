"""Signs in a kernel case's own numbers that its time was not taken under steady conditions."""

import statistics
from collections.abc import Iterator, Sequence

from moebench.common import grouped
from moebench.compare.document import Row
from moebench.results.records import Record

FEWEST_SAMPLES = 4
GPU_DRIFT, CPU_DRIFT = 0.05, 0.25  # between the halves of a process's samples; a CPU's speed wanders by itself
# A sound process on an H200 stayed under 0.1 in every case of one token, and an idling one has shown 0.16 to 0.32.
IDLE_US = 0.12


def drift_notes(records: Sequence[Record]) -> Iterator[str]:
    """For a side whose time moved the same way in most of its processes."""
    drifts = [(side, _drift(record, side)) for record in records for side in record.sides]
    for side, own in grouped(drifts, lambda pair: pair[0]).items():
        if drift := min(statistics.median_low(found := [d for _, d in own]), statistics.median_high(found), key=abs):
            whose = {"base": "the base's", "pr": "the PR's"}.get(side, "the")
            yield f"{whose} time drifted by {drift:+.0%} from the first half of its samples to the second"


def _drift(record: Record, side: str) -> float:
    """Zero unless it is large, and the halves do not overlap."""
    samples = record.sides[side].samples_us
    if len(samples) < FEWEST_SAMPLES:
        return 0.0
    early, late = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    ratio = statistics.median(late) / statistics.median(early)
    least = GPU_DRIFT if (record.card or "").startswith("gpu-") else CPU_DRIFT
    apart = min(late) > max(early) or max(late) < min(early)
    return ratio - 1 if apart and max(ratio, 1 / ratio) > 1 + least else 0.0


def idle_warnings(rows: Sequence[Row]) -> Iterator[str]:
    """For a run, whose single process has no others to outvote it. One token's call is as long as its launches."""
    short = (row for row in rows if row["tokens"] == 1 and row["timing"] == "graph")
    for backend, own in grouped((r for r in short if r["time_us"] and r["launches"]), lambda r: r["backend"]).items():
        if (idle := statistics.median(map(_idle_per_launch, own))) > IDLE_US:
            yield (
                f"The process of {backend} idled for about {idle:.2f} µs at each kernel launch, which is in its times. "
                "Some processes do, whatever their code: run again, or use moebench ab."
            )


def _idle_per_launch(row: Row) -> float:
    busy, count = (sum(launch[key] for launch in row["launches"]) for key in ("time_us", "count"))
    return float((row["time_us"] - busy) / count)
