"""Matches the cases of results that were made apart: stored runs, or other tools' files. Each is one replicate."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any

from moebench.common import grouped
from moebench.compare.comparison import Method
from moebench.compare.document import Document
from moebench.compare.imported import LENGTHS, SAME_LENGTH, Differences, Placed, case_names
from moebench.compare.launches import Launches
from moebench.compare.matching import KINDS, Match, Matches
from moebench.compare.measured import Measured
from moebench.results.importers import ResultFile
from moebench.results.importers.base import Imported
from moebench.results.importers.settings import Settings
from moebench.results.records import BASE, ONLY, PR, Rule, SideRecord, depends_on_cpu
from moebench.results.serving import Summary
from moebench.results.store import Run
from moebench.specs import Keys, identity

NOT_INTERLEAVED = (
    "These runs were not interleaved, so anything that changed on the machine between them counts as a difference. "
    "Measuring with moebench ab rules that out."
)
_COMPARED_KEYS = ("backend", "format", "model")  # a kernel case that keeps its name may change these
_WORKLOAD = (
    *("input_tokens", "output_tokens", "system_tokens", "image", "data"),
    *("fewest_input_tokens", "fewest_output_tokens", "temperature", "ignore_eos", "concurrency", "request_rate"),
)
# Older runs lack these, and the hash of a run's kernel files tells more than its commit does.
_NOT_SOFTWARE: dict[str, Any] = {"commit": True, "commit_date": True, "dirty": True, "environment": {"threads"}}
Results = Run | ResultFile


@dataclass(frozen=True)
class StoredCase:
    """One case of one run or file."""

    name: str
    kind: str
    keys: Keys
    read: Callable[[], Measured]
    result: Imported | None = None  # of another tool


def separate(base: Sequence[Results], pr: Sequence[Results], margin: float, command: str) -> Matches:
    sources, runs = (base, pr), [[each for each in side if isinstance(each, Run)] for side in (base, pr)]
    entries = _renamed([[list(cases_of(each)) for each in side] for side in sources], _tools([*base, *pr]))
    kernel_runs = [sum(any(entry.kind == "kernel" for entry in own) for own in side) for side in entries]
    old, new = (_by_case(side, with_kernels=all(kernel_runs)) for side in entries)
    rows = sum(len(KINDS.get(kind, Measured).metrics) for kind, _ in old.keys() & new.keys())
    obstacle = next(_obstacles([*base, *pr], [*entries[0], *entries[1]], runs), None)
    method = Method(
        Rule(margin=margin, looks=(1,), rows=max(1, rows)), False, obstacle, (kernel_runs[0], kernel_runs[1])
    )
    shared = [(old[case][0].keys, new[case][0].keys) for case in old if case in new and case[0] == "kernel"]
    changed = [key for key in _COMPARED_KEYS if any(one.get(key) != other.get(key) for one, other in shared)]
    named = zip((BASE, PR), runs, (old, new), strict=True)
    sides = [_side(name, own[0], cases, changed) for name, own, cases in named if own]
    warnings = [NOT_INTERLEAVED, *([f"No time gets a verdict: {obstacle}."] if obstacle else [])]
    if (versions := sorted({run.header.moebench for side in runs for run in side}))[1:]:
        warnings.append(f"The runs were made by moebench {' and '.join(versions)}, whose timing may differ.")
    if any(kernel_runs) and not all(kernel_runs):
        warnings.append(f"Only the {'base' if kernel_runs[0] else 'PR'} has kernel cases, so they are left out.")
    environment = sides[0].environment if all(kernel_runs) else None
    counts = [f"{len(side)} of {' and '.join(_tools(side))}" for side in sources]
    notes = {
        "kernel": f"Each run is one replicate: {kernel_runs[0]} for the base and {kernel_runs[1]} for the PR. "
        f"Intervals hold for the whole table at {100 * (1 - method.rule.alpha):g}%.",
        "serving": f"Each run or file is taken for a launch of its own: {counts[0]} for the base, and {counts[1]} for "
        "the PR. Several from one launch would make the intervals too narrow.",
    }
    match = _match_files if len(_tools([*base, *pr])) == 1 and not any(runs) else _match
    cpus = sorted({run.header.cpu for side in runs for run in side if run.header.cpu})
    on_other_cpus = replace(method, obstacle=obstacle or f"the runs come from different CPUs ({', '.join(cpus)})")

    def method_of(case: tuple[str, str]) -> Method:
        entries = [*old.get(case, []), *new.get(case, [])]
        return on_other_cpus if cpus[1:] and any(depends_on_cpu(e.kind, e.keys) for e in entries) else method

    each = (match(*case, old.get(case, []), new.get(case, []), method_of(case)) for case in old | new)
    return Matches(each, Document(True, "", [], sides, environment, None, warnings, [], command, margin), notes, False)


def cases_of(results: Results) -> Iterator[StoredCase]:
    if isinstance(results, ResultFile):
        for name, result in results.results.items():
            yield StoredCase(name, "serving", {}, partial(Launches.imported, result), result)
        return

    def read(kind: str, name: str, keys: Keys) -> Measured:
        return KINDS.get(kind, Measured).stored(keys, results.records.get(name, []), ONLY)

    for case in results.header.cases:
        yield StoredCase(case.name, case.kind, case.sides[ONLY], partial(read, case.kind, case.name, case.sides[ONLY]))


def _tools(sources: Sequence[Results]) -> list[str]:
    return list(dict.fromkeys(each.tool if isinstance(each, ResultFile) else "moebench" for each in sources))


def _renamed(sides: list[list[list[StoredCase]]], tools: list[str]) -> list[list[list[StoredCase]]]:
    """Gives one name to cases that can only mean each other."""
    served = [
        Placed(side, file, entry.name, _as_asked(entry, one_tool=len(tools) == 1))
        for side, files in enumerate(sides)
        for file, own in enumerate(files)
        for entry in own
        if entry.kind == "serving" and tools != ["moebench"]
    ]
    names = case_names(served)
    old, new = ({e.keys.get("backend") for own in side for e in own if e.kind == "kernel"} for side in sides)

    def rename(entry: StoredCase, side: int, file: int) -> StoredCase:
        if entry.kind == "kernel" and len(old) == len(new) == 1 and old != new:  # the backend is what is compared
            return replace(entry, name=f" {entry.name} ".replace(f" {entry.keys.get('backend')} ", " ").strip())
        return replace(entry, name=names[side, file, entry.name]) if names and entry.kind == "serving" else entry

    return [
        [[rename(e, side, file) for e in own] for file, own in enumerate(files)] for side, files in enumerate(sides)
    ]


def _as_asked(entry: StoredCase, one_tool: bool) -> Imported:
    """Different tools share only a model, a load and lengths."""
    if entry.result:
        return entry.result if one_tool else replace(entry.result, settings=Settings())
    keys = entry.keys
    inputs, outputs = (keys[key] if isinstance(keys.get(key), int) else None for key in LENGTHS)
    summary = Summary(input_tokens=inputs, output_tokens=outputs)
    own = Settings(setup={"case": entry.name})  # two cases of a run are never repeats of one
    return Imported(summary, keys.get("model"), keys.get("concurrency"), keys.get("request_rate"), own)


def _by_case(side: list[list[StoredCase]], with_kernels: bool) -> dict[tuple[str, str], list[StoredCase]]:
    return grouped((e for own in side for e in own if with_kernels or e.kind != "kernel"), lambda e: (e.kind, e.name))


def _side(name: str, first: Run, cases: dict[tuple[str, str], list[StoredCase]], changed: list[str]) -> SideRecord:
    """With the values of the kernel keys that differ between the sides."""
    keys = [own[0].keys for (kind, _), own in cases.items() if kind == "kernel"]
    settings = {key: ", ".join(dict.fromkeys(str(own.get(key)) for own in keys)) for key in changed}
    return first.header.sides[0].model_copy(update={"name": name, "settings": settings})


def _obstacles(every: list[Results], entries: list[list[StoredCase]], runs: list[list[Run]]) -> Iterator[str]:
    if len(_tools(every)) > 1:
        yield "the results come from different tools"
    served = ([entry.read() for entry in own if entry.kind == "serving"] for own in entries)
    numbers = [repr(found) for own in served if any(found := [getattr(case, "launches", None) for case in own])]
    if len(set(numbers)) < len(numbers):
        yield "a result appears twice"
    if len({run.header.environment.device for side in runs for run in side if run.header.environment}) > 1:
        yield "the runs come from different devices"
    on_cpu = [run for side in runs for run in side if run.header.is_on_cpu]
    if len({run.header.environment.threads for run in on_cpu if run.header.environment} - {None}) > 1:
        yield "the runs computed with different numbers of threads"
    if len({frozenset(_hosts(run)) for run in on_cpu} - {frozenset()}) > 1:
        yield "the runs were timed on the CPUs of different hosts"
    if any(len({run.header.sides[0].model_dump_json(exclude=_NOT_SOFTWARE) for run in side}) > 1 for side in runs):
        yield "the runs of one side differ in code or software"
    for one, other in combinations([*runs[0], *runs[1]], 2):  # each look ends at the first case that differs
        if list(one.records) == list(other.records) and all(one.records[c] == other.records[c] for c in one.records):
            yield "a run appears twice"


def _hosts(run: Run) -> set[str]:
    """Of the first case alone, which spares reading a large run twice."""
    return {record.card for record in next(iter(run.records.values()), []) if record.card}


def _match_files(kind: str, name: str, old: list[StoredCase], new: list[StoredCase], method: Method) -> Match:
    """Of one tool, so every setting can be compared."""
    base, pr = (KINDS[kind].pooled([entry.read() for entry in side]) for side in (old, new))
    found = Differences.of(*([entry.result for entry in side if entry.result] for side in (old, new)))
    return Match(
        name, kind, base, pr, replace(method, obstacle=found.obstacle or method.obstacle), {}, None, found.texts
    )


def _match(kind: str, name: str, old: list[StoredCase], new: list[StoredCase], method: Method) -> Match:
    parts = [[entry.read() for entry in side] for side in (old, new)]
    base, pr = (KINDS.get(kind, Measured).pooled(side) for side in parts)
    conflict = any(_setup(kind, part) != _setup(kind, side[0]) for side in parts for part in side[1:])
    differ = base.keys and pr.keys and base.keys != pr.keys
    before, after = (_setup(kind, base), _setup(kind, pr)) if differ else ({}, {})
    changed = [key for key in base.keys or () if key in (pr.keys or ()) and before.get(key) != after.get(key)]
    if kind != "serving":
        unlike = sorted(set(changed) - set(_COMPARED_KEYS))
        what = f"its {', '.join(unlike)} changed" if unlike else "the runs of one side define it differently"
        texts = [f"{key}: {base.key(key)} → {pr.key(key)}" for key in _COMPARED_KEYS if key in changed]
        return Match(name, kind, base, pr, method, {}, what if unlike or conflict else None, texts)
    first, *others = (*parts[0], *parts[1])
    obstacle = method.obstacle or ("the results of one side differ in their settings" if conflict else None)
    if unlike := sorted({key for other in others for key in _unlike_workloads(first, other)}):
        obstacle = f"not the same workload: {', '.join(unlike)} differed"
    named = (key for key in changed if key != "model" or (base.key(key) and pr.key(key)))  # some tools name no model
    texts = [f"{key} ({_shown(base.key(key))} → {_shown(pr.key(key))})" for key in named if key not in _WORKLOAD]
    return Match(name, kind, base, pr, replace(method, obstacle=obstacle), {}, None, texts)


def _setup(kind: str, case: Measured) -> Keys:
    """Another launch of a running server may well have another URL."""
    return identity(kind, case.keys or {}) | ({"server": None} if isinstance(case, Launches) and case.is_url else {})


def _shown(value: object) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _unlike_workloads(one: Measured, other: Measured) -> Iterator[str]:
    assert isinstance(one, Launches) and isinstance(other, Launches)
    shared = (one.keys or {}).keys() & (other.keys or {}).keys()
    yield from (key for key in _WORKLOAD if key in shared and one.key(key) != other.key(key))
    for key in set(LENGTHS) - shared:
        if (old := one.mean(key)) and (new := other.mean(key)) and abs(new / old - 1) > SAME_LENGTH:
            yield key
