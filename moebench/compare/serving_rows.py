"""The rows of serving cases: one for a case of a run, and one for each metric of a comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moebench.compare.accuracy import run_keys
from moebench.compare.comparison import compare
from moebench.compare.document import Row
from moebench.compare.interval import deviation
from moebench.compare.launches import Launches, has_first_tokens, series_of
from moebench.compare.matching import Match, sides_of
from moebench.compare.measured import agreed_keys, gpus_of
from moebench.compare.same_work import OTHER_REQUESTS, have_same_requests, more_failures, unlike_forms
from moebench.compare.serving import Agreement, agreement, mean_of, request_noise
from moebench.compare.settling import wants_launches
from moebench.compare.verdict import pairs_needed
from moebench.results.records import Rule
from moebench.results.serving import Served

CASE_KEYS = (
    *("server", "model", "weights", "speculative", "backend", "format", "routing"),
    *("prompts", "image", "temperature", "concurrency", "request_rate"),
)
TIMES = ("ttft", "tpot", "itl", "latency")
WITHIN_LAUNCH_SHARE = 0.5  # of the variance between pairs, above which more requests are advised
PREDICTED = ("predicted_delta", "predicted_low", "predicted_high")


def run_row(name: str, side: Launches) -> Row:
    outcome = side.outcome
    return {
        **_case_keys(name, [side]),
        **{key: getattr(outcome, key, None) for key in ("status", "phase", "reason")},
        **_numbers(side),
        "labels": list(side.labels()),
        "notes": list(side.notes()),
        "warnings": list(side.doubts()),
        "server_command": side.served[0].command if side.served else [],
        "log": outcome.log if outcome else None,
        "cards": gpus_of(side),
        **run_keys(side),
    }


def comparison_rows(match: Match, cases: int = 1) -> list[Row]:
    """`cases` counts the table's serving cases."""
    base, pr = sides_of(match)
    same_requests = have_same_requests(base, pr)
    agreed = agreement(base.served, pr.served) if base.served and pr.served and same_requests else None
    greedy = base.key("temperature") == pr.key("temperature") == 0
    shared: Row = {
        **match.statuses(),
        "log": match.log,
        **{f"{label}_{k}": v for label, side in (("base", base), ("pr", pr)) for k, v in _numbers(side).items()},
        "same_token_counts": agreed.other_counts == 0 if agreed and agreed.other_counts is not None else None,
        "same_text": agreed.other_text == 0 if agreed and greedy else None,
        "answers_lost": agreed.lost if agreed else None,
        "answers_gained": agreed.gained if agreed else None,
        "labels": _by_side(list(base.labels()), list(pr.labels()), base, pr),
        "notes": [
            *_by_side(list(base.notes()), list(pr.notes()), base, pr),
            *_differences(agreed, greedy, [*base.served, *pr.served]),
        ],
        "warnings": [*_by_side(list(base.doubts()), list(pr.doubts()), base, pr), *_losses(agreed)],
        "cards": gpus_of(base, pr),
        **_launch_facts(base, pr),
    }
    if base.served and pr.served and not same_requests:
        shared["warnings"].append(OTHER_REQUESTS)
    if match.changed_keys:  # they may be the very thing that is compared
        shared["warnings"].append(f"the sides differ in {'; '.join(match.changed_keys)}")
    return [_case_keys(match.name, [base, pr]) | _judged(metric, match, cases) | shared for metric in base.metrics]


def _case_keys(name: str, sides: Sequence[Launches]) -> Row:
    untimed = {"untimed": True} if any(side.untimed_files for side in sides) else {}
    return {"case": name, "kind": "serving", **agreed_keys(CASE_KEYS, sides), "kernel_case": None, **untimed}


def _numbers(side: Launches) -> Row:
    row: Row = {f"{time}_ms": side.typical(time) for time in TIMES}
    row |= {f"{time}_{name}_ms": side.typical(time, name) for time in TIMES for name in ("mean", "p90", "p99")}
    means = ("input_tokens", "output_tokens", "tokens_per_second", "acceptance_length", "cached_tokens")
    row |= {name: side.mean(name) for name in means}
    return row | {
        "acceptance_range": [min(side.acceptances), max(side.acceptances)] if side.acceptances else None,
        "step_ms": side.step_ms,
        "ready_seconds": mean_of(served.ready_seconds for served in side.served),
        "moe_share": None,  # link.py fills it in
        "accuracy": side.sound[0].accuracy if side.sound else None,
        "requests": side.launches[0].requests if side.launches else None,
        "failed_requests": side.failed,
        "truncated_requests": sum(launch.truncated for launch in side.sound) if side.served else None,
        "server_launches": len(side.sound),
    }


