"""Several stored runs as one, so that their cases share a table and its 5% of error."""

from collections import ChainMap, Counter
from collections.abc import Iterator
from typing import Any

from moebench.errors import InputError
from moebench.results.records import Header
from moebench.results.store import Run


def joined(runs: dict[str, Run]) -> Run:
    """By their names. Each case keeps the looks that it was measured with."""
    (name, first), *others = ((name, run.header) for name, run in runs.items())
    for other, header in others:
        if unlike := next(_differences(first, header), None):
            raise InputError(f"{name} and {other} cannot share a table: {unlike}. Report each on its own.")
    headers = [run.header for run in runs.values()]
    cases = [
        case.model_copy(update={"looks": rule.looks if (rule := header.rule_of(case)) else None})
        for header in headers
        for case in header.cases
    ]
    if twice := next((name for name, count in Counter(case.name for case in cases).items() if count > 1), None):
        raise InputError(f"'{twice}' is in two of the runs. Leave one out, or use `moebench compare`.")
    rows = {"rows": sum(header.rule.rows for header in headers if header.rule)}
    whole: dict[str, Any] = {"cases": cases, "scenarios": {k: v for own in headers for k, v in own.scenarios.items()}}
    for key in ("rule", "serving_rule", "roofline", "environment"):
        value = next(filter(None, (getattr(header, key) for header in headers)), None)
        whole[key] = value.model_copy(update=rows) if value and key.endswith("rule") else value
    return Run(first.model_copy(update=whole), ChainMap(*(dict(run.records) for run in runs.values())))


def _differences(one: Header, other: Header) -> Iterator[str]:
    if [side.name for side in one.sides] != [side.name for side in other.sides]:
        yield "their sides differ"
        return
    for old, new in zip(one.sides, other.sides, strict=True):
        if (old.commit and old.tree, old.env, old.settings) != (new.commit and new.tree, new.env, new.settings):
            yield f"the code or the settings of the {old.name} side differ"
        if old.environment and new.environment and old.environment != new.environment:
            yield "they come from different hardware or software"
    if one.rule and other.rule and one.rule.margin != other.rule.margin:
        yield "their margins differ"
