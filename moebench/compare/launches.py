"""One serving case on one side, from stored launches or from another tool's file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import ClassVar, Self

from moebench.common import counted
from moebench.compare.interval import geometric_mean
from moebench.compare.measured import Measured, Series
from moebench.compare.serving import mean_of, summarize
from moebench.privacy import scrub, scrub_paths
from moebench.results.accuracy import Evaluation, Score
from moebench.results.importers.base import Imported
from moebench.results.records import Outcome, Record
from moebench.results.serving import BUILTIN_KEYS, Percentiles, Profile, Served, Summary
from moebench.specs import Keys

_NAMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_OF_A_LAUNCH: dict[str, Callable[[Summary], float | None]] = {
    "ttft_ms": lambda launch: launch.ttft.median,
    "tpot_ms": lambda launch: launch.tpot.median,
    "first_token_ms": lambda launch: launch.first_token_ms,
    "tokens_per_second": lambda launch: launch.tokens_per_second,
    "step_ms": lambda launch: launch.tpot.median and launch.tpot.median * (launch.acceptance_length or 1),
}
_OF_A_PROFILE: dict[str, Callable[[Profile], float]] = {
    "gpu_step_ms": lambda profile: sum(profile.kernels_us.values()) / 1000,
    "gpu_prompt_ms": lambda profile: profile.prompt_us / 1000,
}
LEAST_GPU_SHARE = 0.75  # the gaps between a graph's kernels alone can take a fifth of a step
NOT_THE_MODELS = ("dummy weights", "synthetic acceptance")  # the labels of replies that no real model gave
_OWN_FLAGS = ("builtin", "vllm", "sglang", "llama.cpp")


@dataclass
class Launches(Measured):
    metrics: ClassVar[Sequence[str]] = tuple(_NAMES)
    launches: list[Summary] = field(default_factory=list)
    tried_profiles: dict[int, Profile] = field(default_factory=dict)  # by replicate
    evaluations: list[Evaluation] = field(default_factory=list)
    untimed_files: list[Summary] = field(default_factory=list)  # lm-eval's, which are no launches

    @classmethod
    def stored(cls, keys: Keys | None, records: list[Record], side: str) -> Self:
        own = super().stored(keys, [record for record in records if not record.evaluations], side)
        own.evaluations = [record.evaluations[side] for record in records if side in record.evaluations][:1]
        own.launches = [summarize(outcome.serving, outcome.notes) for outcome in own.outcomes if outcome.serving]
        profiled = (record for record in records if side in record.profiles and record.replicate in own.replicates)
        own.tried_profiles = {record.replicate: record.profiles[side] for record in profiled}
        return own

    @classmethod
    def imported(cls, result: Imported) -> Self:
        summary, model = result.summary, scrub_paths(result.model or "") or None
        keys = {"model": model, "concurrency": result.concurrency, "request_rate": result.request_rate}
        if result.scores:
            evaluation = Evaluation(scores=list(result.scores))
            return cls(keys, {0: Outcome(status="ok")}, evaluations=[evaluation], untimed_files=[summary])
        if summary.requests is not None and summary.requests == (summary.failed or 0):
            reason = scrub(f"no request succeeded: {summary.first_error or 'the file gives no cause'}")
            return cls(keys, {0: Outcome(status="crashed", reason=reason)})
        return cls(keys, {0: Outcome(status="ok")}, [], [summary])

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        whole = super().pooled(parts)
        whole.launches = [launch for part in parts for launch in part.launches]
        whole.evaluations = [evaluation for part in parts for evaluation in part.evaluations]
        whole.untimed_files = [file for part in parts for file in part.untimed_files]
        return whole

    def series(self, metric: str) -> Series:
        """One number a launch. For TTFT and TPOT that is the median over its requests."""
        if self.untimed_files:
            return self._series({}, "lm-eval's files hold no times")
        if metric in _OF_A_PROFILE:
            return self._series({index: _OF_A_PROFILE[metric](own) for index, own in self.profiles.items()})
        values = dict(zip(self.replicates, map(_OF_A_LAUNCH[metric], self.sound), strict=False))
        whole = all(values.get(index) for index in self.replicates)
        return self._series(values, None if whole else f"not every launch gave a {_NAMES.get(metric, metric)}")

    def kernel_series(self, *names: str) -> Series:
        """Of their time together."""
        profiles = self.profiles.items()
        return self._series({index: sum(own.kernels_us.get(name, 0) for name in names) for index, own in profiles})

    def _series(self, values: Mapping[int, float | None], lack: str | None = None) -> Series:
        known = {index: value for index, value in values.items() if value}
        return Series(
            self.keys is not None, self.outcome, known, lack or (None if known else "no profile"), is_served=True
        )

    @property
    def profiles(self) -> dict[int, Profile]:
        """By replicate."""
        return {
            index: own for index, own in sorted(self.tried_profiles.items()) if not own.error and self.status == "ok"
        }

    @property
    def scores(self) -> list[Score]:
        return [score for evaluation in self.evaluations for score in evaluation.scores]

    @property
    def evaluation_error(self) -> str | None:
        return next((evaluation.error for evaluation in self.evaluations if evaluation.error), None)

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.profiles.values() for name, us in own.kernels_us.items() if us))

    @property
    def step_time_ms(self) -> float | None:
        return self.step_ms or self.typical("tpot_ms")

    def gpu_share(self, metric: str) -> float | None:
        """Of a step's or a prompt's time by the client's clock, the part in which kernels ran."""
        gpu, ttft = (mean_of(self.series(name).values.values()) for name in (metric, "first_token_ms"))
        wall = self.step_time_ms if metric == "gpu_step_ms" else ttft or self.typical("ttft_ms")
        return gpu / wall if gpu and wall else None

    def waits_for_host(self, metric: str) -> bool:
        return (self.gpu_share(metric) or 1.0) < LEAST_GPU_SHARE

    @property
    def sound(self) -> list[Summary]:
        """A side that failed once gives no numbers."""
        return self.launches if self.status == "ok" else []

    @property
    def served(self) -> list[Served]:
        return [outcome.serving for outcome in self.outcomes if outcome.serving] if self.status == "ok" else []

    @property
    def is_url(self) -> bool:
        return str(self.key("server")).startswith(("http://", "https://"))

    @property
    def failed(self) -> int | None:
        known = [launch.failed for launch in self.launches if launch.failed is not None]
        return sum(known) if known else None

    @property
    def acceptances(self) -> list[float]:
        return [launch.acceptance_length for launch in self.sound if launch.acceptance_length]

    def _percentiles(self, metric: str) -> list[Percentiles]:
        return [getattr(launch, metric.removesuffix("_ms")) for launch in self.sound]

    def typical(self, metric: str, statistic: str = "median") -> float | None:
        values = [value for each in self._percentiles(metric) if (value := getattr(each, statistic)) is not None]
        return values[0] if len(values) == 1 else geometric_mean(values) if values and all(values) else None

    def mean(self, name: str) -> float | None:
        return mean_of(getattr(launch, name) for launch in self.sound)

    @property
    def step_ms(self) -> float | None:
        """TPOT is step time over acceptance length, so a change in it can be put down to one or the other."""
        steps = [s.tpot.median * s.acceptance_length for s in self.sound if s.tpot.median and s.acceptance_length]
        return geometric_mean(steps) if steps else None

    def labels(self) -> Iterator[str]:
        """What makes the numbers other than a real model's."""
        if self.key("weights") == "dummy":
            yield "dummy weights"
            if self.key("server") == "builtin" and self.key("routing"):
                yield f"{PurePath(self.key('routing')).name.removesuffix('.safetensors')} routing"
        if self.key("layers"):
            yield f"{self.key('layers')} layers"
        if self.key("experts"):
            yield f"{self.key('experts')} experts"
        if (self.key("speculative") or {}).get("acceptance"):
            yield "synthetic acceptance"

    def notes(self) -> Iterator[str]:
        yield from dict.fromkeys(note for launch in self.sound for note in launch.notes)
        if self.sound and self.key("speculative") and not self.acceptances:
            own_flags = self.key("server") in _OWN_FLAGS
            yield "the server reported no drafts" + ("" if own_flags else ", and moebench cannot turn them on in it")
        if self.key("server") != "builtin" and (unread := [key for key in BUILTIN_KEYS if self.key(key)]):
            yield f"{' and '.join(unread)} had no effect: only the built-in server reads that"
        if failed := [own.error for own in self.tried_profiles.values() if own.error]:
            yield f"{len(failed)} of {len(self.tried_profiles)} profiles failed: {failed[0]}"
        if self.key("prefix_cache") and (cached := self.mean("cached_tokens")) is not None:
            yield f"prefix cache on: {cached:,.0f} prompt tokens a launch came from it"
        if self.key("ignore_eos") and self.mean("accuracy") is not None:
            yield "replies were made to run on past their end, which can hide answers: grade with ignore_eos: false"
        if held_back := sum(launch.held_back for launch in self.sound):
            yield f"in {counted(held_back, 'request')} the first token came without text: TTFT is late, and TPOT low"

    def doubts(self) -> Iterator[str]:
        """What a reader must know before believing the numbers."""
        launches = self.sound
        if launches and self.failed:
            cause = next((scrub(launch.first_error) for launch in launches if launch.first_error), None)
            sent = sum(launch.requests or 0 for launch in launches)
            yield f"{self.failed:,} of {sent:,} requests failed" + (f" ({cause})" if cause else "")
        yield from dict.fromkeys(warning for launch in (*launches, *self.untimed_files) for warning in launch.warnings)
        if launches and self.evaluation_error:
            yield f"the evaluation failed: {self.evaluation_error}"
        if truncated := sum(launch.truncated for launch in launches):
            yield f"{counted(truncated, 'request')} got fewer tokens than asked for (truncated)"
        if not self.key("prefix_cache") and (cached := sum(launch.cached_tokens or 0 for launch in launches)):
            yield f"{counted(cached, 'prompt token')} came from the prefix cache, which lowers TTFT"
        if self.served and self.mean("output_tokens") is None:
            yield "the server gave no token counts (usage), so there is no TPOT"
        elif uncounted := sum(launch.uncounted for launch in launches):
            yield f"{counted(uncounted, 'request')} got no token counts (usage): no rate, and TPOT leaves them out"
        if overlong := sum(launch.overlong for launch in launches):
            yield f"{counted(overlong, 'request')} got more tokens than asked for"
        if buffered := sum(launch.buffered for launch in launches):
            yield f"in {counted(buffered, 'request')} much text came at once: TTFT is late, and they give no TPOT"
        if hiding := sum(launch.hiding for launch in launches):
            yield f"in {counted(hiding, 'request')} tokens were counted but not streamed: they are in TTFT, not TPOT"
        if any(served.cache_was_full for served in self.served):
            yield "the KV cache was full, which delayed requests: give the server a larger one in server_args"
        if any(launch.client_bound for launch in launches):
            yield "the client was the bottleneck at times, so its delay is in the numbers: give it a free core"
        if any(record.telemetry and record.telemetry.other_processes for record in self.records):
            yield "another process was using the GPU"


def series_of(base: Launches, pr: Launches, metric: str) -> tuple[Series, Series]:
    """For a row. TTFT comes from the many one-token requests, unless a launch of either side lacks them."""
    if metric == "ttft_ms" and has_first_tokens(base, pr):
        metric = "first_token_ms"
    return base.series(metric), pr.series(metric)


def has_first_tokens(*sides: Launches) -> bool:
    return all(side.sound and not side.series("first_token_ms").lack for side in sides)
