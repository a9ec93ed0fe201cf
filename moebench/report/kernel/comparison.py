"""Base against PR: what changed, why, and the rest."""

from collections import Counter
from dataclasses import replace

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Column, Footnotes, Paragraph, Part, Rank, Table
from moebench.report.kernel.charts import change_chart
from moebench.report.kernel.launches import launch_changes
from moebench.report.kernel.stages import stage_blocks
from moebench.report.outline import also_refs, also_status
from moebench.report.sweeps import CHANGED, find_sweeps, tokens_text
from moebench.report.text import MISSING, change, duration, interval, known

_LEADING = ("slower", "faster", "fixed")
_LISTED_ABOVE = ("broke", "failed")  # the outline gives their reasons
_MOST_IN_SWEEP_ORDER = 100  # a longer table may be cut short, so its largest changes go first


def comparison_parts(document: Document, terminal: bool) -> list[Part]:
    return _for_terminal(document) if terminal else _for_page(document)


def _for_page(document: Document) -> list[Part]:
    rows, refs = document.rows, also_refs(document.rows)
    changed = [row for verdict in _LEADING for row in rows if row.get("verdict") == verdict]
    if len(changed) > _MOST_IN_SWEEP_ORDER:
        changed.sort(key=lambda row: (_LEADING.index(row["verdict"]), -abs(row.get("delta") or 0)))
    rest = [row for row in rows if row.get("verdict") not in _LEADING + _LISTED_ABOVE]
    rest.sort(key=lambda row: row.get("verdict") == "same")
    tally = Counter(row.get("verdict") or "not run" for row in rest)
    footnotes = Footnotes()
    changed_blocks: list[Block] = [_table(changed, refs, footnotes)] if changed else []
    changed_notes = footnotes.blocks()
    rest_blocks = [_table(rest, refs, footnotes), *footnotes.blocks()] if rest else []
    summary = ", ".join(f"{count:,} {verdict}" for verdict, count in tally.items())
    explained = changed + [row for row in rows if row.get("verdict") not in _LEADING and row.get("differences")]
    return [
        Part(f"Changed: {counted(len(changed), 'case')}", Rank.RESULTS, changed_blocks),
        Part("Footnotes", Rank.NOTES, changed_notes, titled=False),
        Part("Geometric mean", Rank.CONTEXT, _geomean(document), titled=False),
        Part("Correctness", Rank.CONTEXT, _correctness(rows), titled=False),
        Part("Stages that changed", Rank.RESULTS, stage_blocks(document)),
        Part("Chart", Rank.CHART, change_chart(document), titled=False),
        Part("What differs: launches, kernels and configs", Rank.EXPLANATION, _explanations(explained), folded=True),
        Part(f"{'Other' if len(rest) < len(rows) else 'All'} cases: {summary}", Rank.REST, rest_blocks, folded=True),
    ]


def _for_terminal(document: Document) -> list[Part]:
    refs, footnotes = also_refs(document.rows), Footnotes()
    sweeps = find_sweeps(document.rows, is_comparison=True)
    tables: list[Block] = []
    for sweep in sweeps:
        if len(sweep.cells) > 1:
            table = _table([sweep.at(tokens) for tokens in sweep.tokens], refs, footnotes)
            cells = [[tokens_text(tokens), *row[1:]] for tokens, row in zip(sweep.tokens, table.rows, strict=True)]
            tables.append(Table([Column("Tokens"), *table.columns[1:]], cells, sweep.name))
    if lone := [row for sweep in sweeps if len(sweep.cells) == 1 for row in sweep.cells.values()]:
        tables.append(_table(lone, refs, footnotes))
    return [
        Part("Cases", Rank.RESULTS, [*tables, *footnotes.blocks(), *_geomean(document)], titled=False),
        Part("Correctness", Rank.CONTEXT, _correctness(document.rows), titled=False),
        Part("Stages that changed", Rank.RESULTS, stage_blocks(document)),
        Part("What differs", Rank.EXPLANATION, _differences(document.rows)),
    ]


def _table(rows: list[Row], refs: list[str], footnotes: Footnotes) -> Table:
    columns = [
        Column("Case", numeric=False),
        *map(Column, ("Base µs", "PR µs", "Change", "Interval")),
        *(Column(title, numeric=False, status=True) for title in ["Verdict", *refs]),
        Column("Notes", numeric=False),
    ]
    cells = [
        [
            row.get("case") or MISSING,
            _time(row, "base"),
            _time(row, "pr"),
            change(row.get("delta")),
            interval(row.get("low"), row.get("high")),
            row.get("verdict") or "not run",
            *(also_status(row, ref) for ref in refs),
            footnotes.marks(_notes(row)),
        ]
        for row in rows
    ]
    return Table(columns, cells).without_blank_columns("")


def _time(row: Row, side: str) -> str:
    status = row.get(f"{side}_status")
    return duration(row.get(side)) if status in (None, "ok") else str(status)


def _notes(row: Row) -> list[str]:
    reason = [row["reason"]] if row.get("reason") and row.get("verdict") not in _LISTED_ABOVE else []
    also = [f"{ref}: {got['reason']}" for ref, got in (row.get("also") or {}).items() if got and got.get("reason")]
    return [*reason, *also, *(row.get("notes") or [])]


def _geomean(document: Document) -> list[Block]:
    mean = document.geomean or {}
    if not known(mean.get("delta")) or mean.get("rows") == 1:  # one row would get a second, narrower interval
        return []
    over = f" of {counted(int(rows), 'timed case')}" if known(rows := mean.get("rows")) else ""
    bounds = interval(mean.get("low"), mean.get("high"))
    bounds = "no interval" if bounds == MISSING else bounds
    return [Paragraph(f"Geometric mean{over}: {change(mean['delta'])} ({bounds}). A positive change is slower.")]


def _correctness(rows: list[Row]) -> list[Block]:
    if not (checked := [row for row in rows if row.get("same_bits") is not None]):
        return []
    base, pr = (max(row[f"{side}_error"] or 0 for row in checked) for side in ("base", "pr"))
    same = sum(row["same_bits"] for row in checked)
    bits = "all" if same == len(checked) else f"{same:,}" if same else "none"
    return [
        Paragraph(
            f"Both sides are correct in {len(checked):,} of {counted(len(rows), 'case')}, with relative errors up to "
            f"{base:.2g} on the base and {pr:.2g} on the PR. Their outputs have the same bits in {bits} of those."
        )
    ]


def _explanations(rows: list[Row]) -> list[Block]:
    """A case each where there are launches to show; cases with only sentences share them."""
    blocks: list[Block] = []
    brief = []
    for row in rows:
        table = launch_changes(row)
        if table is None or (row.get("verdict") not in CHANGED and all(cells[1] == cells[2] for cells in table.rows)):
            brief.append(row)
            continue
        caption = f"{row.get('case') or MISSING}: {row.get('verdict') or 'not run'}"
        sentences = row.get("differences")
        blocks += [Bullets(sentences, caption), table] if sentences else [replace(table, caption=caption)]
    return blocks + _differences(brief)


def _differences(rows: list[Row]) -> list[Block]:
    blocks: list[Block] = []
    for sweep in find_sweeps([row for row in rows if row.get("differences")], is_comparison=True):
        pairs = [(sentence, tokens) for tokens in sweep.tokens for sentence in sweep.at(tokens)["differences"]]
        items = [
            f"At tokens {', '.join(tokens_text(tokens) for _, tokens in found)}: {sentence}"
            for sentence, found in grouped(pairs, lambda pair: pair[0]).items()
        ]
        blocks.append(Bullets(items, sweep.name))
    return blocks
