"""The order of a report: context, what went wrong, each kind's section, the method and the command."""

import json
import shlex

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Code, Column, Part, Rank, Table
from moebench.report.sections import section_parts
from moebench.report.text import MISSING, number, tail
from moebench.results.records import BASE, ONLY, PR, Environment, SideRecord

_FAILED = ("wrong", "crashed", "timeout")
_MOST_LAYERS = 3  # above the results; more are listed below them


def outline(document: Document, terminal: bool = False) -> list[Part]:
    """Everything below the headline. A terminal cannot fold, so it gets a layout with less to scroll through."""
    warnings: list[Block] = [Bullets(document.warnings, warning=True)] if document.warnings else []
    scenarios: list[Block] = [Code(text.rstrip(), name) for name, text in document.scenarios.items()]
    layers: list[Block] = [Bullets(document.layers)] if len(document.layers) > _MOST_LAYERS else []
    notes = [note for note in document.notes if note not in document.layers]
    parts = [
        Part("Environment", Rank.CONTEXT, [Bullets(context)] if (context := _context(document)) else [], titled=False),
        Part("Warnings", Rank.WARNINGS, warnings, titled=False),
        *_failures(document),
        *section_parts(document, terminal),
        Part("Layers", Rank.EXPLANATION, layers, folded=True),
        Part("Method", Rank.NOTES, [Bullets(notes)] if notes else []),
        Part("Reproduce", Rank.CONTEXT, [Code(document.command)] if document.command else []),
        Part("The scenario files", Rank.EXPLANATION, [] if terminal else scenarios, folded=True),
    ]
    return [part for part in parts if part.blocks]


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
    items += [f"Layer: {layer}" for layer in document.layers] if len(document.layers) <= _MOST_LAYERS else []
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


def _failures(document: Document) -> list[Part]:
    if document.is_comparison:
        cases = [row for row in document.rows if row.get("metric") != "tpot_ms"]  # it fails with its case's TTFT
        broke = [row for row in cases if row.get("verdict") == "broke"]
        failed = [row for row in cases if row.get("verdict") == "failed"]
        groups = {"Broke": broke, "Failed on both sides": failed}
    else:
        groups = {"Failed": [row for row in document.rows if row.get("status") in _FAILED]}
    parts = [
        Part(f"{title}: {counted(len(rows), 'case')}", Rank.FAILURES, [_failure_table(rows, document.is_comparison)])
        for title, rows in groups.items()
        if rows
    ]
    logged = grouped((row for rows in groups.values() for row in rows if row.get("log")), lambda row: tail(row["log"]))
    logs: list[Block] = [Code(log, _cases(rows)) for log, rows in logged.items()]
    return [*parts, Part("End of the logs", Rank.LOGS, logs, folded=True)]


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
