"""A Document that compares runs which were made apart."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, combinations
from typing import Any

from moebench.compare.interval import Change, geometric_mean, mean, unpaired
from moebench.compare.replicates import outcomes
from moebench.report import findings
from moebench.report.comparison_rows import Measured, separate_row
from moebench.report.document import Document, Row
from moebench.results.records import BASE, ONLY, PR, Rule, SideRecord
from moebench.results.store import Run

NOT_INTERLEAVED = (
    "These runs were not interleaved, so anything that changed on the machine between them counts as a difference. "
    "Measuring with moebench ab rules that out."
)
_COMPARED_KEYS = ("backend", "format", "model")  # a case that keeps its name may change these
_FREE_KEYS = (*_COMPARED_KEYS, "timeout")


class _Pool:
    """One side's runs. A case's records are read when its row is made, and not kept: see `store.read_run`."""

    def __init__(self, runs: Sequence[Run], without_backend: bool) -> None:
        self.runs = runs
        self.settings: dict[str, dict[str, Any]] = {}
        self.conflicts: set[str] = set()  # names that mean different cases in different runs
        self.times: dict[str, list[float]] = {}  # of the cases measured so far, as is `code`
        self.code = findings.CodeSeen()
        self._places: dict[str, list[tuple[Run, str]]] = {}  # the runs that have a case, and its name in each
        for run in runs:
            for case in run.header.cases:
                settings, name = case.sides[ONLY], case.name
                if without_backend:
                    name = f" {name} ".replace(f" {settings.get('backend')} ", " ").strip()
                first = self.settings.setdefault(name, settings)
                if first is not settings and first | {"timeout": 0} != settings | {"timeout": 0}:
                    self.conflicts.add(name)
                self._places.setdefault(name, []).append((run, case.name))

    def measured(self, name: str) -> Measured:
        by_run = [run.records.get(own_name, []) for run, own_name in self._places.get(name, [])]
        firsts = [outcome for records in by_run for outcome in outcomes(records, ONLY)[:1]]
        measured = Measured(self.settings.get(name), firsts, list(chain.from_iterable(by_run)))
        self.times[name] = measured.times
        self.code.add(firsts)
        return measured

    def record(self, name: str, changed: list[str]) -> SideRecord:
        """With the values of the keys that differ between the sides."""
        cases = self.settings.values()
        settings = {key: ", ".join(dict.fromkeys(str(case.get(key)) for case in cases)) for key in changed}
        return self.runs[0].header.sides[0].model_copy(update={"name": name, "settings": settings})


def separate_document(
    base_runs: Sequence[Run], pr_runs: Sequence[Run], margin: float, command: str, other_rows: int = 0
) -> Document:
    """`other_rows` will stand in the same table, and take their share of its error rate."""
    # One backend against another: the backend is then the thing compared, and no part of a case's name.
    backends = _backends(base_runs), _backends(pr_runs)
    by_backend = len(backends[0]) == len(backends[1]) == 1 and backends[0] != backends[1]
    base, pr = _Pool(base_runs, by_backend), _Pool(pr_runs, by_backend)
    shared = [(settings, pr.settings[name]) for name, settings in base.settings.items() if name in pr.settings]
    rule = Rule(margin=margin, looks=(1,), rows=max(1, len(shared) + other_rows))
    obstacle = next(obstacles(base_runs, pr_runs), None)
    rows = [_row(name, base, pr, rule, obstacle) for name in base.settings | pr.settings]
    changed = [key for key in _COMPARED_KEYS if any(old.get(key) != new.get(key) for old, new in shared)]
    sides = [base.record(BASE, changed), pr.record(PR, changed)]
    code_warnings, code_notes = findings.code_findings(sides[0], sides[1], base.code.outcomes, pr.code.outcomes)
    return Document(
        is_comparison=True,
        headline=findings.comparison_headline(rows, margin),
        rows=rows,
        sides=sides,
        environment=sides[0].environment,
        warnings=[
            NOT_INTERLEAVED,
            *([f"No time gets a verdict: {obstacle}."] if obstacle else []),
            *code_warnings,
            *findings.side_warnings(*sides),
            *findings.condition_warnings(rows),
        ],
        notes=[
            *code_notes,
            f"Each run is one replicate: {len(base_runs)} for the base and {len(pr_runs)} for the PR. "
            f"Intervals hold for the whole table at {100 * (1 - rule.alpha):g}%.",
            *findings.method_notes(rows, sides[0].environment),
        ],
        command=command,
        margin=margin,
        geomean=_geomean(rows, base, pr, None if obstacle else rule.alpha),
    )


def _backends(runs: Sequence[Run]) -> set[str]:
    return {case.sides[ONLY].get("backend", "") for run in runs for case in run.header.cases}


def _row(name: str, base: _Pool, pr: _Pool, rule: Rule, obstacle: str | None) -> Row:
    old, new = base.measured(name), pr.measured(name)
    row = separate_row(name, old, new, rule, obstacle)
    differ = old.settings != new.settings
    before, after = (old.settings, new.settings) if old.settings and new.settings and differ else ({}, {})
    unlike = sorted(key for key in before.keys() & after.keys() if key not in _FREE_KEYS and before[key] != after[key])
    row["differences"][:0] = [
        f"{key}: {before.get(key)} → {after.get(key)}" for key in _COMPARED_KEYS if before.get(key) != after.get(key)
    ]
    if unlike or name in base.conflicts or name in pr.conflicts:
        what = f"its {', '.join(unlike)} changed" if unlike else "the runs of one side define it differently"
        row |= {"verdict": "unmatched", "reason": f"not the same case: {what}", "pairs": 0}
        row |= dict.fromkeys(("delta", "low", "high"))
    return row


def obstacles(base: Sequence[Run], pr: Sequence[Run]) -> Iterator[str]:
    runs = [*base, *pr]
    if len({run.header.environment.device for run in runs if run.header.environment}) > 1:
        yield "the runs come from different devices"
    if any(len({run.header.sides[0].model_dump_json() for run in side}) > 1 for side in (base, pr)):
        yield "the runs of one side differ in code or software"
    if any(_same_records(*pair) for pair in combinations(runs, 2)):
        yield "a run appears twice"


def _same_records(one: Run, other: Run) -> bool:
    """Ends at the first case that differs."""
    same_cases = list(one.records) == list(other.records)
    return same_cases and all(one.records[case] == other.records[case] for case in one.records)


def _geomean(rows: list[Row], base: _Pool, pr: _Pool, alpha: float | None) -> dict[str, float | None] | None:
    names = [row["case"] for row in rows if row["delta"] is not None]
    if not names:
        return None
    change = Change(mean([math.log1p(row["delta"]) for row in rows if row["delta"] is not None]))
    if alpha and all(len(pool.times[name]) == len(pool.runs) for pool in (base, pr) for name in names):
        by_run = ([geometric_mean(run) for run in zip(*(p.times[n] for n in names), strict=True)] for p in (base, pr))
        change = unpaired(next(by_run), next(by_run), alpha)
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high, "rows": len(names)}
