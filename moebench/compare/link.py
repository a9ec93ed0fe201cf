"""Links a serving case to the kernel case that times its MoE layers in a decoding step."""

from typing import Any

from moebench.compare.document import Row
from moebench.compare.launches import Launches
from moebench.compare.matching import Match, sides_of
from moebench.compare.measured import Measured
from moebench.compare.serving_rows import PREDICTED
from moebench.specs import Keys


class KernelCases:
    """A report's kernel rows, each with its keys on every side."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._keys: list[list[Keys]] = []

    def add(self, row: Row, *sides: Measured) -> None:
        self.rows.append(row)
        self._keys.append([side.keys or {} for side in sides])

    def in_run(self, row: Row, side: Launches) -> Row:
        if (kernel := self._find([side], ["time_us"])) is None:
            return row
        return row | {"kernel_case": kernel["case"], "moe_share": _share(side, kernel["time_us"])}

    def in_comparison(self, row: Row, match: Match) -> Row:
        """All else being equal, a step changes by the kernel's change times the kernel's share of it."""
        base, pr = sides_of(match)
        if (kernel := self._find([base, pr], ["base", "pr", "delta"])) is None:
            return row
        share = _share(base, kernel["base"])
        row = row | {"kernel_case": kernel["case"], "base_moe_share": share, "pr_moe_share": _share(pr, kernel["pr"])}
        if row["metric"] == "tpot_ms":
            changes = (kernel[key] for key in ("delta", "low", "high"))
            row |= {key: change and share * change for key, change in zip(PREDICTED, changes, strict=True)}
        return row

    def _find(self, sides: list[Launches], needed: list[str]) -> Row | None:
        wanted = [_call_of(side) for side in sides]
        if not all(wanted) or len({side.served[0].moe.count for side in sides if side.served[0].moe}) > 1:
            return None
        matching = [
            (row, keys)
            for row, keys in zip(self.rows, self._keys, strict=True)
            if all(row.get(key) is not None for key in needed)
            and all(own.get("scope", "experts") == "experts" for own in keys)
            and all(call.items() <= own.items() for call, own in zip(wanted, keys, strict=True))
        ]
        # Where the server's routing is not controlled, a trace is likelier to be near it than a distribution.
        matching.sort(key=lambda case: (not case[1][0].get("trace"), case[1][0]["routing"] != "uniform"))
        return matching[0][0] if matching else None


def _call_of(side: Launches) -> dict[str, Any]:
    """The keys of a kernel case that makes the call of this side's decoding step. Empty if its calls vary."""
    moe = side.served[0].moe if side.served else None
    batch = min(side.key("concurrency") or 0, side.key("requests") or 0)
    if not (moe and moe.count and batch and _step_ms(side)) or side.key("request_rate"):
        return {}
    call = moe.model_dump(exclude={"count"}) | {"tp": 1, "ep": 1, "padding": 0, "variant": "swiglu"}
    call["tokens"] = batch * (1 + (side.key("speculative") or {}).get("tokens", 0))
    if side.key("server") != "builtin":
        return call | {"backend": side.key("server"), "timing": "graph"}
    return call | {key: side.key(key) for key in ("backend", "timing", "routing", "trace") if side.key(key)}


def _step_ms(side: Launches) -> float | None:
    return side.step_ms if side.key("speculative") else side.typical("tpot_ms")


def _share(side: Launches, kernel_us: float) -> float:
    moe, step_ms = side.served[0].moe, _step_ms(side)
    assert moe and step_ms
    return moe.count * kernel_us / 1000 / step_ms
