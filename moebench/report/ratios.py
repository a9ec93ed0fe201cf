"""A change as a logarithm, on which ten times faster is as far from zero as ten times slower."""

import math
from typing import NamedTuple

from moebench.compare.document import Row
from moebench.report.blocks import Block, Chart
from moebench.report.text import known

_WIDEST = math.log(100)  # a chart cannot cut an interval short, and one this wide would flatten all the others
_SMALL = math.log(1.25)  # up to here, 100 times the logarithm reads nearly as the change in percent


class LogChange(NamedTuple):
    """Natural logarithms of the PR's time over the base's."""

    estimate: float
    low: float
    high: float


def log_change(row: Row) -> LogChange | None:
    """None for a row without an interval, so that no plot can show its estimate alone."""
    delta, low, high = (row.get(key) for key in ("delta", "low", "high"))
    if not (known(delta) and known(low) and known(high)) or delta <= -1:
        return None
    estimate, top = math.log1p(delta), math.log1p(high)
    return LogChange(estimate, math.log1p(low) if low > -1 else 2 * estimate - top, top)  # -1 is an underflow


def chartable(row: Row) -> LogChange | None:
    found = log_change(row)
    return found if found and found.high - found.low < _WIDEST else None


def interval_chart(lines: dict[str, list[LogChange]], steps: list[str], margin: float | None, note: str) -> list[Block]:
    """Mermaid has no logarithmic axis, so the values are logarithms. With one step, each line is a case."""
    if not lines:
        return []
    if max(abs(point.estimate) for line in lines.values() for point in line) <= _SMALL:
        scale, y_label = 100.0, "100 ln(PR / base), about %"
    else:
        scale, y_label = 1 / math.log(2), "log2(PR / base): 1 is twice"
    guides = [scale * math.log1p(edge) for edge in (-margin, margin)] if margin and margin < 1 else [0.0]
    key = ["Pale lines are the ends of the intervals."]
    key += [f"Grey: the ±{100 * margin:g}% margin."] if margin and len(guides) > 1 else []
    return [
        Chart(
            f"Change in time ({'left' if len(steps) == 1 else 'lower'} is faster)",
            y_label,
            steps,
            {name: [scale * point.estimate for point in line] for name, line in lines.items()},
            guides,
            " ".join([*key, note]).strip(),
            {name: [(scale * point.low, scale * point.high) for point in line] for name, line in lines.items()},
        )
    ]
