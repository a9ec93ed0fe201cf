"""The sentences around a serving table."""

from collections.abc import Iterator, Sequence

from moebench.common import counted, grouped
from moebench.compare.document import Row
from moebench.compare.launches import Launches
from moebench.compare.matching import Match, sides_of
from moebench.results.records import SideRecord

DEFINITIONS = (
    "TTFT runs from sending a request to its first text. TPOT is the time from there to the end of the reply, over "
    "the server's count of its tokens less one. Each is the median over a launch's requests."
)
RUNNING_SERVERS = (
    "A running server (URL) is one launch, however often it is asked, so these intervals cannot show launch noise: "
    "two launches of one build can differ by more than they say. Let moebench start the servers to cover that."
)
_PARTS = {"ttft_ms": "prompt", "tpot_ms": "step"}


def host_bound_changes(rows: Sequence[Row], details: Sequence[Row]) -> Iterator[str]:
    """For the headline. Where a time waits for the host, GPU time carries the answer, and the row may not show it."""
    on_gpu = {(detail["case"], detail["metric"]): detail["verdict"] for detail in details}
    changed: dict[str, set[str]] = {"slower": set(), "faster": set()}
    for row in rows:
        part = _PARTS.get(row["metric"])
        verdict = on_gpu.get((row["case"], f"gpu_{part}_ms"))
        if verdict in changed and verdict != row["verdict"] and row[f"{part}_waits_for_host"]:
            changed[verdict].add(row["case"])
    for verdict, cases in changed.items():
        if cases:
            waits = "waits" if len(cases) == 1 else "wait"
            yield f"GPU time is {verdict} in {counted(len(cases), 'case')} that {waits} for the host"


def first_token_notes(rows: Sequence[Row]) -> Iterator[str]:
    if any(row["first_token_requests"] for row in rows):
        yield (
            "Where requests go one at a time, the table's TTFT is instead the mean over further requests for one "
            "token, without the fastest and the slowest tenth."
        )


def row_warnings(rows: Sequence[Row]) -> Iterator[str]:
    found = dict.fromkeys((text, row["case"]) for row in rows for text in row["warnings"])
    for text, ((_, first), *others) in grouped(found, lambda pair: pair[0]).items():
        yield f"{first}{f' and {len(others)} more' if others else ''}: {text}."


def code_warnings(base: SideRecord, pr: SideRecord, matches: Sequence[Match]) -> Iterator[str]:
    started = [(old, new) for old, new in map(sides_of, matches) if old.served and new.served and old.served[0].program]
    if not started or base.settings != pr.settings or base.env != pr.env:
        return
    if any(old.served[0].program_id != new.served[0].program_id for old, new in started):
        return
    servers = {str(old.served[0].program): str(old.key("server")) for old, _ in started}
    programs = {program for program, server in servers.items() if "{port}" not in server and server != "builtin"}
    if set(servers.values()) == {"builtin"}:
        if base.native == pr.native:  # headers of code that is compiled on the fly are not hashed
            yield "Both sides' servers ran identical code: the built-in server loaded the same kernel files."
    elif base.tree == pr.tree:
        yield "Both sides ran identical code: their servers were started from the same files."
    elif foreign := sorted(program for program in programs if not program.startswith("checkout:")):
        yield f"Both sides ran identical code: the server ({', '.join(foreign)}) is not from the repository."


def origins(matches: Sequence[Match]) -> Iterator[str]:
    def programs(side: Launches) -> Iterator[str]:
        for program in filter(None, (served.program for served in side.served)):
            yield "moebench itself" if side.key("server") == "builtin" else program

    old, new = (
        ", ".join(sorted({name for match in matches for name in programs(sides_of(match)[index])})) for index in (0, 1)
    )
    if old and old == new:
        yield f"Each side's server was started from {old}."
    elif old and new:
        yield f"The base's server was started from {old}, and the PR's from {new}."
