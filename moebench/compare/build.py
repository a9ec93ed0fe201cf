"""From results to a Document: of one side, or of a comparison."""

from collections.abc import Sequence
from dataclasses import replace

from moebench.common import counted, some
from moebench.compare import findings, kernel_rows, reach, serving_rows
from moebench.compare.accuracy import with_accuracy
from moebench.compare.comparison import Comparison, Method
from moebench.compare.conditions import idle_warnings
from moebench.compare.details import details_of
from moebench.compare.differences import CodeSeen, drew_unlike_inputs
from moebench.compare.document import Document, Row
from moebench.compare.interval import Change, geometric_mean, mean, overall, unpaired
from moebench.compare.launches import Launches
from moebench.compare.link import KernelCases
from moebench.compare.matching import Matches, interleaved, sides_of
from moebench.compare.separate import Results, cases_of, separate
from moebench.compare.serving_findings import (
    DEFINITIONS,
    RUNNING_SERVERS,
    code_warnings,
    first_token_notes,
    host_bound_changes,
    origins,
    row_warnings,
)
from moebench.compare.stages import Stage, stages_of
from moebench.privacy import scrub
from moebench.results.importers import ResultFile
from moebench.results.records import BASE, PR
from moebench.results.store import Run


def document_of(results: Results) -> Document:
    if isinstance(results, ResultFile):
        note = f"Read from {scrub(results.name)}, a result file of {results.tool}, and mapped to these definitions."
        return with_accuracy(_one_side(results, Document(False, "", [], [], None, notes=[note])))
    if rule := results.header.rule:
        return _finished(_two_sides(interleaved(results, rule)), [results])
    return _finished(_one_side(results, Document.heading(results.header)), [results])


def compare_results(base: Sequence[Results], pr: Sequence[Results], margin: float, command: str) -> Document:
    runs = [each for each in (*base, *pr) if isinstance(each, Run)]
    return _finished(_two_sides(separate(base, pr, margin, command)), runs)


def _one_side(results: Results, heading: Document) -> Document:
    kernels, served = KernelCases(), {}
    for entry in cases_of(results):
        if isinstance(side := entry.read(), Launches):
            served[entry.name] = side
        else:
            kernels.add(kernel_rows.run_row(entry.name, entry.kind, side, heading.roofline), side)
    serving = [kernels.in_run(serving_rows.run_row(name, side), side) for name, side in served.items()]
    warnings = [*findings.condition_warnings(kernels.rows), *idle_warnings(kernels.rows), *row_warnings(serving)]
    notes = [*findings.method_notes(kernels.rows, heading.environment), *[DEFINITIONS] * bool(served), *heading.notes]
    rows = [*kernels.rows, *serving]
    return replace(heading, headline=findings.run_headline(rows), rows=rows, warnings=warnings, notes=notes)


def _two_sides(matches: Matches) -> Document:
    heading, kernels, served, timed = matches.heading, KernelCases(), [], []
    before, after, unlike, stages = CodeSeen(), CodeSeen(), 0, list[Stage]()
    for match in matches.each:
        if match.kind == "serving":
            served.append(match)
            continue
        row, comparison = kernel_rows.comparison_row(match, heading.roofline)
        kernels.add(row, match.base, match.pr)
        timed += [(comparison, match.method)] if comparison.change else []
        stages += stages_of(match)
        before.add(match.base.outcomes)
        after.add(match.pr.outcomes)
        unlike += matches.paired and any(map(drew_unlike_inputs, match.base.records[:1]))
    serving = [
        kernels.in_comparison(row, match)
        for match in served
        for row in serving_rows.comparison_rows(match, len(served))
    ]
    warnings, notes, sides = list(heading.warnings), list[str](), {side.name: side for side in heading.sides}
    base, pr = sides.get(BASE), sides.get(PR)
    if base and pr:
        found, notes = findings.code_findings(base, pr, before, after)
        warnings += [*found, *findings.side_warnings(base, pr)]
        if unlike and (base.settings.keys() | pr.settings.keys()) <= {"backend", "timing"}:
            warnings += [
                f"In {counted(unlike, 'case')} the sides' torch builds drew different inputs from the same seed."
            ]
    if kernels.rows:
        warnings += findings.condition_warnings(kernels.rows)
        notes += [matches.method_notes["kernel"], *findings.method_notes(kernels.rows, heading.environment)]
    if served:
        warnings += [RUNNING_SERVERS] * any(side.is_url for match in served for side in sides_of(match))
        warnings += [*(code_warnings(sides[BASE], sides[PR], served) if matches.paired else ()), *row_warnings(serving)]
        notes += [*(origins(served) if matches.paired else ()), DEFINITIONS]
        notes += [*first_token_notes(serving), matches.method_notes["serving"]]
        if matches.paired and (files := sides[PR].changed_files):
            notes.append(f"Files that differ between the sides: {some(files)}.")
    rows, geomean = [*kernels.rows, *serving], _geomean([each for each, _ in timed], timed[0][1]) if timed else None
    details = details_of(served, stages)
    headline = ". ".join(
        [findings.comparison_headline(rows, heading.margin or 0), *host_bound_changes(serving, details)]
    )
    missed = bool(matches.paired and base and pr and reach.missed_the_repository(base, pr, (before, after), served))
    missed &= not any(row["verdict"] in ("broke", "fixed") for row in rows)
    return replace(
        heading,
        headline=reach.NOTHING_COMPARED if missed else headline,
        missed_the_repository=missed,
        rows=rows,
        warnings=reach.with_remedy(warnings) if missed else warnings,
        notes=notes,
        geomean=geomean,
        details=details,
    )


def _finished(document: Document, runs: Sequence[Run]) -> Document:
    unlisted = sorted({name for run in runs for name in set(run.records) - {case.name for case in run.header.cases}})
    if unlisted:
        cause = "Records are left out because run.json does not list their case. Was it edited?"
        document.warnings.append(f"{cause} {some(unlisted)}.")
    if (count := len({gpu for row in document.rows for gpu in row["cards"] or ()})) > 1:
        paired = any(run.header.rule for run in runs)
        meaning = "each pair shared one card" if paired else "a difference between times may be one between cards"
        document.notes.append(f"Measured on {count} cards; {meaning}.")
    return with_accuracy(document)


def _geomean(timed: list[Comparison], method: Method) -> Row:
    """Of the changes of the timed kernel rows."""
    change, rule = Change(mean([each.change.log_ratio for each in timed if each.change])), method.rule
    if method.paired:
        change = overall([each.all_ratios[: each.pairs] for each in timed], rule.alpha / len(rule.looks))
    elif not method.obstacle and all((len(each.base_values), len(each.pr_values)) == method.runs for each in timed):
        sides = [each.base_values for each in timed], [each.pr_values for each in timed]
        old, new = ([geometric_mean(run) for run in zip(*side, strict=True)] for side in sides)
        change = unpaired(old, new, rule.alpha)
    low, high = change.bounds or (None, None)
    return {"delta": change.delta, "low": low, "high": high, "rows": len(timed)}
