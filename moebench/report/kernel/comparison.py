"""Base against PR: what changed, why, and the rest."""

from dataclasses import replace

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Column, Footnotes, Paragraph, Part, Rank, Table
from moebench.report.cases import in_sweep_order, in_turn, may_be_slower, named_once, others, tally
from moebench.report.kernel.charts import change_chart
from moebench.report.kernel.correctness import correctness
from moebench.report.kernel.launches import launch_changes
from moebench.report.kernel.stages import stage_part
from moebench.report.outline import also_refs, also_status
from moebench.report.sweeps import CHANGED, find_sweeps, size_of_change, tokens_text
from moebench.report.text import MISSING, change, duration, interval, known, times

_LEADING = ("slower", "faster", "fixed")
_LISTED_ABOVE = ("broke", "failed")  # the outline gives their reasons
_MOST_IN_SWEEP_ORDER = 100  # a longer table may be cut short, so its largest changes go first
_MOST_UNCHANGED = 5  # above the fold, of a long table in which nothing changed
_MOST_REASONS = 2  # above the fold, for unresolved rows: each may have advice of its own


def comparison_parts(document: Document, terminal: bool, most: int) -> list[Part]:
    return _for_terminal(document) if terminal else _for_page(document, most)


def _for_page(document: Document, most: int) -> list[Part]:
    refs, footnotes = also_refs(document.rows), Footnotes()
    rows = in_sweep_order([row for row in document.rows if row.get("verdict") not in _LISTED_ABOVE])
    changed = [row for row in rows if row.get("verdict") in _LEADING]
    folded = others(rows, _above_the_fold(rows, document.margin, most))
    shown, rest = others(rows, folded), others(folded, changed)
    more = others(folded, rest)
    if len(more) > _MOST_IN_SWEEP_ORDER:
        more.sort(key=lambda row: (_LEADING.index(row["verdict"]), -size_of_change(row)))
    rest.sort(key=lambda row: row.get("verdict") == "same")

    def table(own: list[Row], marks: Footnotes) -> list[Block]:
        return [named_once(_table(own, refs, marks, speedups=True), own)] if own else []

    def fold(title: str, rank: Rank, own: list[Row]) -> Part:
        """With footnotes of its own, since the serving table's may stand between it and the first ones."""
        marks = Footnotes()
        return Part(f"{title}: {tally(own)}", rank, [*table(own, marks), *marks.blocks()], folded=True)

    advice = {row.get("reason") for row in shown if row.get("verdict") == "unresolved"}
    footnotes.marks(note for row in shown for note in _notes(row) if note not in advice or len(advice) <= _MOST_REASONS)
    notes, results, advised = footnotes.blocks(), table(shown, footnotes), footnotes.blocks()
    mean = _geomean(document, speedup=True)
    closing = " ".join(filter(None, [mean or "A positive change is slower." * bool(shown), _choice(shown, more, rest)]))
    explained = changed + [row for row in others(document.rows, changed) if row.get("differences")]
    explained.sort(key=lambda row: row.get("verdict") != "slower")
    return [
        Part("Correctness", Rank.CONTEXT, correctness(document.rows), titled=False),
        Part("Times", Rank.RESULTS, results, titled=len(rows) < len(document.rows)),
        Part("Footnotes", Rank.NOTES, notes, titled=False),
        Part("Geometric mean", Rank.CONTEXT, [Paragraph(closing)] if closing else [], titled=False),
        Part("Chart", Rank.CHART, change_chart(document), titled=False),
        Part("Footnotes on the unresolved kernel cases", Rank.NOTES, advised, folded=True),
        fold("More changed cases", Rank.MORE_RESULTS, more),
        fold("Other cases", Rank.REST, rest),
        stage_part(document, terminal=False, most_open=most),
        Part("What differs: launches, kernels and configs", Rank.EXPLANATION, _explanations(explained), folded=True),
    ]


def _above_the_fold(rows: list[Row], margin: float | None, most: int) -> list[Row]:
    """All of a short table. Of a long one, the largest changes of each kind, or else what comes nearest to one."""
    if len(rows) <= most:
        return rows
    ranked = sorted(rows, key=size_of_change, reverse=True)
    changed = [[row for row in ranked if row.get("verdict") == verdict] for verdict in _LEADING]
    if any(changed):
        return in_turn([*changed, [row for row in ranked if may_be_slower(row, margin)]], most)
    ranked.sort(key=lambda row: (row.get("verdict") != "unresolved", not may_be_slower(row, margin)))
    return ranked[: min(most, _MOST_UNCHANGED)]


def _choice(shown: list[Row], more: list[Row], rest: list[Row]) -> str:
    """Says which rows the table has, if not all."""
    changed = sum(row.get("verdict") in _LEADING for row in shown)
    doubts = f" It also has {len(shown) - changed} that may be slower." * (changed < len(shown))
    if more:
        return f"The table has {changed} of {changed + len(more):,} changed cases: the largest of each verdict.{doubts}"
    if not rest:
        return ""
    if changed:
        return f"The table has the cases that changed.{doubts}"
    return f"The table has {len(shown)} of the cases: unresolved ones first, and then the largest estimates."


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
    mean = [Paragraph(text)] if (text := _geomean(document)) else []
    has_bits = any(row.get("same_bits") is not None for row in document.rows)  # an older run is printed as it was then
    return [
        Part("Cases", Rank.RESULTS, [*tables, *footnotes.blocks(), *mean], titled=False),
        Part("Correctness", Rank.CONTEXT, correctness(document.rows) if has_bits else [], titled=False),
        stage_part(document, terminal=True),
        Part("What differs", Rank.EXPLANATION, _differences(document.rows)),
    ]


def _table(rows: list[Row], refs: list[str], footnotes: Footnotes, speedups: bool = False) -> Table:
    columns = [
        Column("Case", numeric=False),
        *map(Column, ("Base µs", "PR µs", "Speed-up", "Change", "Interval")),
        *(Column(title, numeric=False, status=True) for title in ["Verdict", *refs]),
        Column("Notes", numeric=False),
    ]
    cells = [
        [
            row.get("case") or MISSING,
            _time(row, "base"),
            _time(row, "pr"),
            times(row.get("speedup")) if speedups else "",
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


def _geomean(document: Document, speedup: bool = False) -> str:
    mean = document.geomean or {}
    if not known(delta := mean.get("delta")) or mean.get("rows") == 1:  # one row would get a second, narrower interval
        return ""
    over = f" of {counted(int(rows), 'timed case')}" if known(rows := mean.get("rows")) else ""
    bounds = interval(mean.get("low"), mean.get("high"))
    bounds = "no interval" if bounds == MISSING else bounds
    ratio = f"speed-up {times(1 / (1 + delta))}, change " if speedup and delta > -1 else ""
    return f"Geometric mean{over}: {ratio}{change(delta)} ({bounds}). A positive change is slower."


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
