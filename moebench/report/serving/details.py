"""What stands below the serving table: how it was measured, the details, and the kernels that changed."""

from collections.abc import Container, Iterator

from moebench.common import counted, grouped
from moebench.compare.document import Document, Row
from moebench.report.blocks import Block, Bullets, Column, Paragraph, Part, Rank, Table
from moebench.report.cases import tally
from moebench.report.kernel.launches import short_names
from moebench.report.text import change, duration, interval, known, number, share

MOST_KERNELS = 8  # of a case
_WIDEST = 0.2  # from one end of an interval to the other
_TITLES = {
    "tokens_per_second": "Tokens/s",
    "step_ms": "Step ms",
    "gpu_step_ms": "GPU ms a step",
    "gpu_prompt_ms": "GPU ms for the prompt",
}
_SHARING = {
    "together": "were alive together and took turns",
    "sleeping": "did not fit together, so they took turns by sleeping and waking",
    "alone": "ran one at a time, so drift on the machine adds to their noise",
}
_CHANGES = ("slower", "faster", "appeared", "gone")
_COLUMNS = [*map(Column, ("Base", "PR", "Change", "Interval")), Column("Verdict", numeric=False, status=True)]
_REPLACED = "(replaced, in all)"
_NET = " The last row compares the kernels that only the base has with those that only the PR has."
_OVERLAP = "Where kernels overlap, that time counts for the one that began first. So a change can move its neighbours."
_OWN_ERROR = "These intervals hold together at 95%, apart from the table's."


def is_too_wide(row: Row) -> bool:
    """Such an interval rules out no change that anybody expects of a PR."""
    return row["verdict"] == "unresolved" and known(row["low"]) and row["high"] - row["low"] > _WIDEST


def is_detailed(row: Row) -> bool:
    """A run from before launches shared the GPU is printed as it was then."""
    return bool(row.get("sharing")) or row.get("server") is None


def _launched(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["base_status"] == row["pr_status"] == "ok" and row.get("sharing")]


def method_facts(rows: list[Row]) -> Iterator[str]:
    """From one row of each case."""
    rows = _launched(rows)
    for sharing, own in grouped(((way, row) for row in rows for way in row["sharing"]), lambda pair: pair[0]).items():
        if sharing in _SHARING:
            cases = "" if len(own) == len(rows) else f" of {', '.join(row['case'] for _, row in own)}"
            most = f", up to {max(row['most_alive'] for _, row in own)} at once" if sharing == "together" else ""
            some = "Some" if any(len(row["sharing"]) > 1 for _, row in own) else "The"
            yield f"{some} servers{cases} {_SHARING[sharing]}{most}."
    if hosts := dict.fromkeys(row["host"] for row in rows if row["host"]):
        yield f"Host: {'; '.join(hosts)}."
    for row in rows:
        if row["base_gpu_bytes"] and row["pr_gpu_bytes"]:
            base, pr = (number(row[f"{side}_gpu_bytes"] / 2**30, 4) for side in ("base", "pr"))
            yield f"{row['case']}: a server holds {base} GiB of GPU memory on the base, and {pr} GiB on the PR."


def host_waits(rows: list[Row], details: list[Row]) -> Iterator[str]:
    """From one row of each case. Such a case's times hardly move with its kernels."""
    answers = {(detail["case"], detail["metric"]): detail for detail in details if known(detail["low"])}
    for row in _launched(rows):
        for key, what, time in (("step", "decoding", "a step"), ("prompt", "TTFT", "it")):
            if row[f"{key}_waits_for_host"]:
                busy = share(row[f"base_gpu_{key}_share"])
                answer = answers.get((row["case"], f"gpu_{key}_ms"))
                yield (
                    f"{row['case']}: {what} waits for the host, as kernels run for {busy} of {time}. "
                    f"Its GPU time carries the answer{f': {_in_words(answer)}' if answer else ''}."
                )


def _in_words(detail: Row) -> str:
    return f"{change(detail['delta'])} ({interval(detail['low'], detail['high'])}), {detail['verdict']}"


def detail_parts(document: Document, terminal: bool) -> list[Part]:
    """On a page they are folded, so their titles count what changed."""
    cases = {row["case"] for row in document.rows if is_detailed(row)}
    details = [detail for detail in document.details if detail["case"] in cases]
    summaries = [[d["case"], _TITLES[d["metric"]], *_cells(d)] for d in details if d["metric"] in _TITLES]
    table = Table([Column("Case", numeric=False), Column("Of", numeric=False), *_COLUMNS], summaries)
    kernels = grouped((detail for detail in details if detail["metric"] == "kernel_us"), lambda detail: detail["case"])
    net = {detail["case"]: detail for detail in details if detail["metric"] == "replaced_us"}
    changed = [block for case, own in kernels.items() for block in _kernel_blocks(case, own, net.get(case))]

    def part(title: str, metrics: Container[str], blocks: list[Block]) -> Part:
        moved = tally(detail for detail in details if detail["metric"] in metrics and detail["verdict"] in _CHANGES)
        return Part(f"{title}: {moved}" if moved and not terminal else title, Rank.RESULTS, blocks, folded=True)

    return [
        part("Throughput, steps and GPU time", _TITLES, [table, Paragraph(_OWN_ERROR)] if summaries else []),
        part("Kernels of a decoding step", ["kernel_us"], changed + [Paragraph(_OVERLAP)] * bool(changed)),
    ]


def _kernel_blocks(case: str, details: list[Row], net: Row | None) -> list[Block]:
    changed = sorted((d for d in details if d["verdict"] in _CHANGES), key=lambda detail: -abs(detail["share"]))
    open_count = sum(detail["verdict"] == "unresolved" for detail in details)
    kernels = counted(len(details), "kernel")
    counts = f"Of {kernels}, {len(changed)} changed, appeared or went, and {open_count} are unresolved."
    if not (changed or net):
        return [Bullets([f"{case}: {counts}"])]
    short = short_names(detail["name"] for detail in changed)
    cells = [[short[d["name"]], *_cells(d), change(d["share"])] for d in changed[:MOST_KERNELS]]
    cells += [[_REPLACED, *_cells(net), change(net["share"])]] if net else []
    columns = [Column("Kernel, µs a step", numeric=False, code=True), *_COLUMNS, Column("Change in TPOT")]
    more = f" The {MOST_KERNELS} that matter most are shown." if len(changed) > MOST_KERNELS else ""
    return [Table(columns, cells, case), Paragraph(counts + more + _NET * bool(net))]


def _cells(detail: Row) -> list[str]:
    bounds = "too noisy" if is_too_wide(detail) else interval(detail["low"], detail["high"])
    return [duration(detail["base"]), duration(detail["pr"]), change(detail["delta"]), bounds, detail["verdict"]]
