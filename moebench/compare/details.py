"""What is finer than the rows: a kernel case's stages, and a serving case's throughput, GPU time and accuracy.

Details have a 5% of error of their own, which the two kinds of case share equally. Half of the serving part goes to
the kernels, so that their number cannot blur the rest. Accuracy, where a case has it, takes half of the kernels' part.
It takes all if there are no times.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from moebench.compare.accuracy import accuracy_detail, tasks_of
from moebench.compare.comparison import Comparison, Method, compare
from moebench.compare.document import Row
from moebench.compare.interval import mean
from moebench.compare.launches import Launches
from moebench.compare.matching import Match, sides_of
from moebench.compare.same_work import more_failures, unlike_forms
from moebench.compare.stages import STAGE_US, Stage

SUMMARIES = ("tokens_per_second", "step_ms", "gpu_step_ms", "gpu_prompt_ms")
_MORE_IS_FASTER = {"slower": "faster", "faster": "slower"}


def details_of(served: Sequence[Match], stages: Sequence[Stage] = ()) -> list[Row]:
    kinds = bool(stages) + bool(served)
    served = [
        replace(match, method=_with_rule(match.method, alpha=match.method.rule.alpha / kinds)) for match in served
    ]
    return [*(_stage_row(stage, len(stages) * kinds) for stage in stages), *_serving_details(served)]


def _stage_row(stage: Stage, rows: int) -> Row:
    result = compare(stage.base, stage.pr, _with_rule(stage.method, rows=rows))
    return _row(stage.case, STAGE_US, stage.name, result) | {"share": _change_us(result) / stage.call_us}


def _with_rule(method: Method, **changed: float) -> Method:
    return replace(method, rule=method.rule.model_copy(update=changed))


def _serving_details(matches: Sequence[Match]) -> list[Row]:
    timed = [match for match in matches if _did_the_same_work(*sides_of(match))]
    kernels = [list(dict.fromkeys(name for side in sides_of(match) for name in side.kernels)) for match in timed]
    replaced = [_replaced(*sides_of(match)) for match in timed]
    tasks = [(match, task) for match in matches for task in tasks_of(match)]
    kernel_shares = (sum(map(len, kernels)) + sum(map(bool, replaced))) * (2 if tasks else 1)
    found: list[Row] = []
    for match, names, one_sided in zip(timed, kernels, replaced, strict=True):
        for metric in SUMMARIES:
            if (result := summary(*sides_of(match), metric, match.method, len(matches))).change:
                found.append(_row(match.name, metric, None, result))
        found += _kernel_rows(match, names, one_sided, _with_half_the_error(match.method, kernel_shares))
    share = 1 / 4 if any(side.launches for match in matches for side in sides_of(match)) else 1
    return found + [accuracy_detail(match, task, share * match.method.rule.alpha / len(tasks)) for match, task in tasks]


def _did_the_same_work(base: Launches, pr: Launches) -> bool:
    return base.status == pr.status == "ok" and not (more_failures(base, pr) or unlike_forms(base, pr))


def summary(base: Launches, pr: Launches, metric: str, method: Method, cases: int) -> Comparison:
    """`cases` counts the table's serving cases."""
    result = compare(base.series(metric), pr.series(metric), _with_half_the_error(method, len(SUMMARIES) * cases))
    verdicts = _MORE_IS_FASTER if metric == "tokens_per_second" else {}
    return replace(result, verdict=verdicts.get(result.verdict, result.verdict))


def _replaced(base: Launches, pr: Launches) -> list[str]:
    """The kernels that only one side has, if every launch of both sides ran one of them."""
    names = sorted({*base.kernels} ^ {*pr.kernels})
    everywhere = all(0 < len(side.kernel_series(*names).values) == len(side.profiles) for side in (base, pr))
    return names if everywhere else []


def _kernel_rows(match: Match, names: list[str], replaced: list[str], method: Method) -> Iterator[Row]:
    base, pr = sides_of(match)
    if not (base.profiles and pr.profiles and (step_ms := base.step_time_ms)):
        return
    for name in names:
        old, new = base.kernel_series(name), pr.kernel_series(name)
        if old.values and new.values:
            result = compare(old, new, method)
        else:  # in some launches only, it may be an autotuner's luck
            everywhere = len(new.values) == len(pr.profiles) or len(old.values) == len(base.profiles)
            verdict = ("appeared" if new.values else "gone") if everywhere else "unresolved"
            result = Comparison(verdict, None, list(old.values.values()), list(new.values.values()))
        yield _row(match.name, "kernel_us", name, result) | _share(result, step_ms)
    if replaced:
        result = compare(base.kernel_series(*replaced), pr.kernel_series(*replaced), method)
        yield _row(match.name, "replaced_us", None, result) | _share(result, step_ms)


def _share(result: Comparison, step_ms: float) -> Row:
    return {"share": _change_us(result) / 1000 / step_ms}


def _change_us(result: Comparison) -> float:
    before, after = (mean(values or [0.0]) for values in (result.base_values, result.pr_values))
    return after - before


def _with_half_the_error(method: Method, rows: int) -> Method:
    return _with_rule(method, rows=2 * rows)


def _row(case: str, metric: str, name: str | None, result: Comparison) -> Row:
    row = {"case": case, "metric": metric, "name": name, **result.to_row()}
    return {key: value for key, value in row.items() if key != "reason"}
