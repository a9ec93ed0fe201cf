"""The stages of a call that changed."""

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.compare.stages import STAGE_US
from moebench.report.blocks import Column, Paragraph, Part, Rank, Table
from moebench.report.cases import MOST_SHOWN, in_turn, named_once, tally
from moebench.report.kernel.launches import short_names
from moebench.report.sweeps import CHANGED, Sweep
from moebench.report.text import change, duration, interval

MOST_ROWS = 24
_TITLE = "Stages that changed"


def stage_part(document: Document, terminal: bool, most_open: int = MOST_SHOWN) -> Part:
    """Empty unless some stage changed. A page folds it if a call changed too, so its title counts the verdicts."""
    stages = [detail for detail in document.details if detail["metric"] == STAGE_US]
    if not (changed := [stage for stage in stages if stage["verdict"] in CHANGED]):
        return Part(_TITLE, Rank.RESULTS, [])
    folded = any(row["verdict"] in CHANGED for row in document.rows)
    most = MOST_ROWS if terminal or folded else most_open
    ranked = sorted(changed, key=lambda stage: -abs(stage["share"]))
    largest = in_turn(grouped(ranked, lambda stage: stage["verdict"]).values(), most)
    shown, names = [stage for stage in changed if stage in largest], _names(largest)
    columns = [
        *(Column("Case", numeric=False), Column("Stage", numeric=False, code=True)),
        *map(Column, ("Base µs", "PR µs", "Change", "Interval")),
        *(Column("Verdict", numeric=False, status=True), Column("Change in the call")),
    ]
    cells = [
        [
            *(stage["case"], names[stage["name"]], duration(stage["base"]), duration(stage["pr"])),
            *(change(stage["delta"]), interval(stage["low"], stage["high"]), stage["verdict"], change(stage["share"])),
        ]
        for stage in shown
    ]
    unresolved = sum(stage["verdict"] == "unresolved" for stage in stages)
    text = f"Of {counted(len(stages), 'stage')}, {len(changed):,} changed and {unresolved:,} are unresolved."
    text += f" The table has {most}: those of each verdict that matter most." * (len(changed) > most)
    table, closing = (
        Table(columns, cells),
        Paragraph(f"{text} These intervals hold together at 95%, apart from the table's."),
    )
    if terminal:
        return Part(_TITLE, Rank.RESULTS, [table, closing])
    cases = {row["case"]: row for row in document.rows}
    table = named_once(table, [cases[stage["case"]] for stage in shown])
    return Part(f"{_TITLE}: {tally(changed)}", Rank.RESULTS, [table, closing], folded=folded)


def stage_sweeps(document: Document, sweeps: list[Sweep]) -> list[Sweep]:
    """One for each stage that changed somewhere in a sweep. Its format is the sweep's name, so they share a panel."""
    by_case: dict[str, list[Row]] = {}
    for detail in (detail for detail in document.details if detail["metric"] == STAGE_US):
        by_case.setdefault(detail["case"], []).append(detail)
    found = []
    for sweep in sweeps:
        stages = [(cell, stage) for cell, row in sweep.cells.items() for stage in by_case.get(row["case"], [])]
        for name, short in _names([stage for _, stage in stages if stage["verdict"] in CHANGED]).items():
            cells = {cell: stage for cell, stage in stages if stage["name"] == name}
            found.append(Sweep(short, f"{sweep.format} {sweep.name}".strip(), sweep.experts, cells))
    return found


def _names(stages: list[Row]) -> dict[str, str]:
    parts = {stage["name"]: stage["name"].split(" + ") for stage in stages}
    short = short_names(dict.fromkeys(part for own in parts.values() for part in own))
    return {name: " + ".join(short[part] for part in own) for name, own in parts.items()}
