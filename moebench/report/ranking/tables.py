"""A ranking of several runs: a table for each layer and format."""

from moebench.common import grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Column, Footnotes, Part, Rank, Table
from moebench.report.ranking.order import Ranking, rankings
from moebench.report.sweeps import tokens_text
from moebench.report.text import times


def parts(document: Document, terminal: bool) -> list[Part]:
    footnotes = Footnotes()
    tables: list[Block] = [_table(ranking, footnotes) for ranking in rankings(document.rows)]
    skipped = grouped((row for row in document.rows if row["status"] == "skipped"), lambda row: row["backend"])
    reasons = [f"{name}: {why}" for name, rows in skipped.items() for why in dict.fromkeys(r["reason"] for r in rows)]
    return [
        Part("Results", Rank.RESULTS, tables, titled=False),
        Part("Notes", Rank.NOTES, footnotes.blocks()),
        Part("Skipped", Rank.EXPLANATION, [Bullets(reasons)] if reasons else [], folded=True),
    ]


def _table(ranking: Ranking, footnotes: Footnotes) -> Table:
    sweep = ranking.sweep
    speeds = [Column("Tokens", tokens_text(tokens), status=True) for tokens in sweep.tokens]
    columns = [Column("Backend", numeric=False), Column("Mean"), *speeds, Column("Notes", numeric=False)]
    cells = [
        [
            backend,
            times(mean),
            *(ranking.text(backend, tokens) for tokens in sweep.tokens),
            footnotes.marks(note for tokens in sweep.tokens for note in _notes(sweep.at(tokens, backend))),
        ]
        for backend, mean in ranking.means.items()
    ]
    return Table(columns, cells, f"{sweep.name}: speed over triton").without_blank_columns("")


def _notes(row: Row) -> list[str]:
    unranked = ["where it has no speed, it ran but triton did not"] * bool(row.get("time_us") and not row["speed"])
    return unranked + [f"declares {row.get('declared')}"] * bool(row.get("declared")) + (row.get("notes") or [])
