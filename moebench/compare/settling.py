"""Whether more launches of a serving case are worth starting."""

from moebench.compare.comparison import Comparison, Method, compare
from moebench.compare.details import summary
from moebench.compare.interval import deviation, half_width
from moebench.compare.launches import Launches, series_of
from moebench.compare.verdict import row_alpha

CLOSE_ENOUGH = 3  # margins either way, for TTFT: its noise is mostly the host's, which few machines keep within one


def wants_launches(base: Launches, pr: Launches, method: Method, cases: int) -> bool:
    """Stopping for want of hope adds no error: it only forgoes later looks. `cases` counts the serving cases."""
    ttft, tpot = (compare(*series_of(base, pr, metric), method) for metric in base.metrics)
    if base.waits_for_host("gpu_step_ms") or pr.waits_for_host("gpu_step_ms"):
        gpu = summary(base, pr, "gpu_step_ms", method, cases)
        tpot = gpu if gpu.change and _is_open(tpot) else tpot
    if _is_open(tpot) or (_is_open(ttft) and len(ttft.all_ratios) not in method.rule.looks):
        return True
    if not _is_open(ttft):
        return False
    rule, ratios = method.rule, ttft.all_ratios
    now, at_last = (half_width(deviation(ratios), pairs, row_alpha(rule)) for pairs in (len(ratios), rule.looks[-1]))
    estimate = abs(ttft.change.delta) if ttft.change else 0.0
    return now > CLOSE_ENOUGH * rule.margin >= at_last or estimate > max(at_last, rule.margin)


def _is_open(result: Comparison) -> bool:
    return result.verdict == "unresolved" and result.change is not None
