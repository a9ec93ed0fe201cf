"""A run: a table for each shape and format, with the backends side by side."""

from collections.abc import Callable
from functools import partial

from moebench.common import grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Column, Footnotes, Part, Rank, Table
from moebench.report.kernel.charts import run_chart
from moebench.report.kernel.launches import launch_count, launch_table
from moebench.report.sweeps import Sweep, find_sweeps, tokens_text
from moebench.report.text import MISSING, duration, known, number, share, times


def _time(row: Row) -> str:
    if not row:
        return MISSING
    return duration(row.get("time_us")) if row.get("status") == "ok" else row.get("status") or "not run"


def _error(row: Row) -> str:
    return f"{row['error']:.1e}".replace("e-0", "e-") if known(row.get("error")) else MISSING


def _memory(row: Row) -> str:
    return number(row["peak_memory_bytes"] / 2**20) if known(row.get("peak_memory_bytes")) else MISSING


_METRICS: dict[str, Callable[[Row], str]] = {
    "Time µs": _time,
    "Roofline": lambda row: share(row.get("roofline_share")),
    "In library": lambda row: share(row.get("library_share")),
    "TB/s": lambda row: number(row.get("tb_per_s")),
    "TFLOP/s": lambda row: number(row.get("tflop_per_s")),
    "Error": _error,
    "Peak MiB": _memory,
    "Launches": lambda row: launch_count(row.get("launches")),
}
_BESIDE_PEERS = ("Time µs", "Roofline")  # all that fits a page's width once for each backend


def run_parts(document: Document, terminal: bool) -> list[Part]:
    sweeps, footnotes = find_sweeps(document.rows, is_comparison=False), Footnotes()
    tables: list[Block] = []
    lone = [sweep for sweep in sweeps if len(sweep.tokens) == 1]
    groups = [[sweep] for sweep in sweeps if len(sweep.tokens) > 1]
    for group in groups + list(grouped(lone, lambda sweep: tuple(sweep.backends)).values()):
        tables.append(_table(group, terminal, footnotes))
        if choices := _choices(group):
            tables.append(Bullets(choices))
    results = Part("Results", Rank.RESULTS, tables, titled=False)
    notes = Part("Notes", Rank.NOTES, footnotes.blocks())
    if terminal:
        return [results, notes]
    launches: list[Block] = [launch_table(row) for row in document.rows if row.get("launches")]
    return [
        results,
        notes,
        Part("Chart", Rank.CHART, run_chart(sweeps), titled=False),
        Part("Rates, error and memory", Rank.REST, _details(sweeps), folded=True),
        Part("Launches of each call", Rank.DETAIL, launches, folded=True),
    ]


def _table(group: list[Sweep], terminal: bool, footnotes: Footnotes) -> Table:
    """Of one sweep, or of several that have one token count each and the same backends."""
    backends = group[0].backends
    several = len(backends) > 1
    points = [(sweep, tokens) for sweep in group for tokens in sweep.tokens]
    columns: list[tuple[Column, Callable[[Sweep, int | None], str]]] = []
    if len(group) > 1:
        columns.append((Column("Case", numeric=False), lambda sweep, _: sweep.name))
    columns.append((Column("Tokens"), lambda _, tokens: tokens_text(tokens)))
    for title in _BESIDE_PEERS if several and not terminal else _METRICS:
        for backend in backends:
            column = Column(title, backend if several else "", status=title == "Time µs")
            columns.append((column, partial(_metric, title, backend)))
        if title == "Time µs":
            columns += [(Column(f"{backends[0]} speed", f"vs {peer}"), partial(_ratio, peer)) for peer in backends[1:]]
    # Where the table may go on below itself, the marks stay beside the times.
    place = len(columns) - (len(_METRICS) - 1) * len(backends) if several and terminal else len(columns)
    columns.insert(place, (Column("Notes", numeric=False), lambda *point: footnotes.marks(_notes(*point))))
    caption = " ".join([group[0].name if len(group) == 1 else "", "" if several else backends[0]]).strip()
    cells = [[cell(*point) for _, cell in columns] for point in points]
    return Table([column for column, _ in columns], cells, caption).without_blank_columns("", MISSING)


def _metric(title: str, backend: str, sweep: Sweep, tokens: int | None) -> str:
    return _METRICS[title](sweep.at(tokens, backend))


def _ratio(peer: str, sweep: Sweep, tokens: int | None) -> str:
    return times(sweep.speedup(tokens, peer))


def _notes(sweep: Sweep, tokens: int | None) -> list[str]:
    notes = []
    for backend in sweep.backends:
        row = sweep.at(tokens, backend)
        own = [f"skipped: {row['reason']}"] if row.get("status") == "skipped" and row.get("reason") else []
        own += [f"declares {row['declared']}"] if row.get("declared") else []
        notes += [f"{backend}: {note}" if backend else note for note in own + (row.get("notes") or [])]
    return notes


def _choices(group: list[Sweep]) -> list[str]:
    """The kernel and tuned file that each backend used, and where, if not everywhere."""
    items = []
    for backend in group[0].backends:
        used = [
            (_choice(row), tokens_text(tokens) if len(group) == 1 else sweep.name)
            for sweep in group
            for tokens in sweep.tokens
            if (row := sweep.at(tokens, backend)) and (row.get("status") == "ok" or _choice(row))
        ]
        for choice, found in grouped(used, lambda pair: pair[0]).items():
            places = ", ".join(place for _, place in found)
            where = "" if len(found) == len(used) else f" at {'tokens ' if len(group) == 1 else ''}{places}"
            items += [f"{backend or 'Kernel'}{where}: {choice}"] if choice else []
    return items


def _choice(row: Row) -> str:
    tuned = f"tuned file {row['tuned_file']}" if row.get("tuned_file") else None
    return ", ".join(filter(None, [row.get("kernel"), tuned]))


def _details(sweeps: list[Sweep]) -> list[Block]:
    """What a page's side-by-side tables have no room for."""
    titles = [title for title in _METRICS if title not in _BESIDE_PEERS]
    rows = [row for sweep in sweeps if len(sweep.backends) > 1 for row in sweep.cells.values()]
    titles = [title for title in titles if title != "In library" or any("library_share" in row for row in rows)]
    cells = [[row.get("case") or MISSING, *(_METRICS[title](row) for title in titles)] for row in rows]
    cells = [row for row in cells if set(row[1:]) != {MISSING}]
    return [Table([Column("Case", numeric=False), *map(Column, titles)], cells)] if cells else []
