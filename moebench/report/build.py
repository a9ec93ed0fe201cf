"""From a stored run to a Document."""

import os
from collections.abc import Sequence
from pathlib import Path

from moebench.compare.interval import overall
from moebench.compare.replicates import log_ratios, outcomes, paired_times
from moebench.errors import InputError
from moebench.files import user_path
from moebench.report import findings
from moebench.report.build_separate import separate_document
from moebench.report.comparison_rows import interleaved_row
from moebench.report.document import Document, Row
from moebench.report.run_rows import run_row
from moebench.results import store
from moebench.results.records import BASE, PR, Rule
from moebench.results.store import Run


def run_folder(path: str | os.PathLike[str]) -> Path:
    """Accepts a run's folder, one of its two files, or its name under `results/`."""
    given = user_path(path)
    if given.name in (store.HEADER, store.RECORDS):
        return given.parent
    if not given.exists() and store.is_run(store.DEFAULT_PARENT / given):
        return store.DEFAULT_PARENT / given
    if not given.exists():
        raise InputError(f"{given} does not exist. `moebench list` shows the stored runs.")
    return given


def is_peer_file(path: str | os.PathLike[str]) -> bool:
    """A file that is no part of a stored run may be another tool's result."""
    given = user_path(path)
    return given.is_file() and not (given.name in (store.HEADER, store.RECORDS) and store.is_run(given.parent))


def read_document(path: str | os.PathLike[str]) -> Document:
    if is_peer_file(path):
        from moebench.report.serving.build import peer_document

        return peer_document(user_path(path))
    return document_of(store.read_run(run_folder(path)))


def compare_sources(base: Sequence[Run | Path], pr: Sequence[Run | Path], margin: float, command: str) -> Document:
    """Each source is a stored run, or the path of another tool's file."""
    old, new = ([run for run in side if isinstance(run, Run) and not _serves(run)] for side in (base, pr))
    if len(old) == len(base) and len(new) == len(pr):
        return separate_document(old, new, margin, command)
    from moebench.report.serving.separate import compare_serving

    return compare_serving(base, pr, margin, command)


def document_of(run: Run) -> Document:
    if _serves(run):
        from moebench.report.serving.build import mixed_document

        return mixed_document(run, document_of)
    return _comparison(run, run.header.rule) if run.header.rule else _single(run)


def _serves(run: Run) -> bool:
    return any(case.kind == "serving" for case in run.header.cases)


def _single(run: Run) -> Document:
    header, side = run.header, run.header.sides[0].name
    rows = [run_row(case, side, run.records.get(case.name, []), header.roofline) for case in header.cases]
    return Document(
        is_comparison=False,
        headline=findings.run_headline(rows),
        rows=rows,
        sides=header.sides,
        environment=header.environment,
        roofline=header.roofline,
        warnings=list(findings.condition_warnings(rows)),
        notes=list(findings.method_notes(rows, header.environment)),
        command=header.shell_line,
        scenarios=header.scenarios,
    )


def _comparison(run: Run, rule: Rule) -> Document:
    header = run.header
    rows = [interleaved_row(case, run.records.get(case.name, []), header, rule) for case in header.cases]
    base, pr = (next(side for side in header.sides if side.name == name) for name in (BASE, PR))
    every = [
        [outcome for records in run.records.values() for outcome in outcomes(records, name)] for name in (BASE, PR)
    ]
    code_warnings, code_notes = findings.code_findings(base, pr, *every)
    firsts = [
        (record.sides[BASE], record.sides[PR])
        for records in run.records.values()
        for record in records[:1]
        if {BASE, PR} <= record.sides.keys() and (base.settings.keys() | pr.settings.keys()) <= {"backend", "timing"}
    ]
    return Document(
        is_comparison=True,
        headline=findings.comparison_headline(rows, rule.margin),
        rows=rows,
        sides=header.sides,
        environment=header.environment,
        roofline=header.roofline,
        warnings=[
            *code_warnings,
            *findings.side_warnings(base, pr),
            *findings.input_warnings(firsts),
            *findings.condition_warnings(rows),
        ],
        notes=[*code_notes, findings.rule_note(rule), *findings.method_notes(rows, header.environment)],
        command=header.shell_line,
        margin=rule.margin,
        geomean=_geomean(run, rows, rule),
        scenarios=header.scenarios,
    )


def _geomean(run: Run, rows: list[Row], rule: Rule) -> dict[str, float | None] | None:
    timed = [log_ratios(paired_times(run.records[row["case"]]))[: row["pairs"]] for row in rows if row["pairs"]]
    if not timed:
        return None
    change = overall(timed, rule.alpha / len(rule.looks))
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high, "rows": len(timed)}
