"""A Document that compares serving results which were made apart: stored runs, or other tools' files."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from moebench.report import findings
from moebench.report.build_separate import NOT_INTERLEAVED, obstacles, separate_document
from moebench.report.document import Document, Row
from moebench.report.serving.build import DEFINITIONS, kernel_part, with_rows
from moebench.report.serving.link import Kernels
from moebench.report.serving.measured import METRICS, RUNNING_SERVERS, Measured
from moebench.report.serving.rows import Method, comparison_rows
from moebench.results.importers import read_results
from moebench.results.records import BASE, ONLY, PR, Rule
from moebench.results.store import Run

Source = Run | Path
_WORKLOAD = (
    *("input_tokens", "output_tokens", "system_tokens", "image", "data"),
    *("temperature", "ignore_eos", "concurrency", "request_rate"),
)
_SAME_LENGTH = 0.05  # tools count a prompt's special tokens differently


@dataclass(frozen=True)
class _Results:
    tool: str
    cases: dict[str, Measured]


def compare_serving(base: Sequence[Source], pr: Sequence[Source], margin: float, command: str) -> Document:
    runs = [[source for source in side if isinstance(source, Run)] for side in (base, pr)]
    results = [[_results(source) for source in side] for side in (base, pr)]
    every = [*results[0], *results[1]]
    if any(each.tool != "moebench" for each in every) and all(len(each.cases) == 1 for each in every):
        name = next(iter(every[0].cases))  # tools name a case each in their own way, and there is no choice to make
        results = [[_Results(each.tool, {name: next(iter(each.cases.values()))}) for each in side] for side in results]
    names = [dict.fromkeys(name for each in side for name in each.cases) for side in results]
    kernels = [[part for run in side if (part := kernel_part(run)).header.cases] for side in runs]
    serving_rows = len(METRICS) * len(names[0].keys() & names[1].keys())
    if all(kernels):
        document = separate_document(kernels[0], kernels[1], margin, command, serving_rows)
    else:
        document = _empty(runs, margin, command)
    rule = Rule(margin=margin, looks=(1,), rows=serving_rows + len(document.rows))
    obstacle = next(_obstacles(every, runs), None)
    links = Kernels.of(document.rows, *((side[0].header, ONLY) for side in kernels if all(kernels)))
    rows = [row for name in names[0] | names[1] for row in _rows(name, results, rule, obstacle, links)]
    return with_rows(document, rows, list(_warnings(every, kernels, obstacle)), [DEFINITIONS, _note(results)])


def _results(source: Source) -> _Results:
    if isinstance(source, Path):
        tool, imported = read_results(source)
        return _Results(tool, {name: Measured.imported(result) for name, result in imported.items()})
    cases = [case for case in source.header.cases if case.kind == "serving"]
    stored = {c.name: Measured.stored(c.sides[ONLY], source.records.get(c.name, []), ONLY) for c in cases}
    return _Results("moebench", stored)


def _empty(runs: list[list[Run]], margin: float, command: str) -> Document:
    named = zip((BASE, PR), runs, strict=True)
    sides = [side[0].header.sides[0].model_copy(update={"name": name}) for name, side in named if side]
    warnings = [NOT_INTERLEAVED, *(findings.side_warnings(*sides) if len(sides) == 2 else [])]
    return Document(True, "", [], sides, None, warnings=warnings, command=command, margin=margin)


def _rows(name: str, results: list[list[_Results]], rule: Rule, obstacle: str | None, links: Kernels) -> list[Row]:
    parts = [[each.cases[name] for each in side if name in each.cases] for side in results]
    base, pr = Measured(), Measured()
    for whole, own in zip((base, pr), parts, strict=True):
        for part in own:
            whole.extend(part)
    first, *others = (*parts[0], *parts[1])
    if unlike := sorted({key for other in others for key in _unlike(first, other)}):
        obstacle = f"not the same workload: {', '.join(unlike)} differed"
    elif any(_setup(part) != _setup(own[0]) for own in parts for part in own):
        obstacle = obstacle or "the results of one side differ in their settings"
    rows = comparison_rows(name, base, pr, Method(rule, False, obstacle))
    if changes := "; ".join(_changed_settings(base, pr)):
        rows = [row | {"warnings": [*row["warnings"], f"the sides differ in {changes}"]} for row in rows]
    return [links.in_comparison(row, base, pr) for row in rows]


def _changed_settings(base: Measured, pr: Measured) -> Iterator[str]:
    """They may be the very thing that is compared, but the row's name does not show them."""
    old, new = _setup(base), _setup(pr)
    for key in old:
        unknown = key == "model" and not (old[key] and new.get(key))  # some tools' files do not name it
        if key in new and key not in _WORKLOAD and old[key] != new[key] and not unknown:
            yield f"{key} ({_shown(base.key(key))} → {_shown(pr.key(key))})"


def _shown(value: object) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _setup(case: Measured) -> dict[str, object]:
    """Another launch of a running server may well have another URL."""
    return (case.settings or {}) | {"timeout": None} | ({"server": None} if case.is_url else {})


def _unlike(one: Measured, other: Measured) -> Iterator[str]:
    shared = (one.settings or {}).keys() & (other.settings or {}).keys()
    yield from (key for key in _WORKLOAD if key in shared and one.key(key) != other.key(key))
    for key in {"input_tokens", "output_tokens"} - shared:
        if (old := one.mean(key)) and (new := other.mean(key)) and abs(new / old - 1) > _SAME_LENGTH:
            yield key


def _obstacles(every: Sequence[_Results], runs: list[list[Run]]) -> Iterator[str]:
    if len({each.tool for each in every}) > 1:
        yield "the results come from different tools"
    if len({repr([case.launches for case in each.cases.values()]) for each in every}) < len(every):
        yield "a result appears twice"
    yield from obstacles(*runs)


def _warnings(every: Sequence[_Results], kernels: list[list[Run]], obstacle: str | None) -> Iterator[str]:
    if obstacle:
        yield f"No time gets a verdict: {obstacle}."
    if any(case.is_url for each in every for case in each.cases.values()):
        yield RUNNING_SERVERS
    if any(kernels) and not all(kernels):
        yield f"Only the {'base' if kernels[0] else 'PR'} has kernel cases, so they are left out."


def _note(results: list[list[_Results]]) -> str:
    old, new = (f"{len(side)} of {' and '.join(dict.fromkeys(each.tool for each in side))}" for side in results)
    return (
        f"Each run or file is taken for a launch of its own: {old} for the base, and {new} for the PR. "
        "Several from one launch would make the intervals too narrow."
    )
