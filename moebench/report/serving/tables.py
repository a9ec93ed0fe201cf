"""The serving table, whose columns reviewers know, and what stands below it."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.compare.serving_findings import RUNNING_SERVERS
from moebench.report.blocks import Block, Bullets, Column, Footnotes, Paragraph, Part, Rank, Table
from moebench.report.cases import in_turn, may_be_slower, tally
from moebench.report.outline import also_refs, also_status
from moebench.report.ratios import chartable, interval_chart
from moebench.report.serving.accuracy import compared_accuracy, run_accuracy
from moebench.report.serving.details import detail_parts, host_waits, is_detailed, is_too_wide, method_facts
from moebench.report.sweeps import CHANGED, interest, size_of_change
from moebench.report.text import MISSING, change, duration, interval, known, number, share

_METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_MOST_CHARTED = 8
_SIDES = {"base": "base", "pr": "PR"}
_SHOWN_ABOVE = ("broke", "failed")  # the outline gives their reasons
_WIDEST_SYMMETRIC = 0.1  # an interval on a ratio is lopsided, which shows once it is this wide
_CLEARLY_LATER = 1.1  # a longer reply's TTFT, over that of a request for one token
_SHARE = "MoE's share is a kernel case's time, times the model's MoE layers, over the time of a decoding step."
_TIMES = {"ttft": "TTFT ms", "tpot": "TPOT ms", "itl": "Chunk gap ms", "latency": "Latency ms"}


def run_parts(document: Document, terminal: bool) -> list[Part]:
    footnotes = Footnotes()
    shown: dict[Column, Callable[[Row], str]] = {
        Column("Status", numeric=False, status=True): lambda row: row["status"] or "not run",
        Column("TTFT ms"): lambda row: duration(row["ttft_ms"]),
        Column("TPOT ms"): lambda row: duration(row["tpot_ms"]),
        Column("Tokens/s"): lambda row: number(row["tokens_per_second"]),
        Column("Tokens", "in"): lambda row: _tokens(row["input_tokens"]),
        Column("Tokens", "out"): lambda row: _tokens(row["output_tokens"]),
        Column("Acceptance", "length"): lambda row: number(row["acceptance_length"], 4),
        Column("Step ms"): lambda row: duration(row["step_ms"]),
        Column("MoE", "share"): lambda row: share(row["moe_share"]),
        Column("Accuracy"): lambda row: _percent(row["accuracy"]),
    }
    if all(row.get("untimed") for row in document.rows):
        return [run_accuracy(document.rows, footnotes)]
    cells = []
    for row in document.rows:
        notes = [*([row["reason"]] if row["status"] == "skipped" else []), *row["notes"]]
        cells.append([_name(row, footnotes.marks(notes)), *(cell(row) for cell in shown.values())])
    table = Table([Column("Case", numeric=False), *shown], cells).without_blank_columns(MISSING)
    details = [[row["case"], *_percentiles(row, "")] for row in document.rows if row["status"] == "ok"]
    links = [
        f"{row['case']}: MoE's share is that of {row['kernel_case']}." for row in document.rows if row["kernel_case"]
    ]
    blocks: list[Block] = [table, *footnotes.blocks(), *([Bullets([*links, _SHARE])] if links else [])]
    return [Part("Serving", Rank.RESULTS, blocks), run_accuracy(document.rows, footnotes), _percentile_part(details)]


def comparison_parts(document: Document, terminal: bool, most: int) -> list[Part]:
    footnotes, cases = Footnotes(), list(grouped(document.rows, lambda row: row["case"]).values())
    if all(row.get("untimed") for row in document.rows):
        return [compared_accuracy(document, footnotes)]
    firsts = [rows[0] for rows in cases]
    shown, folded = (cases, []) if terminal else _split(cases, document.margin, most)
    blocks: list[Block] = [_table(shown, footnotes), *footnotes.blocks()]
    launches, *checks = list(_checks(firsts, RUNNING_SERVERS in document.warnings)) or [""]
    facts, method = _case_facts(shown), list(method_facts(firsts))
    waits = list(host_waits(firsts, document.details))
    if links := [_link(row) for row in document.rows if row["kernel_case"] and row["metric"] == "tpot_ms"]:
        links.append(_SHARE)
    advice = ""
    if needed := [row["pairs_needed"] for row in document.rows if row["pairs_needed"] and not _is_too_noisy(row)]:
        advice = (
            f"A change without a verdict is unresolved, though its interval bounds it. About {_span(needed)} launches "
            "per side (--launches) would settle those without a footnote."
        )
    percentiles = [
        [f"{row['case']}: {label}", *_percentiles(row, f"{side}_")]
        for row in firsts
        for side, label in _SIDES.items()
        if row[f"{side}_status"] == "ok"
    ]
    accuracy, details = compared_accuracy(document, footnotes), detail_parts(document, terminal)
    if terminal:
        blocks += _bullets(launches, *checks, *facts, *method, *waits, *links, advice)
        return [Part("Serving", Rank.RESULTS, blocks), accuracy, *details, _percentile_part(percentiles)]
    blocks = [*map(Paragraph, checks), *blocks, *_bullets(f"{launches} {advice}".strip(), *facts, *waits)]
    marks = Footnotes()
    rest = [_table(folded, marks), *marks.blocks(), *_bullets(*_case_facts(folded))] if folded else []
    return [
        Part("Serving", Rank.RESULTS, blocks),
        accuracy,
        Part("Chart", Rank.CHART, _chart(document, shown), titled=False),
        Part(f"Other serving cases: {tally(chain(*folded))}", Rank.MORE_RESULTS, rest, folded=True),
        *details,
        Part("From the kernel's time to TPOT", Rank.NOTES, _bullets(*links), folded=True),
        Part("How the servers ran", Rank.NOTES, _bullets(*method), folded=True),
        _percentile_part(percentiles),
    ]


def _split(cases: list[list[Row]], margin: float | None, most: int) -> tuple[list[list[Row]], list[list[Row]]]:
    """The cases above the fold, which are those that changed most or may be slower, and the others."""

    def notable(rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["verdict"] in CHANGED or may_be_slower(row, margin)]

    ranked = sorted(cases, key=lambda rows: -max(map(size_of_change, notable(rows)), default=0))
    kinds = grouped(ranked, lambda rows: frozenset(row["verdict"] for row in notable(rows)))
    unchanged = kinds.pop(frozenset(), [])
    names = {rows[0]["case"] for rows in [*in_turn(kinds.values(), most), *unchanged][:most]}
    parted = grouped(cases, lambda rows: rows[0]["case"] in names)
    return parted[True], parted.get(False, [])


def _table(cases: list[list[Row]], footnotes: Footnotes) -> Table:
    columns = [Column("Case", numeric=False)]
    for name in _METRICS.values():
        columns += [Column(f"{name} ms base"), Column(f"{name} ms PR"), Column(f"{name} Δ")]
    cells = []
    for rows in cases:
        cells.append([_name(rows[0], footnotes.marks(rows[0]["notes"]))])
        for row in rows:
            cells[-1] += [_time(row, "base"), _time(row, "pr"), _change(row, footnotes)]
    return Table(columns, cells)


def _chart(document: Document, cases: list[list[Row]]) -> list[Block]:
    rows = sorted((row for row in chain(*cases) if not is_too_wide(row)), key=interest)
    found = [(f"{row['case']} {_METRICS[row['metric']]}", [point]) for row in rows if (point := chartable(row))]
    points, total = dict(found[:_MOST_CHARTED]), sum(known(row["delta"]) for row in document.rows)
    note = f"It shows {len(points)} of {counted(total, 'time')}." if len(points) < total else ""
    return interval_chart(points, [""], document.margin, note)


def _case_facts(cases: list[list[Row]]) -> list[str]:
    return [fact for rows in cases for fact in _facts(rows[0])]


def _bullets(*items: str) -> list[Block]:
    return [Bullets(list(filter(None, items)))] if any(items) else []


def _name(row: Row, marks: str) -> str:
    labels = f"({', '.join(row['labels'])})" if row["labels"] else ""
    return " ".join(filter(None, [row["case"], labels, marks]))


def _time(row: Row, side: str) -> str:
    status = row[f"{side}_status"]
    return duration(row[side]) if status in (None, "ok") else str(status)


def _is_too_noisy(row: Row) -> bool:
    return is_too_wide(row) and is_detailed(row)


def _change(row: Row, footnotes: Footnotes) -> str:
    delta, low, high, verdict = row["delta"], row["low"], row["high"], row["verdict"]
    words = [change(delta, 1)] if known(delta) else []
    said_elsewhere = verdict in _SHOWN_ABOVE or row["pairs_needed"]
    reasons = [f"{verdict}: {row['reason']}"] if row["reason"] and not said_elsewhere else []
    if _is_too_noisy(row):
        bounds = f"{change(delta, 1)}, but anywhere from {interval(low, high)}"
        return f"too noisy {footnotes.marks([bounds, *reasons])}"
    if known(low) and known(high):
        # Rounded up, and about the estimate as it is printed, so that it is never narrower than it is.
        reach = max(high - round(delta, 3), round(delta, 3) - low)
        reach = math.ceil(1000 * reach) / 1000
        misleads = reach >= _WIDEST_SYMMETRIC or (verdict in CHANGED and reach >= abs(round(delta, 3)))
        words += [f"({interval(low, high)})" if misleads else f"±{100 * reach:.1f}"]
    words += [verdict] if verdict != "unresolved" or not words else []
    return " ".join(filter(None, [*words, footnotes.marks(reasons)]))


def _checks(rows: list[Row], has_url: bool) -> Iterator[str]:
    """From one row of each case."""
    rows = [row for row in rows if row["base_status"] == row["pr_status"] == "ok"]
    if not rows:
        return
    span = _span([row[f"{side}_server_launches"] for row in rows for side in _SIDES])
    rounds = " (for a URL, rounds on one launch)" if has_url else ""
    yield f"Launches per side{rounds}: {span}. A positive change is slower."
    said = []
    for key, what in (("same_token_counts", "Token counts"), ("same_text", "Greedy text")):
        if checked := [row[key] for row in rows if row[key] is not None]:
            scope = "" if len(checked) == len(rows) else f" (checked in {len(checked)} of {len(rows)} cases)"
            result = "identical" if all(checked) else f"not identical in {counted(checked.count(False), 'case')}"
            said.append(f"{what}: {result}{scope}.")
    for key, what in (
        ("failed_requests", "Failed requests"),
        ("truncated_requests", "Truncated replies"),
        ("cached_tokens", "Cached prompt tokens a launch"),
    ):
        counts = [row[f"{side}_{key}"] for row in rows for side in _SIDES if row[f"{side}_{key}"] is not None]
        total = max(counts, default=0) if key == "cached_tokens" else sum(counts)
        said.append(f"{what}: {(f'{total:,.0f}' if total else 'none') if counts else 'not reported'}.")
    yield " ".join(said)


def _facts(row: Row) -> Iterator[str]:
    def both(key: str, show: Callable[..., str]) -> str:
        return ", ".join(f"{label} {show(row[f'{side}_{key}'])}" for side, label in _SIDES.items())

    if row["base_acceptance_length"] or row["pr_acceptance_length"]:
        yield (
            f"{row['case']}: acceptance length {both('acceptance_range', _range)}{_moved(row, 'acceptance_length')}; "
            f"step time in ms {both('step_ms', duration)}{_moved(row, 'step_ms')}."
        )
    if _first_token_comes_later(row):
        yield (
            f"{row['case']}: TTFT is that of requests for one token. "
            f"The first token of longer replies came later, in ms: {both('ttft_ms', duration)}."
        )
    if known(row["base_accuracy"]) or known(row["pr_accuracy"]):
        flips = f"; right to wrong {row['answers_lost']}, wrong to right {row['answers_gained']}"
        yield f"{row['case']}: accuracy {both('accuracy', _percent)}{flips if known(row['answers_lost']) else ''}."
    for ref in also_refs([row]):
        reason = row["also"][ref]["reason"]
        yield f"{row['case']}: on {ref}, {also_status(row, ref)}{f': {reason}' if reason else ''}."


def _first_token_comes_later(row: Row) -> bool:
    """From a TTFT row. An engine that works ahead starts the next step before it sends a token."""
    times = [(row[side], row[f"{side}_ttft_ms"]) for side in _SIDES if row.get("first_token_requests")]
    return any(alone and longer and longer > _CLEARLY_LATER * alone for alone, longer in times)


def _link(row: Row) -> str:
    shares = ", ".join(f"{label} {share(row[f'{side}_moe_share'])}" for side, label in _SIDES.items())
    bounds = f" ({interval(row['predicted_low'], row['predicted_high'])})" if known(row["predicted_low"]) else ""
    return (
        f"{row['case']}: MoE's share of a step is {shares}. {row['kernel_case']} predicts a TPOT change of "
        f"{change(row['predicted_delta'], 1)}{bounds}; measured: {change(row['delta'], 1)}."
    )


def _moved(row: Row, key: str) -> str:
    old, new = row[f"base_{key}"], row[f"pr_{key}"]
    return f" ({change(new / old - 1, 1)})" if old and new else ""


def _span(counts: list[int]) -> str:
    return " to ".join(map(str, dict.fromkeys((min(counts), max(counts)))))


def _range(bounds: list[float] | None) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.3f}" for bound in bounds)) if bounds else "none"


def _percentiles(row: Row, prefix: str) -> list[str]:
    times = [duration(row[f"{prefix}{time}{part}_ms"]) for time in _TIMES for part in ("", "_p90", "_p99")]
    return [*times, number(row[f"{prefix}tokens_per_second"])]


def _percentile_part(cells: list[list[str]]) -> Part:
    columns = [Column(title, name) for title in _TIMES.values() for name in ("p50", "p90", "p99")]
    table = Table([Column("Case", numeric=False), *columns, Column("Tokens/s")], cells).without_blank_columns(MISSING)
    return Part("Serving percentiles", Rank.REST, [table] if cells else [], folded=True)


def _tokens(count: float | None) -> str:
    return f"{count:,.1f}".removesuffix(".0") if known(count) else MISSING


def _percent(share: float | None) -> str:
    return f"{share:.1%}" if known(share) else MISSING
