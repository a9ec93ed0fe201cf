"""From a stored run to a Document."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moebench.compare.differences import drew_unlike_inputs
from moebench.compare.interval import overall
from moebench.errors import InputError
from moebench.files import user_path
from moebench.report import findings
from moebench.report.build_separate import separate_document
from moebench.report.cards import with_cards
from moebench.report.comparison_rows import interleaved_row
from moebench.report.document import Document
from moebench.report.memory import without_cycle_collection
from moebench.report.run_rows import run_row
from moebench.results import store
from moebench.results.records import BASE, PR, Rule
from moebench.results.store import Run


def run_folder(path: str | os.PathLike[str]) -> Path:
    """Accepts a run's folder, one of its two files, or its name under `results/`."""
    given = user_path(path)
    if given.name in (store.HEADER, store.RECORDS):
        return given.parent
    for folder in (given, store.DEFAULT_PARENT / given):
        if os.path.exists(folder):  # noqa: PTH110 - pathlib raises on a name that is too long
            return folder
    raise InputError(f"{given} does not exist. `moebench list` shows the stored runs.")


def is_peer_file(path: str | os.PathLike[str]) -> bool:
    """A file that is no part of a stored run may be another tool's result."""
    given = user_path(path)
    is_file = os.path.exists(given) and not given.is_dir()  # noqa: PTH110 - as above; a pipe counts too
    return is_file and not (given.name in (store.HEADER, store.RECORDS) and store.is_run(given.parent))


@without_cycle_collection()
def read_document(path: str | os.PathLike[str]) -> Document:
    if is_peer_file(path):
        from moebench.report.serving.build import peer_document

        return with_cards(peer_document(user_path(path)), [])
    return document_of(store.view_run(run_folder(path)))


def compare_sources(base: Sequence[Run | Path], pr: Sequence[Run | Path], margin: float, command: str) -> Document:
    """Each source is a stored run, or the path of another tool's file."""
    old, new = ([run for run in side if isinstance(run, Run) and not _serves(run)] for side in (base, pr))
    if len(old) == len(base) and len(new) == len(pr):
        document = separate_document(old, new, margin, command)
    else:
        from moebench.report.serving.separate import compare_serving

        document = compare_serving(base, pr, margin, command)
    return _finished(document, [run for run in (*base, *pr) if isinstance(run, Run)])


def document_of(run: Run) -> Document:
    if _serves(run):
        from moebench.report.serving.build import mixed_document

        return _finished(mixed_document(run, _of_kernels), [run])
    return _finished(_of_kernels(run), [run])


def _finished(document: Document, runs: Sequence[Run]) -> Document:
    """With what holds for every kind of row."""
    unlisted = sorted({name for run in runs for name in set(run.records) - {case.name for case in run.header.cases}})
    return with_cards(replace(document, warnings=[*document.warnings, *findings.unlisted_warnings(unlisted)]), runs)


def _of_kernels(run: Run) -> Document:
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
    base, pr = (next(side for side in header.sides if side.name == name) for name in (BASE, PR))
    rows, timed, code, unlike_inputs = [], [], {BASE: findings.CodeSeen(), PR: findings.CodeSeen()}, 0
    for case in header.cases:  # one pass, which keeps no record: see `store.read_run`
        records = run.records.get(case.name, [])
        row, ratios = interleaved_row(case, records, header, rule)
        rows.append(row)
        timed += [ratios] if ratios else []
        for name, seen in code.items():
            seen.add(record.sides[name] for record in records if name in record.sides)
        unlike_inputs += bool(records) and drew_unlike_inputs(records[0])
    code_warnings, code_notes = findings.code_findings(base, pr, code[BASE].outcomes, code[PR].outcomes)
    same_keys = (base.settings.keys() | pr.settings.keys()) <= {"backend", "timing"}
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
            *findings.input_warnings(unlike_inputs if same_keys else 0),
            *findings.condition_warnings(rows),
        ],
        notes=[*code_notes, findings.rule_note(rule), *findings.method_notes(rows, header.environment)],
        command=header.shell_line,
        margin=rule.margin,
        geomean=_geomean(timed, rule),
        scenarios=header.scenarios,
    )


def _geomean(timed: list[list[float]], rule: Rule) -> dict[str, float | None] | None:
    if not timed:
        return None
    change = overall(timed, rule.alpha / len(rule.looks))
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high, "rows": len(timed)}
