"""The Document of a stored run that has serving cases, or of another tool's result file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from moebench.privacy import scrub
from moebench.report import findings
from moebench.report.document import Document, Row
from moebench.report.serving.link import Kernels
from moebench.report.serving.measured import RUNNING_SERVERS, Measured
from moebench.report.serving.rows import Method, comparison_rows, run_row
from moebench.report.sweeps import grouped
from moebench.results.importers import read_results
from moebench.results.records import BASE, ONLY, PR, Header, Rule, SideRecord
from moebench.results.store import Run

DEFINITIONS = (
    "TTFT runs from sending a request to its first text. TPOT is the time from there to the end of the reply, over "
    "the server's count of its tokens less one. Each is the median over a launch's requests."
)
Pair = tuple[Measured, Measured]


def mixed_document(run: Run, of_kernels: Callable[[Run], Document]) -> Document:
    header = run.header
    kernels = kernel_part(run)
    document = of_kernels(kernels) if kernels.header.cases else _empty(header)
    cases = [case for case in header.cases if case.kind == "serving"]
    measured = {
        case.name: {
            side.name: Measured.stored(case.sides.get(side.name), run.records.get(case.name, []), side.name)
            for side in header.sides
        }
        for case in cases
    }
    if header.serving_rule is None:
        links = Kernels.of(document.rows, (kernels.header, ONLY))
        rows = [links.in_run(run_row(name, sides[ONLY]), sides[ONLY]) for name, sides in measured.items()]
        return with_rows(document, rows, [], [DEFINITIONS])
    links = Kernels.of(document.rows, (kernels.header, BASE), (kernels.header, PR))
    rule, rows = header.serving_rule, []
    for name, sides in measured.items():
        others = {side.ref: sides[side.name].outcome for side in header.sides if side.name not in (BASE, PR)}
        also = {ref: {"status": own and own.status, "reason": own and own.reason} for ref, own in others.items()}
        own = comparison_rows(name, sides[BASE], sides[PR], Method(rule, True))
        rows += [links.in_comparison(row, sides[BASE], sides[PR]) | {"also": also} for row in own]
    pairs = [(sides[BASE], sides[PR]) for sides in measured.values()]
    base, pr = (next(side for side in header.sides if side.name == name) for name in (BASE, PR))
    warnings = [RUNNING_SERVERS] if any(side.is_url for pair in pairs for side in pair) else []
    warnings += [*findings.side_warnings(base, pr), *_code_warnings(base, pr, pairs)]
    return with_rows(document, rows, warnings, [*_origins(pairs), DEFINITIONS, _rule_note(rule)])


def peer_document(path: Path) -> Document:
    tool, results = read_results(path)
    rows = [run_row(name, Measured.imported(result)) for name, result in results.items()]
    note = f"Read from {scrub(path.name)}, a result file of {tool}, and mapped to these definitions."
    return with_rows(Document(False, "", [], [], None), rows, [], [DEFINITIONS, note])


def kernel_part(run: Run) -> Run:
    cases = [case for case in run.header.cases if case.kind != "serving"]
    records = {case.name: run.records[case.name] for case in cases if case.name in run.records}
    return Run(run.header.model_copy(update={"cases": cases}), records)


def with_rows(document: Document, rows: list[Row], warnings: list[str], notes: list[str]) -> Document:
    every = [*document.rows, *rows]
    return replace(
        document,
        headline=findings.comparison_headline(every, document.margin or 0)
        if document.is_comparison
        else findings.run_headline(every),
        rows=every,
        warnings=list(dict.fromkeys([*document.warnings, *warnings, *_row_warnings(rows)])),
        notes=[*document.notes, *notes],
    )


def _empty(header: Header) -> Document:
    return Document(
        is_comparison=header.rule is not None,
        headline="",
        rows=[],
        sides=header.sides,
        environment=header.environment,
        command=header.shell_line,
        margin=header.rule.margin if header.rule else None,
        scenarios=header.scenarios,
    )


def _row_warnings(rows: Sequence[Row]) -> Iterator[str]:
    found = dict.fromkeys((text, row["case"]) for row in rows for text in row["warnings"])
    for text, each in grouped(found, lambda pair: pair[0]).items():
        others = f" and {len(each) - 1} more" if len(each) > 1 else ""
        yield f"{each[0][1]}{others}: {text}."


def _code_warnings(base: SideRecord, pr: SideRecord, pairs: Sequence[Pair]) -> Iterator[str]:
    started = [(old, new) for old, new in pairs if old.served and new.served and old.served[0].program]
    if not started or base.settings != pr.settings or base.env != pr.env:
        return
    if any(old.served[0].program_id != new.served[0].program_id for old, new in started):
        return
    servers = {str(old.served[0].program): str(old.key("server")) for old, _ in started}
    programs = {program for program, server in servers.items() if "{port}" not in server and server != "builtin"}
    if set(servers.values()) == {"builtin"}:
        if base.native == pr.native:  # headers of code that is compiled on the fly are not hashed
            yield "Both sides' servers ran identical code: the built-in server loaded the same kernel files."
    elif base.tree == pr.tree:
        yield "Both sides ran identical code: their servers were started from the same files."
    elif foreign := sorted(program for program in programs if not program.startswith("checkout:")):
        yield f"Both sides ran identical code: the server ({', '.join(foreign)}) is not from the repository."


def _origins(pairs: Sequence[Pair]) -> Iterator[str]:
    def programs(side: Measured) -> Iterator[str]:
        for program in filter(None, (served.program for served in side.served)):
            yield "moebench itself" if side.key("server") == "builtin" else program

    old, new = (", ".join(sorted({name for pair in pairs for name in programs(pair[index])})) for index in (0, 1))
    if old and old == new:
        yield f"Each side's server was started from {old}."
    elif old and new:
        yield f"The base's server was started from {old}, and the PR's from {new}."


def _rule_note(rule: Rule) -> str:
    return (
        f"A serving replicate is one launch of each side's server, in alternating order; {rule.looks[-1]} were "
        f"planned. Intervals hold for the whole table at {100 * (1 - rule.alpha):g}%. A change must exceed the margin "
        f"of {rule.margin * 100:g}%; 'same' means that the whole interval lies inside it."
    )
