"""The order of a report: context, what went wrong, each kind's section, the method and the command.

On a page, a comparison is cut to one screen for its reviewer, and the rest is folded below that.
"""

import json
import shlex
from collections.abc import Sequence

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.compare.findings import ON_A_CPU
from moebench.report.blocks import Block, Bullets, Code, Column, Image, Part, Rank, Table
from moebench.report.cases import in_sweep_order, in_turn, named_once, others
from moebench.report.sections import section_parts
from moebench.report.text import MISSING, number, tail
from moebench.results.records import BASE, ONLY, PR, Environment, SideRecord

_FAILED = ("wrong", "crashed", "timeout")
_MOST_LAYERS = 3  # above the results; more are listed below them
_MOST_FAILURES = 5  # of each kind, above the fold


def outline(document: Document, terminal: bool = False) -> list[Part]:
    """Everything below the headline. A terminal cannot fold, so it gets a layout with less to scroll through."""
    one_screen = document.is_comparison and not terminal
    context, layers = _context(document), document.layers
    notes = [note for note in document.notes if note not in layers]
    if one_screen:  # the method is folded, but one of its notes changes what the verdict means
        context += [ON_A_CPU] * (ON_A_CPU in notes)
        notes = [note for note in notes if note != ON_A_CPU]
    elif len(layers) <= _MOST_LAYERS:
        context, layers = [*context, *(f"Layer: {layer}" for layer in layers)], []
    warnings: list[Block] = [Bullets(document.warnings, warning=True)] if document.warnings else []
    scenarios: list[Block] = [Code(text.rstrip(), name) for name, text in document.scenarios.items()]
    parts = [
        Part("Environment", Rank.CONTEXT, _listed(context), titled=False),
        Part("Warnings", Rank.WARNINGS, warnings, titled=False),
        *_failures(document, one_screen),
        *section_parts(document, terminal),
        Part("Layers", Rank.EXPLANATION, _listed(layers), folded=True),
        Part("Method", Rank.NOTES, _listed(notes), folded=one_screen),
        Part("Reproduce", Rank.CONTEXT, [Code(document.command)] if document.command else [], folded=one_screen),
        Part("The scenario files", Rank.EXPLANATION, [] if terminal else scenarios, folded=True),
    ]
    parts = [part for part in parts if part.blocks]
    return _on_one_screen(parts) if one_screen else parts


def _on_one_screen(parts: list[Part]) -> list[Part]:
    """The line on correctness comes before any table, one chart after them all, and then everything that is folded."""
    charts = [part for part in parts if part.rank == Rank.CHART]
    shown = [part for part in parts if not part.folded and part.rank != Rank.CHART]
    shown.sort(key=lambda part: part.name not in ("Environment", "Warnings", "Correctness"))
    return [*shown, *charts[:1], *(part for part in parts if part.folded)]


def with_plots(parts: list[Part], images: Sequence[Image], fold: bool = True) -> list[Part]:
    """They take the place of the chart, or else follow the last part that is open. All but the first may be folded."""
    after_open = max((index + 1 for index, part in enumerate(parts) if not part.folded), default=0)
    place = next((index for index, part in enumerate(parts) if part.rank == Rank.CHART), after_open)
    plots = [  # they are never left out, or gh would append them outside the report
        Part("Plot", Rank.CONTEXT, list(images[:1]), titled=False),
        Part("More plots", Rank.CONTEXT, list(images[1:]), titled=False, folded=fold),
    ]
    return [part for part in (*parts[:place], *plots, *parts[place:]) if part.blocks and part.rank != Rank.CHART]


def _listed(items: list[str]) -> list[Block]:
    return [Bullets(items)] if items else []


def _context(document: Document) -> list[str]:
    own = {side.name: _environment(side.environment) for side in document.sides if side.environment}
    differs = len(set(own.values())) > 1
    shared = _environment(document.environment) if document.environment else next(iter(own.values()), "")
    items = [] if differs else [shared]
    items += [_side(side, own.get(side.name) if differs else None, document.warnings) for side in document.sides]
    if document.roofline and not document.is_comparison:
        peaks = [f"{number(flops / 1e12)} TFLOP/s in {name}" for name, flops in document.roofline.flops.items()]
        bandwidth = f"{number(document.roofline.bytes_per_second / 1e12)} TB/s"
        items.append(f"Measured roofline: {', '.join([bandwidth, *peaks])}")
    return [item for item in items if item]


