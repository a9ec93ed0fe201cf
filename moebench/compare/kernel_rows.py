"""The row of a kernel case: in a run, and in a comparison."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from moebench.compare.comparison import Comparison, compare
from moebench.compare.conditions import drift_notes
from moebench.compare.differences import case_differences
from moebench.compare.document import Row
from moebench.compare.interval import mean
from moebench.compare.library_share import library_share
from moebench.compare.matching import Match
from moebench.compare.measured import Measured, agreed_keys, gpus_of
from moebench.compare.roofline import peak_flops
from moebench.compare.verdict import pairs_needed
from moebench.results.records import Outcome, Record, Roofline, Rule
from moebench.specs import BLOCK_KEYS

CASE_KEYS = (
    *("model", "backend", "format", "tokens", "hidden", "intermediate", "experts", "top_k"),
    *("tp", "ep", "routing", "padding", "seed", "timing", "weights", "layer", "variant", "producer", "scale_shape"),
)
_CONSTANTS = ("swiglu_limit", "swiglu_alpha", "situ_beta", "situ_linear_beta")
_AS_STORED = (
    *("status", "phase", "reason", "error", "active_experts", "peak_memory_bytes"),
    *("kernel", "tuned_file", "config", "declared", "log"),
)
ABOVE_ROOFLINE = 1.1  # the roofline is itself a measurement, and a kernel may beat it a little


def run_row(name: str, kind: str, side: Measured, roofline: Roofline | None) -> Row:
    outcome, records = side.outcome, side.records
    time_us = next(iter(side.series("time_us").values.values()), None)
    floor = _floor_us(outcome, side.key("format"), roofline)
    clocks = [record.telemetry.sm_mhz[0] for record in records if record.telemetry and record.telemetry.sm_mhz]
    notes = list(_condition_notes(records, [outcome] if outcome else []))
    if floor and time_us and floor / time_us > ABOVE_ROOFLINE:
        notes.append("faster than the measured roofline: weights may come from a cache")

    def rate(amount: float | None) -> float | None:
        return amount / time_us / 1e6 if amount is not None and time_us else None

    return (
        {"case": name, "kind": kind}
        | agreed_keys(CASE_KEYS, [side])
        | {"time_us": time_us}
        | {key: getattr(outcome, key, None) for key in _AS_STORED}
        | {
            "tb_per_s": rate(outcome.bytes_moved if outcome else None),
            "tflop_per_s": rate(outcome.flops if outcome else None),
            "floor_us": floor,
            "roofline_share": floor / time_us if floor and time_us else None,
            "sm_mhz": min(clocks, default=None),
            "cards": gpus_of(side),
            "autotuned": outcome.autotuned if outcome else {},
            "launches": _launches_of(outcome),
            "notes": notes,
        }
        | _constants(side)
        | library_share(side.key("backend"), outcome)
    )


def comparison_row(match: Match, roofline: Roofline | None) -> tuple[Row, Comparison]:
    base, pr = match.base, match.pr
    result = compare(base.series("time_us"), pr.series("time_us"), match.method)
    if match.mismatch:
        result = result.overruled("unmatched", f"not the same case: {match.mismatch}")
    elif result.verdict == "unresolved" and not result.reason:
        result = replace(result, reason=_what_it_would_take(result.all_ratios, base.records, match.method.rule))
    first = [side.outcomes[0] if side.outcomes else None for side in (base, pr)]
    floors = {_floor_us(own, side.key("format"), roofline) for own, side in zip(first, (base, pr), strict=True)} - {
        None
    }
    return {
        "case": match.name,
        "kind": match.kind,
        **agreed_keys(CASE_KEYS, [base, pr]),
        "metric": "time_us",
        **result.to_row(),
        **match.statuses(),
        "cards": gpus_of(base, pr),
        "log": match.log,
        "floor_us": floors.pop() if len(floors) == 1 else None,
        "base_launches": _launches_of(first[0]),
        "pr_launches": _launches_of(first[1]),
        "differences": [*match.changed_keys, *case_differences(base.outcomes, pr.outcomes)],
        "notes": [
            *dict.fromkeys(f"declares: {outcome.declared}" for outcome in first if outcome and outcome.declared),
            *_condition_notes([*base.records, *pr.records], [*base.outcomes, *pr.outcomes]),
        ],
        "pairs_needed": result.pairs_needed,
        "speedup": math.exp(-result.change.log_ratio) if result.change else None,
        **_correctness(base, pr),
        **_constants(base, pr),
    }, result


def _constants(*sides: Measured) -> Row:
    """Of the activation and the block. A row has only those that apply, so that other runs' columns stay in place."""
    constants = {key: value for key, value in agreed_keys(_CONSTANTS, sides).items() if value is not None}
    has_block = any((side.keys or {}).get("scope") == "block" for side in sides)
    return constants | (agreed_keys(("scope", *BLOCK_KEYS), sides) if has_block else {})