def _judged(metric: str, match: Match, cases: int) -> Row:
    base, pr = sides_of(match)
    method = replace(match.method, obstacle=match.method.obstacle or unlike_forms(base, pr))
    result = compare(*series_of(base, pr, metric), method)
    if failures := more_failures(base, pr):  # The median of the requests that survived would flatter the PR.
        result = result.overruled("broke", failures)
    elif result.verdict == "unresolved" and not result.reason:
        ratios, rule = result.all_ratios, method.rule
        is_over = len(ratios) >= rule.looks[-1] or (
            len(ratios) in rule.looks and not wants_launches(base, pr, method, cases)
        )
        needed = pairs_needed(ratios, rule) if is_over and len(ratios) > 1 else None
        reason = _what_it_would_take(len(ratios), needed, is_over, rule)
        if metric == "tpot_ms" and _has_too_few_requests(base, pr, ratios):
            reason += ". Most of the noise is within a launch, so a new run with more `requests` may settle sooner"
        result = replace(result, reason=reason, pairs_needed=needed)
    row = {"metric": metric, **result.to_row(), "pairs_needed": result.pairs_needed, **dict.fromkeys(PREDICTED)}
    row["pairs"] = row.pop("pairs")  # a CSV's columns keep their order
    exact = {"base": base.typical(metric), "pr": pr.typical(metric)}  # a lone time does not pass through a logarithm
    is_median = metric != "ttft_ms" or not has_first_tokens(base, pr)
    return row | exact if is_median and not (method.paired and result.pairs > 1) else row


def _has_too_few_requests(base: Launches, pr: Launches, ratios: Sequence[float]) -> bool:
    """A request costs a second, where a launch costs a minute."""
    if len(ratios) < 3 or not have_same_requests(base, pr):
        return False
    if not all(own.sharing for own in base.served):  # a run of the first release keeps the reasons that it had
        return False
    noise = request_noise(base.served, pr.served)
    return noise is not None and noise**2 > WITHIN_LAUNCH_SHARE * deviation(ratios) ** 2


def _what_it_would_take(pairs: int, needed: int | None, is_over: bool, rule: Rule) -> str:
    if not is_over:
        planned = next(look for look in rule.looks if look > pairs)
        # After a look, the case may be settled in its own run and not in a joined table, whose intervals are wider.
        flags = f"--resume --launches {planned}" if pairs >= rule.looks[0] else "--resume"
        return f"only {pairs} of {planned} pairs of launches were made: {flags} continues"
    if pairs < 2:
        return "one launch cannot show its own noise: run again with --launches 5"
    if needed is None:
        return "too noisy, or too near the margin, for more launches to settle: try more requests, or another --margin"
    return f"about {needed} pairs of launches would settle it: run again with --launches {needed}"


def _launch_facts(base: Launches, pr: Launches) -> Row:
    served = [*base.served, *pr.served]
    row: Row = {
        "sharing": list(dict.fromkeys(own.sharing for own in served if own.sharing)) or None,
        "most_alive": max((own.alive for own in served if own.alive), default=None),
        "host": "; ".join(dict.fromkeys(own.host for own in served if own.host)) or None,
        "first_token_requests": sum(len(own.first_token_ms) for own in served) if has_first_tokens(base, pr) else 0,
    }
    for label, side in (("base", base), ("pr", pr)):
        row[f"{label}_gpu_bytes"] = mean_of(own.gpu_bytes for own in side.served)
        row |= {f"{label}_gpu_{part}_share": side.gpu_share(f"gpu_{part}_ms") for part in ("step", "prompt")}
    for part in ("step", "prompt"):
        row[f"{part}_waits_for_host"] = base.waits_for_host(f"gpu_{part}_ms") or pr.waits_for_host(f"gpu_{part}_ms")
    return row


def _by_side(old: list[str], new: list[str], base: Launches, pr: Launches) -> list[str]:
    if not (base.keys and pr.keys):
        return old + new
    return [
        text if text in old and text in new else f"{'base' if text in old else 'PR'}: {text}"
        for text in dict.fromkeys(old + new)
    ]


def _differences(agreed: Agreement | None, greedy: bool, launches: list[Served]) -> Iterator[str]:
    if agreed and agreed.other_counts:
        yield f"token counts differ between the sides in {agreed.other_counts} of {agreed.requests} requests"
    if agreed and greedy and agreed.other_text:
        own = ", as it does between launches of one side" if agreed.unsteady else ""
        first = min((served.first_difference for served in launches if served.first_difference), default=None)
        where = f", first at character {first[1] + 1} of reply {first[0] + 1}" if first else ""
        yield f"greedy text differs between the sides in {agreed.other_text} of {agreed.requests} requests{own}{where}"


def _losses(agreed: Agreement | None) -> Iterator[str]:
    if agreed and (agreed.lost or 0) > (agreed.gained or 0):
        yield f"accuracy fell: {agreed.lost} right answers turned wrong, and {agreed.gained} wrong ones turned right"