def _environment(environment: Environment) -> str:
    versions = {"driver": environment.driver, "torch": environment.torch, "Triton": environment.triton}
    named = [f"{name} {version}" for name, version in versions.items() if version]
    return ", ".join(filter(None, [environment.device, environment.platform, *named]))


def _side(side: SideRecord, environment: str | None, said: list[str]) -> str:
    commit = (side.commit or "")[:12]
    if side.ref and commit and not (side.commit or "").startswith(side.ref):
        source = f"{side.ref} at {commit}"
    elif side.ref:
        source = commit or side.ref
    else:
        source = commit and f"working tree at {commit}"
    facts = [
        source + (" with uncommitted changes" if side.dirty and source else ""),
        *(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in side.settings.items()),
        *(f"{key}={shlex.quote(value)}" for key, value in side.env.items()),
        environment,
        *(note for note in side.notes if note not in said),
    ]
    title = {BASE: "Base", PR: "PR", ONLY: "Code"}.get(side.name, "Also")
    return f"{title}: {'; '.join(filter(None, facts))}" if any(facts) else ""


def _failures(document: Document, one_screen: bool) -> list[Part]:
    if document.is_comparison:
        cases = [row for row in document.rows if row.get("metric") != "tpot_ms"]  # it fails with its case's TTFT
        broke = [row for row in cases if row.get("verdict") == "broke"]
        failed = [row for row in cases if row.get("verdict") == "failed"]
        groups = {"Broke": broke, "Failed on both sides": failed}
    else:
        groups = {"Failed": [row for row in document.rows if row.get("status") in _FAILED]}
    parts = []
    for title, rows in groups.items():
        name = f"{title}: {counted(len(rows), 'case')}"
        if one_screen:
            parts += _folded_failures(name, in_sweep_order(rows))
        elif rows:
            parts.append(Part(name, Rank.FAILURES, [_failure_table(rows, document.is_comparison)]))
    logged = grouped((row for rows in groups.values() for row in rows if row.get("log")), lambda row: tail(row["log"]))
    logs: list[Block] = [Code(log, _cases(rows)) for log, rows in logged.items()]
    return [*parts, Part("End of the logs", Rank.LOGS, logs, folded=True)]


def _folded_failures(name: str, rows: list[Row]) -> list[Part]:
    """As many different reasons as there is room for stay above the fold."""
    folded = others(rows, in_turn(grouped(rows, lambda row: row.get("reason")).values(), _MOST_FAILURES))
    names = (f"{name}, {len(folded):,} of them folded below" if folded else name, f"{name}, the other {len(folded):,}")
    return [
        Part(title, Rank.FAILURES, [named_once(_failure_table(own, True), own)], folded=own is folded)
        for title, own in zip(names, (others(rows, folded), folded), strict=True)
        if own
    ]


def _failure_table(rows: list[Row], is_comparison: bool) -> Table:
    keys = {"base_status": "Base", "pr_status": "PR"} if is_comparison else {"status": "Status"}
    keys |= {"phase": "Phase"}
    refs = also_refs(rows)
    columns = [Column(title, numeric=False, status=True) for title in [*keys.values(), *refs]]
    cells = [
        [row.get("case"), *(row.get(key) for key in keys), *(also_status(row, ref) for ref in refs), row.get("reason")]
        for row in rows
    ]
    table = Table(
        [Column("Case", numeric=False), *columns, Column("Reason", numeric=False, prose=True)],
        [[cell or MISSING for cell in row] for row in cells],
    )
    return table.without_blank_columns(MISSING)


def _cases(rows: list[Row]) -> str:
    others = f" and {counted(len(rows) - 1, 'other case')}" if len(rows) > 1 else ""
    return f"{rows[0].get('case') or MISSING}{others}"


def also_refs(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(ref for row in rows for ref in row.get("also") or {}))


def also_status(row: Row, ref: str) -> str:
    return ((row.get("also") or {}).get(ref) or {}).get("status") or MISSING
