"""Tables of what a call launches."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from moebench.common import grouped
from moebench.compare.document import Row
from moebench.report.blocks import Column, Table
from moebench.report.text import MISSING, duration, known

Launches = list[dict[str, Any]] | None
_NAME = Column("Launch", numeric=False, code=True)
_COLUMNS = [_NAME, Column("Count"), Column("µs")]
_NAMESPACE = re.compile(r"(?:\w+|\(anonymous namespace\))::")
_OUTER_NAMESPACE = re.compile(r"^void (\w+::)")
_LONGEST_NAME = 72


def launch_count(launches: Launches) -> str:
    return _count(sum(launch.get("count") or 0 for launch in launches)) if launches else MISSING


def launch_table(row: Row) -> Table:
    totals = _by_name(row["launches"])
    short = short_names(totals)
    cells = [[short[name], _count(count), duration(time)] for name, (count, time) in totals.items()]
    return Table(_COLUMNS, cells, row.get("case") or MISSING)


def launch_changes(row: Row) -> Table | None:
    """Both sides' launches, the largest difference in time first."""
    base, pr = _by_name(row.get("base_launches")), _by_name(row.get("pr_launches"))
    if not (base and pr):  # a side without a profile did not launch nothing
        return None
    absent = (0.0, 0.0)
    gaps = {name: pr.get(name, absent)[1] - base.get(name, absent)[1] for name in base | pr}
    short = short_names(gaps)
    cells = [
        [
            short[name],
            *(_count(side.get(name, absent)[0]) for side in (base, pr)),
            *(duration(side[name][1]) if name in side else MISSING for side in (base, pr)),
            f"{round(gap, 2) or 0:+,.2f}" if known(gap) else MISSING,
        ]
        for name, gap in sorted(gaps.items(), key=lambda item: -abs(item[1]))
    ]
    columns = [Column(title, side) for title in ("Count", "µs") for side in ("base", "PR")]
    return Table([_NAME, *columns, Column("µs", "change")], cells)


def short_names(names: Iterable[str]) -> dict[str, str]:
    """C++ signatures without their namespaces and parameters, unless that would make two of them alike."""
    short: dict[str, str] = {}
    for own, alike in grouped(names, _shortened).items():
        short |= {alike[0]: own} if len(alike) == 1 else dict(zip(alike, _from_first_difference(alike), strict=True))
    short = _unless_alike(short, lambda name: "".join(_OUTER_NAMESPACE.findall(name)) + short[name])
    return _unless_alike(short, lambda name: name)


def _unless_alike(short: dict[str, str], longer: Callable[[str], str]) -> dict[str, str]:
    uses = Counter(short.values())
    return {name: own if uses[own] == 1 else longer(name) for name, own in short.items()}


def _from_first_difference(names: list[str]) -> list[str]:
    """Instances of one template, without the leading arguments that they share."""
    parts = [_function(name).split(", ") for name in names]
    first = next((index for index, own in enumerate(zip(*parts, strict=False)) if len(set(own)) > 1), 0)
    return [", ".join([f"{own[0].partition('<')[0]}<…", *own[first:]]) for own in parts] if first else names


def _function(name: str) -> str:
    return _NAMESPACE.sub("", name.removeprefix("void ")).partition("(")[0].strip()


def _shortened(name: str) -> str:
    if not name.startswith("void "):
        return name
    function = _function(name)
    is_whole = len(function) <= _LONGEST_NAME and function.count("<") == function.count(">")
    return function if is_whole else f"{function[:_LONGEST_NAME].rstrip(', &')}…"


def _by_name(launches: Launches) -> dict[str, tuple[float, float]]:
    totals: dict[str, tuple[float, float]] = {}
    for launch in launches or []:
        name, took = launch.get("name") or MISSING, launch.get("time_us")
        count, time = totals.get(name, (0.0, 0.0))
        totals[name] = count + (launch.get("count") or 0), time + (took if known(took) else float("nan"))
    return totals


def _count(count: float) -> str:
    return f"{round(count, 2):g}"
