"""From the replies of a launch to its numbers, and what two sides' replies have in common."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from moebench.results.serving import Drafts, Percentiles, Reply, Served, Summary, time_per_token

BUSY_CLIENT, LATE_CLIENT_MS = 0.8, 5.0
TRIMMED = 0.1  # at each end
_BRIEF_SECONDS = 0.2  # in less, setting up the requests is most of the client's time


def summarize(served: Served, notes: Sequence[str] = ()) -> Summary:
    good = [reply for reply in served.replies if reply.error is None]
    errors = [reply.error for reply in served.replies if reply.error is not None]
    outputs, cached = _known(reply.output_tokens for reply in good), _known(reply.cached_tokens for reply in good)
    strained = served.client_busy > BUSY_CLIENT or served.client_lag_ms > LATE_CLIENT_MS
    return Summary(
        ttft=Percentiles.of(reply.ttft_ms for reply in good),
        tpot=Percentiles.of(map(_time_per_token, good)),
        itl=Percentiles.of(gap for reply in good for gap in reply.gaps_ms),
        latency=Percentiles.of(reply.latency_ms for reply in good),
        requests=len(served.replies),
        failed=len(errors),
        first_error=errors[0] if errors else None,
        input_tokens=mean_of(reply.input_tokens for reply in good),
        output_tokens=mean_of(outputs),
        tokens_per_second=sum(outputs) / served.seconds
        if outputs and served.seconds and len(outputs) == len(good)
        else None,
        acceptance_length=acceptance_length(served.drafts, outputs) if served.drafts else None,
        cached_tokens=sum(cached) if cached else None,
        truncated=sum(reply.truncated for reply in good),
        held_back=sum(reply.held_back for reply in good),
        overlong=sum(reply.overlong for reply in good),
        buffered=sum(reply.buffered and not reply.hidden_tokens for reply in good),
        hiding=sum(reply.hidden_tokens > 0 for reply in good),
        uncounted=len(good) - len(outputs),
        first_token_ms=_trimmed_mean(served.first_token_ms),
        accuracy=mean_of(reply.correct for reply in served.replies),
        client_bound=strained and served.seconds > _BRIEF_SECONDS,
        notes=list(notes),
    )


def _time_per_token(reply: Reply) -> float | None:
    """Over the tokens that were streamed as they were made."""
    tokens = reply.output_tokens and reply.output_tokens - reply.hidden_tokens
    return None if reply.buffered else time_per_token(reply.ttft_ms, reply.latency_ms, tokens)


def _trimmed_mean(values: Sequence[float]) -> float | None:
    """A host flips between a fast and a slow state, where a median would flip too. The ends are stalls."""
    cut = int(TRIMMED * len(values))
    return mean_of(sorted(values)[cut : len(values) - cut])


def request_noise(base: Sequence[Served], pr: Sequence[Served]) -> float | None:
    """The standard error of a pair's log ratio of TPOT, from the spread of its requests alone. None is unknown.

    Each request is compared with the same one on the other side, so that a long prompt or a slow start cancels.
    """
    variances = []
    for before, after in zip(base, pr, strict=False):
        times = ((_time_per_token(old), _time_per_token(new)) for _, old, new in _answered_by_both(before, after))
        ratios = [math.log(new / old) for old, new in times if old and new]
        if len(ratios) > 1:
            variances.append(statistics.variance(ratios) / len(ratios))
    return math.sqrt(statistics.fmean(variances)) if variances else None


def fails_more(base: tuple[int, int], pr: tuple[int, int]) -> bool:
    """Each is the failed requests and all of them. Any failure counts if the base has none; else Fisher's test does."""
    (old, old_sent), (new, new_sent) = base, pr
    if not (old and new):
        return new > old
    failed, all_ways = old + new, _log_ways(old_sent + new_sent, old + new)
    ways = (_log_ways(new_sent, n) + _log_ways(old_sent, failed - n) for n in range(new, min(failed, new_sent) + 1))
    return math.fsum(math.exp(each - all_ways) for each in ways) < 0.01


def _log_ways(among: int, chosen: int) -> float:
    return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)


def acceptance_length(drafts: Drafts, output_tokens: Sequence[int]) -> float | None:
    """Tokens per decoding step: 1 + accepted drafts / steps, with the steps that had no draft counted too.

    Each step gives one token of the target's own, so there were at least as many steps as such tokens.
    """
    steps = max(drafts.steps, sum(tokens - 1 for tokens in output_tokens) - drafts.accepted)
    return 1 + drafts.accepted / steps if steps > 0 else None


@dataclass(frozen=True)
class Agreement:
    """Of the same requests on two sides. Counts are of requests; None is unknown."""

    requests: int
    other_counts: int | None  # whose input or output tokens differ, in any pair of launches
    other_text: int
    unsteady: bool  # a side's own text changed from launch to launch
    lost: int | None  # right on the base and wrong on the PR, in the first pair
    gained: int | None


def agreement(base: Sequence[Served], pr: Sequence[Served]) -> Agreement:
    pairs = [pair for before, after in zip(base, pr, strict=False) for pair in _answered_by_both(before, after)]
    counted = any(old.output_tokens is not None and new.output_tokens is not None for _, old, new in pairs)
    first = zip(base[0].replies, pr[0].replies, strict=False)
    graded = [(old.correct, new.correct) for old, new in first if None not in (old.correct, new.correct)]
    return Agreement(
        requests=len({index for index, _, _ in pairs}),
        other_counts=len({index for index, old, new in pairs if _counts(old) != _counts(new)}) if counted else None,
        other_text=len({index for index, old, new in pairs if old.text_hash != new.text_hash}),
        unsteady=_unsteady(base) or _unsteady(pr),
        lost=graded.count((True, False)) if graded else None,
        gained=graded.count((False, True)) if graded else None,
    )


def _answered_by_both(base: Served, pr: Served) -> list[tuple[int, Reply, Reply]]:
    """Each request's index, and its two replies."""
    both = enumerate(zip(base.replies, pr.replies, strict=False))
    return [(index, old, new) for index, (old, new) in both if old.error is None and new.error is None]


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _known(values: Iterable[int | None]) -> list[int]:
    return [value for value in values if value is not None]


def _counts(reply: Reply) -> tuple[int | None, int | None]:
    return reply.input_tokens, reply.output_tokens


def _unsteady(launches: Sequence[Served]) -> bool:
    by_request = zip(*(launch.replies for launch in launches), strict=False)
    return any(len({reply.text_hash for reply in replies} - {None}) > 1 for replies in by_request)
