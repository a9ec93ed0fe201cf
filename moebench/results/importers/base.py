"""What an importer gives: one result in moebench's definitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from moebench.results.accuracy import Score
from moebench.results.importers.settings import Settings
from moebench.results.serving import Percentiles, Summary

Object = dict[str, Any]
NO_TEXT = "the reply held no text"  # such a request counts as failed: it has no first token to time
_LISTS = ("ttfts", "itls", "output_lens", "generated_texts", "errors")


@dataclass(frozen=True)
class Imported:
    summary: Summary
    model: str | None = None
    concurrency: float | None = None
    request_rate: float | None = None
    settings: Settings = field(default_factory=Settings)
    variant: str = ""  # what else tells it from the file's other results
    sweep_step: str | None = None  # what was asked for, where the tool chose the rate
    text_tokens: float | None = None  # found in a reply's text, where the tool only assumes its length
    device: str | None = None
    scores: tuple[Score, ...] = ()  # of lm-eval, whose results have no times

    @property
    def name(self) -> str:
        sizes = {"in": self.summary.input_tokens, "out": self.summary.output_tokens}
        words = [PurePosixPath(self.model or "").name, *(f"{key}={size:.0f}" for key, size in sizes.items() if size)]
        load = {"concurrency": self.concurrency, "rate": self.request_rate}
        words += [f"{key}={value:g}" for key, value in load.items() if value]
        return " ".join(filter(None, [*words, self.variant])) or "result"


class ImpossibleValue(ValueError):
    def __init__(self, key: str, value: object, wanted: str) -> None:
        super().__init__(f"in {key}, {str(value)[:40]!r} stands where {wanted} should")


def positive(value: object, key: str) -> float | None:
    """None for what the tools write when they have no value: null, 0, NaN or infinity."""
    if value is None or value == "inf":
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0:
        raise ImpossibleValue(key, value, "a positive number")
    return float(value) if 0 < value < math.inf else None


def number(content: Object, key: str) -> float | None:
    return positive(content.get(key), key)


def whole(value: object, key: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise ImpossibleValue(key, value, "a count")
    return int(value)


def count(content: Object, key: str, default: int | None = None) -> int:
    """Without a default, the file must have it."""
    return default if default is not None and content.get(key) is None else whole(content[key], key)


def per_request(content: Object, key: str, requests: int) -> float | None:
    return (count(content, key, 0) / requests or None) if requests else None


def sent_all_at_once(result: Object, concurrency: int | None, rate: float | None) -> bool:
    """Then the number of requests is the load."""
    return not rate and (not concurrency or count(result, "completed") < concurrency)


def flat_spread(result: Object, metric: str) -> Percentiles:
    """From keys such as `median_ttft_ms`."""
    return Percentiles(*(number(result, f"{name}_{metric}_ms") for name in ("median", "mean", "p90", "p99")))


def first_error(errors: Sequence[object]) -> str | None:
    """Its last line: the tools store whole tracebacks."""
    return next((str(error).strip().splitlines()[-1] for error in errors if error and str(error).strip()), None)


def without_text(requests: int) -> Summary:
    return Summary(requests=requests, failed=requests, first_error=NO_TEXT)


@dataclass(frozen=True)
class Stream:
    """One request, from the lists that vLLM and SGLang add on request."""

    ttft_ms: float
    gaps_ms: list[float]
    tokens: int | None
    text: str | None

    @property
    def latency_ms(self) -> float:
        return self.ttft_ms + sum(self.gaps_ms)


def streams(result: Object, warnings: list[str]) -> list[Stream]:
    """Of the requests that report no error. The lists are in seconds."""
    lists = {key: result[key] for key in _LISTS if result.get(key)}
    if len({len(values) for values in lists.values()}) > 1:
        warnings.append(f"the file's lists of requests ({', '.join(lists)}) differ in length, and are left out")
        return []
    requests = (dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    return [
        Stream(
            1000 * (number(request, "ttfts") or 0),
            [1000 * (positive(gap, "itls") or 0) for gap in request.get("itls") or []],
            count(request, "output_lens") if "output_lens" in request else None,
            request.get("generated_texts"),
        )
        for request in requests
        if "ttfts" in request and not request.get("errors")
    ]
