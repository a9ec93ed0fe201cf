"""Tables of cases for a page: which rows stand above the fold, and names that do not repeat."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from typing import TypeVar

from moebench.common import grouped
from moebench.compare.document import Row
from moebench.report.blocks import Column, Table
from moebench.report.sweeps import without
from moebench.report.text import MISSING, known, line

T = TypeVar("T")
MOST_SHOWN = 10  # rows of a table above the fold
MOST_SHOWN_OF_EACH = 4  # where kernel and serving cases share the screen


def in_turn(groups: Iterable[Sequence[T]], most: int) -> list[T]:
    """The first of each group, then the second of each, and so on, so that a long group hides no other."""
    return [item for item in chain.from_iterable(zip_longest(*groups)) if item is not None][:most]


def may_be_slower(row: Row, margin: float | None) -> bool:
    """Folded below a table of gains, such a row would leave a reviewer sure of too much."""
    return row.get("verdict") == "unresolved" and known(delta := row.get("delta")) and delta > (margin or 0)


def others(rows: list[Row], taken: Iterable[Row]) -> list[Row]:
    identities = set(map(id, taken))
    return [row for row in rows if id(row) not in identities]


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.get("verdict") or "not run" for row in rows)
    return ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())


def in_sweep_order(rows: list[Row]) -> list[Row]:
    sweeps = grouped(rows, _name).values()
    return [row for sweep in sweeps for row in sorted(sweep, key=lambda row: row.get("tokens") or 0)]


def named_once(table: Table, rows: list[Row]) -> Table:
    """Replaces a first column of whole names, one for each of those rows.

    What all names share becomes the caption. The rest, and the format, stand only where they differ from the row above.
    """
    formats = [row.get("format") or MISSING for row in rows]
    formats = formats if len(set(formats)) > 1 else [""] * len(rows)
    caption, names = shared_and_own([without(_name(row), format) for row, format in zip(rows, formats, strict=True)])
    keys = list(zip(names, formats, strict=True))
    cells = [
        [name * (name != above[0]), format * ((name, format) != above), _tokens(row), *old[1:]]
        for (name, format), above, row, old in zip(keys, [("", ""), *keys], rows, table.rows, strict=False)
    ]
    columns = [Column("Case", numeric=False), Column("Format", numeric=False), Column("Tokens"), *table.columns[1:]]
    kept = [index for index in range(len(columns)) if index > 2 or any(row[index] for row in cells)]
    return Table([columns[index] for index in kept], [[row[index] for index in kept] for row in cells], caption)


def shared_and_own(names: list[str]) -> tuple[str, list[str]]:
    """The words that all names have, and what is left of each. Names that differ stay different, and not empty."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) < 2:
        return "".join(distinct), [""] * len(names)
    words = [set(name.split()) for name in distinct]
    shared = [word for word in dict.fromkeys(distinct[0].split()) if all(word in own for own in words)]
    for start in range(len(shared)):
        left = {name: without(name, *shared[start:]) for name in distinct}
        if all(left.values()) and len(set(left.values())) == len(left):
            return " ".join(shared[start:]), [left[name] for name in names]
    return "", names


def _name(row: Row) -> str:
    return without(line(row.get("case") or ""), f"tokens={row.get('tokens')}") or MISSING


def _tokens(row: Row) -> str:
    return "" if row.get("tokens") is None else str(row["tokens"])
