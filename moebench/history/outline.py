"""What a history says, as the blocks of a report: regressions first."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moebench.common import counted, grouped, some
from moebench.history.levels import EARLIER_ALPHA, NEWEST_ALPHA
from moebench.history.runs import Row
from moebench.history.timeline import IMPROVEMENTS, REGRESSIONS, Finding, History
from moebench.report.blocks import Block, Bullets, Code, Column, Part, Rank, Table
from moebench.report.text import MISSING, change, duration, interval

UNITS = {"time_us": "µs", "ttft_ms": "ms", "tpot_ms": "ms"}
_METRICS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
_VERDICTS = ("broke", "slower", "failed", "fixed", "faster", "unresolved", "same", "unmatched", "skipped")


def headline(history: History) -> str:
    head, counts = history.revisions[-1], Counter(finding.verdict for finding in history.newest)
    tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _VERDICTS if counts[verdict])
    earlier = [c for c in history.changes if c.verdict in REGRESSIONS and not c.point.revision.is_newest]
    before = f" Before it: {counted(len(earlier), 'regression')}." if len(history.revisions) > 1 else ""
    newest, later = f"The newest {'commit' if head.commit else 'run'}", [commit[:10] for commit in history.unjudged]
    if later:
        newest = f"No run of {some(later)} can be read, so the latest code has no verdict. {newest} before it"
    return f"{newest}, {head.label}: {tally}.{before}"


def row_names(history: History) -> dict[Row, str]:
    """With the device if there are several, and a number if a case's keys changed."""
    several, names, uses = len({track.row.device for track in history.tracks}) > 1, {}, Counter[str]()
    for row in (track.row for track in history.tracks):
        name = " ".join(filter(None, [row.case, _METRICS.get(row.metric), f"on {row.device}" * several]))
        uses[name] += 1
        names[row] = f"{name} ({uses[name]})" if uses[name] > 1 else name
    return names


def warnings(history: History) -> Iterator[str]:
    yield from (f"{each.run} is left out. {each.reason}" for each in history.left_out)
    for run in (run for run in history.runs if run.unmeasured):
        yield f"{run.name} is unfinished: it has no record of {counted(run.unmeasured, 'case')}."
    alike = grouped(history.tracks, lambda track: track.row[:3])
    if redefined := list(dict.fromkeys(case for (case, *_), own in alike.items() if len(own) > 1)):
        yield f"These cases kept their name but not their keys, so each set of keys is judged apart: {some(redefined)}."
    for old, new in history.across_branches:
        yield (
            f"git does not find {old.label} among the ancestors of {new.label}, so that change may be a difference "
            "between two branches."
        )


def outline(history: History) -> list[Part]:
    names, changes, doubts = row_names(history), history.changes, list(warnings(history))
    newest = sorted(history.newest, key=lambda finding: _VERDICTS.index(finding.verdict))
    parts = [
        Part("Runs", Rank.CONTEXT, [Bullets(list(_context(history)))], titled=False),
        Part("Warnings", Rank.WARNINGS, [Bullets(doubts, warning=True)] if doubts else [], titled=False),
        Part("Regressions", Rank.FAILURES, _by_commit([c for c in changes if c.verdict in REGRESSIONS], names)),
        Part("Improvements", Rank.RESULTS, _by_commit([c for c in changes if c.verdict in IMPROVEMENTS], names)),
        Part("Spikes: one commit, and then the level came back", Rank.REST, _spikes(history, names), folded=True),
        Part("Every case at the newest commit", Rank.REST, [_table(newest, names)], folded=True),
        Part("Method", Rank.NOTES, [Bullets(_method(history.margin))]),
    ]
    return [part for part in parts if part.blocks]


def _context(history: History) -> Iterator[str]:
    first, last = (f"{pick(each.date for each in history.revisions):%Y-%m-%d}" for pick in (min, max))
    commits = len({run.commit for run in history.runs} - {None})
    devices = some(list(dict.fromkeys(track.row.device for track in history.tracks)))
    of_commits = f" of {counted(commits, 'commit')}" if commits else ""
    yield f"{counted(len(history.runs), 'run')}{of_commits}, from {first} to {last}, on {devices}."
    if undated := sum(not run.commit for run in history.runs):
        yield f"Placed by date, for lack of a commit: {counted(undated, 'run')}."
    if dirty := sum(run.dirty for run in history.runs):
        yield f"Marked +dirty, for uncommitted changes: {counted(dirty, 'run')}. Each follows its commit."
    if behind := grouped((track for track in history.tracks if not track.newest), lambda track: track.row.device):
        counts = (f"{counted(len({each.row.case for each in own}), 'case')} on {name}" for name, own in behind.items())
        yield f"Not measured at the newest commit, so without a verdict there: {', '.join(counts)}."


def _by_commit(findings: list[Finding], names: dict[Row, str]) -> list[Block]:
    """The newest first."""
    blocks: list[Block] = []
    ends = grouped(findings, lambda finding: (finding.point.revision, finding.previous and finding.previous.revision))
    for (revision, previous), own in reversed(ends.items()):
        day = f" on {revision.date:%Y-%m-%d}" if revision.commit else ""
        blocks.append(_table(own, names, f"{revision.label}{day}, after {previous.label if previous else MISSING}"))
        notes = [f"{names[each.row]}: {each.point.reason}" for each in own if each.verdict == "broke"]
        if differences := dict.fromkeys(text for each in own for text in each.differences):
            notes.append(f"The machine changed too: {', '.join(differences)}.")
        blocks += [Bullets(notes)] if notes else []
        if commands := dict.fromkeys(filter(None, (each.command for each in own))):
            blocks.append(Code("\n".join(commands)))
    return blocks


def _spikes(history: History, names: dict[Row, str]) -> list[Block]:
    by_revision = grouped(history.spikes, lambda spike: spike.point.revision)
    newest_first = sorted(by_revision, key=lambda revision: -revision.place)
    return [_table(by_revision[each], names, f"A spike at {each.label}") for each in newest_first]


def _table(findings: Sequence[Finding], names: dict[Row, str], caption: str = "") -> Table:
    numbers = map(Column, ("Before", "After", "Change", "Interval"))
    columns = [Column("Case", numeric=False), *numbers, Column("Verdict", numeric=False, status=True)]
    rows = [[names[finding.row], *_numbers(finding), finding.verdict] for finding in findings]
    return Table(columns, rows, caption).without_blank_columns(MISSING)


def _numbers(finding: Finding) -> list[str]:
    unit, found = UNITS[finding.row.metric], finding.change
    times = [f"{duration(time)} {unit}" if time else MISSING for time in (finding.before, finding.after)]
    return [*times, change(found.delta if found else None), interval(*(found and found.bounds) or (None, None))]


def _method(margin: float) -> list[str]:
    return [
        "Before and After are levels: geometric means over the runs between two changes. A change is listed if it is "
        f"larger than {100 * margin:g}% and than the scatter of its case's runs explains.",
        f"With normal noise, at most about {NEWEST_ALPHA + EARLIER_ALPHA:.0%} of histories show a false change.",
        "These runs were not interleaved, so a change in the machine looks like one in the code. "
        "The moebench ab command below a change tells them apart.",
    ]
