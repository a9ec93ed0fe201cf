"""The rows of serving cases: one for a case of a run, and one for each metric of a comparison."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moebench.compare.interval import Change, unpaired
from moebench.compare.replicates import log_ratios
from moebench.compare.serving import Agreement, agreement, mean_of
from moebench.compare.verdict import classify, judge, pairs_needed, row_alpha, status_verdict
from moebench.report.comparison_rows import change_keys, failure_text
from moebench.report.document import NOT_MEASURED, Row
from moebench.report.serving.measured import METRICS, Measured
from moebench.results.records import Rule

CASE_KEYS = (
    *("server", "model", "weights", "speculative", "backend", "format", "routing"),
    *("prompts", "image", "temperature", "concurrency", "request_rate"),
)
TIMES = ("ttft", "tpot", "itl", "latency")
PREDICTED = ("predicted_delta", "predicted_low", "predicted_high")
OTHER_REQUESTS = "the sides were sent different requests"


@dataclass(frozen=True)
class Method:
    """How the two sides' launches came about."""

    rule: Rule
    paired: bool
    obstacle: str | None = None  # why no interval could be trusted


def run_row(name: str, side: Measured) -> Row:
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
    }


def comparison_rows(name: str, base: Measured, pr: Measured, method: Method) -> list[Row]:
    same_requests = _inputs(base) == _inputs(pr)
    agreed = agreement(base.served, pr.served) if base.served and pr.served and same_requests else None
    greedy = base.key("temperature") == pr.key("temperature") == 0
    failed = [side.outcome for side in (pr, base) if side.outcome and side.status != "ok"]
    shared: Row = {
        "base_status": base.status,
        "pr_status": pr.status,
        "also": {},
        "log": next((outcome.log for outcome in failed if outcome.log), None),
        **{f"{label}_{k}": v for label, side in (("base", base), ("pr", pr)) for k, v in _numbers(side).items()},
        "same_token_counts": agreed.other_counts == 0 if agreed and agreed.other_counts is not None else None,
        "same_text": agreed.other_text == 0 if agreed and greedy else None,
        "answers_lost": agreed.lost if agreed else None,
        "answers_gained": agreed.gained if agreed else None,
        "labels": _by_side(list(base.labels()), list(pr.labels()), base, pr),
        "notes": [*_by_side(list(base.notes()), list(pr.notes()), base, pr), *_differences(agreed, greedy)],
        "warnings": [*_by_side(list(base.doubts()), list(pr.doubts()), base, pr), *_losses(agreed)],
    }
    if base.served and pr.served and not same_requests:
        shared["warnings"].append(OTHER_REQUESTS)
    return [_case_keys(name, [base, pr]) | _judged(metric, base, pr, method) | shared for metric in METRICS]


def _case_keys(name: str, sides: Sequence[Measured]) -> Row:
    """A key that differs between the sides is null."""
    values = {key: [side.key(key) for side in sides if side.settings] for key in CASE_KEYS}
    agreed = {key: each[0] if each and each.count(each[0]) == len(each) else None for key, each in values.items()}
    return {"case": name, "kind": "serving"} | agreed | {"kernel_case": None}


def _numbers(side: Measured) -> Row:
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