def _correctness(base: Measured, pr: Measured) -> Row:
    """A side whose outputs have the other's bits does not measure its error again."""
    old, new = (side.outcome or Outcome(status="skipped") for side in (base, pr))
    comparable = old.status == new.status == "ok" and old.outputs and new.outputs and old.inputs == new.inputs
    same_bits = old.outputs == new.outputs if comparable else None
    errors = [
        own.error if own.error is not None or not same_bits else other.error for own, other in ((old, new), (new, old))
    ]
    return {"base_error": errors[0], "pr_error": errors[1], "same_bits": same_bits}


def _launches_of(outcome: Outcome | None) -> list[dict[str, Any]]:
    launches = outcome.launches if outcome and outcome.status == "ok" else []
    return [{"name": launch.name, "count": launch.count, "time_us": launch.time_us} for launch in launches]


def _floor_us(outcome: Outcome | None, format: str | None, roofline: Roofline | None) -> float | None:
    """The longer of moving the active experts' bytes and doing their arithmetic, on the fastest unit that could."""
    if not (outcome and roofline and outcome.bytes_moved and outcome.flops):
        return None
    peak = peak_flops(roofline, format) if outcome.quantizes_activations else roofline.flops["16-bit"]
    return 1e6 * max(outcome.bytes_moved / roofline.bytes_per_second, outcome.flops / peak)


def _condition_notes(records: Sequence[Record], side_outcomes: Sequence[Outcome]) -> Iterator[str]:
    """What the backends say of themselves, and anything about the GPU that may have moved the time."""
    yield from dict.fromkeys(note for outcome in side_outcomes for note in outcome.notes)
    yield from dict.fromkeys(drift_notes(records))
    if any(record.retry for record in records):
        yield "it timed out at first, and was measured again"
    readings = [record.telemetry for record in records if record.telemetry]
    if reasons := sorted({reason for reading in readings for reason in reading.throttled}):
        yield f"the GPU throttled ({', '.join(reasons)})"
    if any(reading.other_processes for reading in readings):
        yield "another process was using the GPU"


def _what_it_would_take(ratios: Sequence[float], records: Sequence[Record], rule: Rule) -> str:
    needed = pairs_needed(ratios, rule)
    if needed is None:
        return "too noisy, or too near the margin, for 1,000 pairs to settle: try another --margin"
    resumable = needed <= rule.looks[-1]  # other looks need a new run, which starts from no pair
    to_measure = needed - len(ratios) if resumable else needed
    seconds = to_measure * mean([record.seconds + record.start_seconds for record in records])
    duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    remedy = "repeat the command with --resume" if resumable else f"run again with --looks {needed}"
    cost = f"some {duration} {'more' if resumable else 'in all'} for this row alone"
    return f"{len(ratios)} of about {needed} pairs needed, {cost}: {remedy}"
