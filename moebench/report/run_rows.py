"""The rows of a one-sided kernel run."""

from collections.abc import Iterator, Sequence
from typing import Any

from moebench.compare.replicates import deciding, outcomes, time_of
from moebench.report.cards import cards_of
from moebench.report.document import Row
from moebench.results.records import CaseRecord, Outcome, Record, Roofline

CASE_KEYS = (
    *("model", "backend", "format", "tokens", "hidden", "intermediate", "experts", "top_k"),
    *("tp", "ep", "routing", "padding", "seed", "timing", "weights", "layer", "variant", "producer", "scale_shape"),
)
_AS_STORED = (
    *("status", "phase", "reason", "error", "active_experts", "peak_memory_bytes"),
    *("kernel", "tuned_file", "config", "declared", "log"),
)
ABOVE_ROOFLINE = 1.1  # the roofline is itself a measurement, and a kernel may beat it a little


def case_keys(name: str, kind: str, sides: Sequence[dict[str, Any]]) -> Row:
    """A key that differs between the sides is null."""
    keys: Row = {"case": name, "kind": kind}
    keys.update(zip(CASE_KEYS, map(sides[0].get, CASE_KEYS), strict=True))
    for side in sides[1:]:
        if side != sides[0]:
            keys |= {key: None for key in CASE_KEYS if side.get(key) != keys[key]}
    return keys


def run_row(case: CaseRecord, side: str, records: Sequence[Record], roofline: Roofline | None) -> Row:
    outcome = deciding(outcomes(records, side))
    time_us = time_of(outcome) if outcome else None
    floor = floor_us(outcome, roofline)
    clocks = [record.telemetry.sm_mhz[0] for record in records if record.telemetry and record.telemetry.sm_mhz]
    notes = list(condition_notes(records, [outcome] if outcome else []))
    if floor and time_us and floor / time_us > ABOVE_ROOFLINE:
        notes.append("faster than the measured roofline: weights may come from a cache")

    def rate(amount: float | None) -> float | None:
        return amount / time_us / 1e6 if amount is not None and time_us else None

    return (
        case_keys(case.name, case.kind, [case.sides[side]])
        | {"time_us": time_us}
        | {key: getattr(outcome, key, None) for key in _AS_STORED}
        | {
            "tb_per_s": rate(outcome.bytes_moved if outcome else None),
            "tflop_per_s": rate(outcome.flops if outcome else None),
            "floor_us": floor,
            "roofline_share": floor / time_us if floor and time_us else None,
            "sm_mhz": min(clocks, default=None),
            "cards": cards_of(records),
            "autotuned": outcome.autotuned if outcome else {},
            "launches": launches_of(outcome),
            "notes": notes,
        }
    )


def launches_of(outcome: Outcome | None) -> list[dict[str, Any]]:
    launches = outcome.launches if outcome and outcome.status == "ok" else []
    return [{"name": launch.name, "count": launch.count, "time_us": launch.time_us} for launch in launches]


def floor_us(outcome: Outcome | None, roofline: Roofline | None) -> float | None:
    """The longer of moving the active experts' bytes and doing their arithmetic, on the fastest unit that could."""
    if not (outcome and roofline and outcome.bytes_moved and outcome.flops):
        return None
    sixteen = roofline.flops["16-bit"]
    # A card without FP8 units multiplies quantized activations at its 16-bit rate.
    peak = roofline.flops.get("fp8", sixteen) if outcome.quantizes_activations else sixteen
    return 1e6 * max(outcome.bytes_moved / roofline.bytes_per_second, outcome.flops / peak)


def condition_notes(records: Sequence[Record], side_outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What the backends say of themselves, and anything about the GPU that may have moved the time."""
    yield from dict.fromkeys(note for outcome in side_outcomes for note in outcome.notes)
    readings = [record.telemetry for record in records if record.telemetry]
    if reasons := sorted({reason for reading in readings for reason in reading.throttled}):
        yield f"the GPU throttled ({', '.join(reasons)})"
    if any(reading.other_processes for reading in readings):
        yield "another process was using the GPU"
