"""A Document that compares runs which were made apart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from moebench.compare.interval import Change, geometric_mean, mean, unpaired
from moebench.compare.replicates import outcomes
from moebench.report import findings
from moebench.report.comparison_rows import Measured, separate_row
from moebench.report.document import Document, Row
from moebench.results.records import BASE, ONLY, PR, CaseRecord, Outcome, Record, Rule, SideRecord
from moebench.results.store import Run

NOT_INTERLEAVED = (
    "These runs were not interleaved, so anything that changed on the machine between them counts as a difference. "
    "`moebench ab` rules that out."
)
_COMPARED_KEYS = ("backend", "format", "model")  # a case that keeps its name may change these
_FREE_KEYS = (*_COMPARED_KEYS, "timeout")


@dataclass
class _Pool:
    """One side's runs."""

    runs: Sequence[Run]
    cases: dict[str, Measured] = field(default_factory=dict)
    conflicts: set[str] = field(default_factory=set)  # names that mean different cases in different runs

    @property
    def backends(self) -> set[str]:
        return {case.sides[ONLY].get("backend", "") for run in self.runs for case in run.header.cases}

    @property
    def all_outcomes(self) -> list[Outcome]:
        return [outcome for measured in self.cases.values() for outcome in measured.outcomes]

    def gather(self, without_backend: bool) -> None:
        found: dict[str, tuple[dict[str, Any], list[Outcome], list[Record]]] = {}
        for run in self.runs:
            for case in run.header.cases:
                settings, records, name = case.sides[ONLY], run.records.get(case.name, []), case.name
                if without_backend:
                    name = f" {name} ".replace(f" {settings.get('backend')} ", " ").strip()
                first, every_outcome, every_record = found.setdefault(name, (settings, [], []))
                if first is not settings and first | {"timeout": 0} != settings | {"timeout": 0}:
                    self.conflicts.add(name)
                every_outcome.extend(outcomes(records, ONLY)[:1])
                every_record.extend(records)
        self.cases = {name: Measured(*parts) for name, parts in found.items()}

    def record(self, name: str, changed: list[str]) -> SideRecord:
        """With the values of the keys that differ between the sides."""
        cases = [measured.settings or {} for measured in self.cases.values()]
        settings = {key: ", ".join(dict.fromkeys(str(case.get(key)) for case in cases)) for key in changed}
        return self.runs[0].header.sides[0].model_copy(update={"name": name, "settings": settings})


def separate_document(
    base_runs: Sequence[Run], pr_runs: Sequence[Run], margin: float, command: str, other_rows: int = 0
) -> Document:
    """`other_rows` will stand in the same table, and take their share of its error rate."""
    base, pr = _Pool(base_runs), _Pool(pr_runs)
    # One backend against another: the backend is then the thing compared, and no part of a case's name.
    by_backend = len(base.backends) == len(pr.backends) == 1 and base.backends != pr.backends
    for pool in (base, pr):
        pool.gather(by_backend)
    names = list(base.cases | pr.cases)
    rule = Rule(margin=margin, looks=(1,), rows=max(1, len(base.cases.keys() & pr.cases.keys()) + other_rows))
    obstacle = next(obstacles(base_runs, pr_runs), None)
    rows = [_row(name, base, pr, rule, obstacle) for name in names]
    shared = [
        (base.cases[name].settings or {}, pr.cases[name].settings or {}) for name in base.cases if name in pr.cases
    ]
    changed = [key for key in _COMPARED_KEYS if any(old.get(key) != new.get(key) for old, new in shared)]
    sides = [base.record(BASE, changed), pr.record(PR, changed)]
    code_warnings, code_notes = findings.code_findings(sides[0], sides[1], base.all_outcomes, pr.all_outcomes)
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


def _row(name: str, base: _Pool, pr: _Pool, rule: Rule, obstacle: str | None) -> Row:
    old, new = (pool.cases.get(name) or Measured(None, [], []) for pool in (base, pr))
    row = separate_row(CaseRecord(name=name, kind="kernel", sides={}), old, new, rule, obstacle)
    before, after = (old.settings, new.settings) if old.settings and new.settings else ({}, {})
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
    if alpha and all(len(pool.cases[name].times) == len(pool.runs) for pool in (base, pr) for name in names):
        by_run = (
            [geometric_mean(run) for run in zip(*(p.cases[n].times for n in names), strict=True)] for p in (base, pr)
        )
        change = unpaired(next(by_run), next(by_run), alpha)
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high, "rows": len(names)}
