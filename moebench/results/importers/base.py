"""What an importer gives: one result in moebench's definitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from moebench.results.serving import Spread, Summary

Object = dict[str, Any]


@dataclass(frozen=True)
class Imported:
    summary: Summary
    model: str | None = None
    concurrency: float | None = None
    request_rate: float | None = None
    variant: str = ""  # what else tells it from the file's other results

    @property
    def name(self) -> str:
        sizes = {"in": self.summary.input_tokens, "out": self.summary.output_tokens}
        words = [PurePosixPath(self.model or "").name, *(f"{key}={size:.0f}" for key, size in sizes.items() if size)]
        load = {"concurrency": self.concurrency, "rate": self.request_rate}
        words += [f"{key}={value:g}" for key, value in load.items() if value]
        return " ".join(filter(None, [*words, self.variant])) or "result"


def number(value: object) -> float | None:
    """None for what the tools write when they have no value: null, 0, NaN or infinity."""
    if value is None or value == "inf":
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise ValueError(f"{str(value)[:40]!r} stands where a positive number should")
    return float(value) if 0 < value < math.inf else None


def count(value: object) -> int:
    return round(number(value) or 0)


def per_request(total: object, requests: int) -> float | None:
    amount = number(total)
    return amount / requests if amount and requests else None


def flat_spread(result: Object, metric: str) -> Spread:
    """From keys such as `median_ttft_ms`."""
    return Spread(*(number(result.get(f"{name}_{metric}_ms")) for name in ("median", "mean", "p90", "p99")))


def first_error(errors: Sequence[object]) -> str | None:
    """Its last line: the tools store whole tracebacks."""
    return next((str(error).strip().splitlines()[-1] for error in errors if error and str(error).strip()), None)