def _judged(metric: str, base: Measured, pr: Measured, method: Method) -> Row:
    row: Row = {"metric": metric, "base": base.typical(metric), "pr": pr.typical(metric)}
    row |= dict.fromkeys(("delta", "low", "high", "verdict", "reason", "pairs_needed", *PREDICTED)) | {"pairs": 0}
    if forced := _forced(base, pr):
        return row | dict(zip(("verdict", "reason"), forced, strict=True))
    old, new = ([time for time in side.medians(metric) if time] for side in (base, pr))
    if not (old and new) or (len(old), len(new)) != (len(base.sound), len(pr.sound)):
        return row | {"verdict": "skipped", "reason": f"not every launch gave a {METRICS[metric]}"}
    rule, obstacle = method.rule, method.obstacle or _unlike_forms(base, pr)
    if method.paired:
        ratios = log_ratios(list(zip(old, new, strict=True)))
        judgement = judge(ratios, rule)
        change, verdict, reason = judgement.change, judgement.verdict, _what_it_would_take(ratios, rule)
        if verdict == "unresolved" and len(ratios) >= max(2, rule.looks[-1]) and not obstacle:
            row["pairs_needed"] = pairs_needed(ratios, rule)
    else:
        change = unpaired(old, new, row_alpha(rule))
        verdict = classify(change, rule.margin)
        reason = "the launches differ too much among themselves: add more, or use moebench ab"
        if change.bounds is None:
            reason = "one launch cannot show its own noise: give each side several, or use moebench ab"
    if obstacle:
        change, verdict, reason = Change(change.log_ratio), "unresolved", obstacle
    row |= change_keys(change) | {"pairs": min(len(old), len(new))}
    return row | {"verdict": verdict, "reason": reason if verdict == "unresolved" else None}


def _forced(base: Measured, pr: Measured) -> tuple[str, str] | None:
    """The verdict and its reason, where the times have no say."""
    if base.settings and pr.settings and base.status is pr.status is None:
        return "unresolved", NOT_MEASURED
    verdict = status_verdict(base.status, pr.status)
    if verdict == "unmatched":
        return verdict, f"only the {'base' if base.status or not pr.settings else 'PR'} has this case"
    if verdict is None:  # the median of the requests that survived would flatter the PR
        return ("broke", f"on the PR alone, {next(pr.doubts())}") if pr.failed and base.failed == 0 else None
    failed = [(name, side.outcome) for name, side in (("PR", pr), ("base", base)) if side.status != "ok"]
    if len(texts := {failure_text(outcome) for _, outcome in failed if outcome}) < len(failed):
        return verdict, f"each side {texts.pop()}"
    return verdict, "; ".join(f"{name} {failure_text(outcome)}" for name, outcome in failed if outcome)


def _what_it_would_take(ratios: Sequence[float], rule: Rule) -> str:
    if len(ratios) < rule.looks[-1]:
        return f"only {len(ratios)} of {rule.looks[-1]} pairs of launches were made: --resume continues"
    if len(ratios) < 2:
        return "one launch cannot show its own noise: run again with --launches 5"
    if (needed := pairs_needed(ratios, rule)) is None:
        return "too noisy, or too near the margin, for more launches to settle: try more requests, or another --margin"
    return f"about {needed} pairs of launches would settle it: run again with --launches {needed}"


def _inputs(side: Measured) -> set[str | None]:
    return {outcome.inputs for outcome in side.outcomes if outcome.serving}


def _unlike_forms(base: Measured, pr: Measured) -> str | None:
    """With the same keys, requests differ only if one side's server refused their first form."""
    unlike = base.served and pr.served and base.settings == pr.settings and _inputs(base) != _inputs(pr)
    return OTHER_REQUESTS if unlike else None


def _by_side(old: list[str], new: list[str], base: Measured, pr: Measured) -> list[str]:
    if not (base.settings and pr.settings):
        return old + new
    return [
        text if text in old and text in new else f"{'base' if text in old else 'PR'}: {text}"
        for text in dict.fromkeys(old + new)
    ]


def _differences(agreed: Agreement | None, greedy: bool) -> Iterator[str]:
    if agreed and agreed.other_counts:
        yield f"token counts differ between the sides in {agreed.other_counts} of {agreed.requests} requests"
    if agreed and greedy and agreed.other_text:
        own = ", as it does between launches of one side" if agreed.unsteady else ""
        yield f"greedy text differs between the sides in {agreed.other_text} of {agreed.requests} requests{own}"


def _losses(agreed: Agreement | None) -> Iterator[str]:
    if agreed and (agreed.lost or 0) > (agreed.gained or 0):
        yield f"accuracy fell: {agreed.lost} right answers turned wrong, and {agreed.gained} wrong ones turned right"
