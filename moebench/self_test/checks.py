"""Holds the self-test's run against what it should have shown. These are pure functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from moebench.compare.build import document_of
from moebench.compare.document import Row
from moebench.compare.kernel_rows import ABOVE_ROOFLINE
from moebench.results.records import BASE, PR, Outcome
from moebench.self_test import cases
from moebench.self_test.measure import Measurement
from moebench.worker.self_test import SPIN

Status = Literal["failed", "unresolved", "ok", "left out"]
CLOCK_ERROR = 0.1  # a spin follows the SM's clock, which may move after its rate was measured
MOST_OVERHEAD = 0.25  # of the delay, for the small layer that a GPU computes before it
LEAST_CACHE_GAIN = 0.1  # on an H200, a whole layer whose weights stayed in L2 took 13% less time
LEAST_ROOFLINE_SHARE = 0.2  # vLLM's bf16 kernel reaches 51 to 92% on an H200, and its 4-bit kernels 20% or more
PROFILE_ERROR = 0.2  # on an H100 and an H200, profiles add up to between 98.5% and 111% of their call's time
PLANTED_ERROR = 0.01


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str


class _DidNotRun(Exception):
    """A case that should have been right gave no time."""


class _Results:
    def __init__(self, measurement: Measurement) -> None:
        self.run, self.spin_rate = measurement.run, measurement.spin_rate
        self.gpu = not self.run.header.is_on_cpu
        self.rows = {row["case"]: row for row in document_of(self.run).rows}

    def timed(self, case: str) -> Row:
        row = self.rows[case]
        if row["delta"] is None:
            raise _DidNotRun(f"the case '{case}' gave no time: {row['reason']}")
        return row

    def outcomes(self, case: str, side: str) -> list[Outcome]:
        self.timed(case)
        return [record.sides[side] for record in self.run.records[case]]

    def samples_us(self, case: str, side: str) -> list[float]:
        return [sample for outcome in self.outcomes(case, side) for sample in outcome.samples_us]


def _timer(results: _Results) -> Finding:
    delay = cases.GPU_DELAY_US if results.gpu else cases.CPU_DELAY_US
    samples = [results.samples_us(cases.DELAY, side) for side in (BASE, PR)]
    once, twice = map(min, samples)  # a busy machine lengthens some samples, and a faulty timer moves all
    overhead = 2 * once - twice
    is_right = abs((twice - once) / delay - 1) <= CLOCK_ERROR and abs(overhead) <= MOST_OVERHEAD * delay
    text = f"a call with a delay of {delay:,} us took {once:,.0f} us, and a second delay added {twice - once:,.0f} us"
    if not is_right and once >= delay and _are_disturbed(*samples):
        return _noisy(text)
    return _finding(is_right, text, "Times are not to be trusted, unless the clock changed meanwhile")


def _cold_caches(results: _Results) -> Finding:
    row = results.timed(cases.CACHES)
    text = f"reading the weights took {row['base']:,.1f} us, and reading cached data {row['pr']:,.1f} us"
    is_right = row["delta"] <= -LEAST_CACHE_GAIN
    if is_right and row["verdict"] == "unresolved":
        return _noisy(text)
    return _finding(is_right, text, "The weights seem to stay in a cache, which makes small batches look too fast")


def _roofline(results: _Results) -> Finding:
    if results.run.header.roofline is None:
        return Finding("failed", "it could not be measured. See whether the GPU's memory is free")
    rows = [results.timed(case) for case in (cases.BYTES, cases.ARITHMETIC)]
    shares = [row["floor_us"] / row["base"] for row in rows]
    text = f"torch's matrix products reach {shares[0]:.0%} of the bandwidth and {shares[1]:.0%} of the 16-bit rate"
    if max(shares) > ABOVE_ROOFLINE:
        return _finding(False, text, "The roofline is too low")
    return _finding(min(shares) >= LEAST_ROOFLINE_SHARE, text, "The roofline is too high, or torch is very slow here")


def _profiler(results: _Results) -> Finding:
    first = [results.outcomes(cases.DELAY, side)[0] for side in (BASE, PR)]
    counts = [sum(launch.count for launch in outcome.launches if SPIN in launch.name) for outcome in first]
    profiles = [sum(outcome.stages_us.values()) for outcome in results.outcomes(cases.DELAY, PR)]
    share = min(profiles) / min(results.samples_us(cases.DELAY, PR))
    text = f"it saw {counts[0]:g} of 1 and {counts[1]:g} of 2 delays a call, and {share:.0%} of the call's time"
    if counts == [1, 2] and share > 1 + PROFILE_ERROR and _are_disturbed(profiles):
        return _noisy(text)
    return _finding(counts == [1, 2] and abs(share - 1) <= PROFILE_ERROR, text, "Ignore launches and stages")


def _telemetry(results: _Results) -> Finding:
    results.timed(cases.DELAY)  # it is read only after a sample
    readings = [record.telemetry for records in results.run.records.values() for record in records if record.telemetry]
    clocks = [mhz for reading in readings for mhz in reading.sm_mhz or ()]
    if not clocks:
        return Finding("failed", "no clock was read, so throttling goes unseen. Install nvidia-ml-py, or ROCm's amdsmi")
    heat = max(reading.temperature_c or 0 for reading in readings)
    text = f"{min(clocks):,} to {max(clocks):,} MHz, " + (f"up to {heat} C" if heat else "no temperature")
    text += "".join(f", throttled by {why}" for why in sorted({why for own in readings for why in own.throttled}))
    environment = results.run.header.environment
    if results.spin_rate and environment and (environment.platform or "").startswith("CUDA"):  # a spin counts the clock
        spun = results.spin_rate / 1e6
        if abs(max(clocks) / spun - 1) > CLOCK_ERROR:
            return _finding(False, text, f"A spin counted {spun:,.0f} MHz, so these may be another GPU's")
    if any(reading.other_processes for reading in readings):
        return Finding("unresolved", f"{text}. Another process used the GPU: repeat this when it is free")
    return Finding("ok", text)


def _wrong_kernel(results: _Results) -> Finding:
    row = results.rows[cases.WRONG]
    text = f"the right kernel is {row['base_status']}, and one that drops a token's expert is {row['pr_status']}"
    is_right = (row["base_status"], row["pr_status"], row["verdict"]) == ("ok", "wrong", "broke")
    return _finding(is_right, text, row["reason"] or "The check lets wrong kernels pass")


def _identical_code(results: _Results) -> Finding:
    rows = [results.timed(case) for case in ((cases.BYTES, cases.ARITHMETIC) if results.gpu else (cases.IDENTICAL,))]
    text, verdicts = "; ".join(map(_change, rows)), {row["verdict"] for row in rows}
    if "unresolved" in verdicts and verdicts <= {"same", "unresolved"}:
        return _noisy(text)
    return _finding(verdicts == {"same"}, text, "`ab` may report changes that are not there")


def _planted_change(results: _Results) -> Finding:
    row, planted = results.timed(cases.PLANTED), cases.PLANTED_CHANGE
    text = f"{planted:+.0%} in a delay gave {_change(row)}"
    is_covered = row["low"] is not None and row["low"] - PLANTED_ERROR <= planted <= row["high"] + PLANTED_ERROR
    if is_covered and row["verdict"] == "unresolved":
        return _noisy(text)
    return _finding(is_covered and row["verdict"] == "slower", text, "`ab` may miss a change, or misjudge its size")


_CHECKS: dict[str, Callable[[_Results], Finding]] = {
    "timer": _timer,
    "cold caches": _cold_caches,
    "roofline": _roofline,
    "profiler": _profiler,
    "telemetry": _telemetry,
    "wrong kernel": _wrong_kernel,
    "identical code": _identical_code,
    "planted change": _planted_change,
}
_NEED_A_GPU = (_cold_caches, _roofline, _telemetry)


def findings_of(measurement: Measurement) -> Iterator[tuple[str, Finding]]:
    results = _Results(measurement)
    for name, check in _CHECKS.items():
        try:
            is_possible = results.gpu or check not in _NEED_A_GPU
            yield name, check(results) if is_possible else Finding("left out", "it needs a GPU")
        except _DidNotRun as failure:
            yield name, Finding("failed", str(failure))


def _finding(is_right: bool, text: str, meaning: str) -> Finding:
    return Finding("ok", text) if is_right else Finding("failed", f"{text}. {meaning}")


def _noisy(text: str) -> Finding:
    return Finding("unresolved", f"{text}. The machine is too noisy to tell: repeat this when it is idle")


def _are_disturbed(*series: list[float]) -> bool:
    """Each holds repeated times of one delay."""
    return any(max(times) > (1 + CLOCK_ERROR) * min(times) for times in series)


def _change(row: Row) -> str:
    interval = "" if row["low"] is None else f" ({row['low']:+.2%} to {row['high']:+.2%})"
    return f"{row['delta']:+.2%}{interval}, {row['verdict']} after {row['pairs']} pairs"
