"""The sentences around a table: its headline, what must be known to read it, and its method."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moebench.common import counted, some
from moebench.compare.comparison import NOT_MEASURED
from moebench.compare.differences import (
    CodeSeen,
    changed_files,
    changed_packages,
    environment_differences,
    other_copies,
)
from moebench.compare.document import Row
from moebench.results.records import Environment, Rule, SideRecord

NOTHING_LOADED = "Nothing was loaded from the repository: check that the backend key names your kernel."
ON_A_CPU = "Timed on a CPU, eagerly, with seeded inputs and warm caches: these times say nothing about a GPU."
_VERDICTS = ("broke", "slower", "faster", "fixed", "same", "unresolved", "failed", "skipped", "unmatched")
_STATUSES = {"ok": "ok", "wrong": "wrong", "crashed": "crashed", "timeout": "timed out", "skipped": "skipped"}


def run_headline(rows: Sequence[Row]) -> str:
    counts = Counter(row["status"] for row in rows)
    parts = [f"{counts[status]} {word}" for status, word in (*_STATUSES.items(), (None, "not run")) if counts[status]]
    return f"{counted(len(rows), 'case')}: {', '.join(parts)}"


def comparison_headline(rows: Sequence[Row], margin: float) -> str:
    cases = len({row["case"] for row in rows})  # a serving case has two rows
    if rows and all(row.get("reason") == NOT_MEASURED for row in rows):
        return f"{counted(cases, 'case')}: {cases} not run"
    counts = Counter(row["verdict"] for row in rows)
    words = {verdict: verdict for verdict in _VERDICTS} | {"same": f"same within {margin * 100:g}%"}
    parts = ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict])
    if counts["broke"]:
        lead = "Broken"
    elif counts["slower"]:
        lead = "Mixed" if counts["faster"] else "Slower"
    elif counts["faster"] or counts["fixed"]:
        lead = "Faster" if counts["faster"] else "Fixed"
    elif counts["failed"]:
        lead = "Failing"
    elif counts["unresolved"]:
        lead = "Unresolved"
    else:
        lead = "No change" if counts["same"] else "Nothing compared"
    times = f"{len(rows):,} times in " if cases < len(rows) else ""
    return f"{lead}: of {times}{counted(cases, 'case')}, {parts}"


def side_warnings(base: SideRecord, pr: SideRecord) -> Iterator[str]:
    if differences := environment_differences(base.environment, pr.environment):
        yield f"The sides ran on different software or hardware: {'; '.join(differences)}."
    yield from dict.fromkeys([*base.notes, *pr.notes])


def code_findings(base: SideRecord, pr: SideRecord, before: CodeSeen, after: CodeSeen) -> tuple[list[str], list[str]]:
    """Warnings and notes on what each side really loaded."""
    old, new = before.loaded, after.loaded
    if old is None or new is None:
        return [], []
    warnings, notes, files = [], [], changed_files(old, new)
    if packages := changed_packages(old, new):
        warnings.append(f"Installed packages differ: {some(packages)}.")
    for name, loaded in (("base", old), ("PR", new)):
        if live := [file.partition(":")[2] for file in loaded.files if file.startswith("working-tree:")]:
            warnings.append(f"The {name} has no {some(live)} of its own, and used the working tree's.")
    if copies := other_copies(pr.changed_files, new) if base.interpreter == pr.interpreter else None:
        warnings.append(
            f"The PR changes {some(copies)}, but ran a copy from outside the repository. "
            "Install the package from this checkout with pip install -e, or put its folder on PYTHONPATH."
        )
    # After a failure, some of what a side would have loaded is unknown.
    all_ran = (before.statuses | after.statuses) - {"skipped"} == {"ok"}
    same_stack = not (packages or environment_differences(base.environment, pr.environment))
    # Other interpreters' packages and the headers of code that is compiled on the fly are not hashed.
    same_setup = (base.interpreter, base.native, base.settings) == (pr.interpreter, pr.native, pr.settings)
    if files:
        notes.append(f"Loaded files that differ between the sides: {some(files)}.")
    elif all_ran and same_stack and same_setup:
        warnings.append(_identical(base, pr, len(new.files), any(file.startswith("checkout:") for file in new.files)))
    if base.native != pr.native:
        notes.append("The sides' native sources differ.")
    return warnings, notes


def _identical(base: SideRecord, pr: SideRecord, files: int, from_checkout: bool) -> str:
    text = "Both sides ran identical code"
    text += f": all loaded modules, binaries and configs ({files}) have the same hashes." if files else "."
    if variables := sorted(key for key in base.env | pr.env if base.env.get(key) != pr.env.get(key)):
        return f"{text} Their environment differs: {some(variables)}."
    if base.tree == pr.tree:
        return text
    return f"{text} {'No changed file was seen to load.' if from_checkout else NOTHING_LOADED}"


def condition_warnings(rows: Sequence[Row]) -> Iterator[str]:
    if shared := sum("another process was using the GPU" in row["notes"] for row in rows):
        yield f"Another process was using the GPU during {counted(shared, 'case')}; those times may be too high."


def method_notes(rows: Sequence[Row], environment: Environment | None) -> Iterator[str]:
    if environment is None or not rows:
        return
    if not environment.gpu:
        yield ON_A_CPU
        return
    modes = {row.get("timing") for row in rows}
    how = (
        "in a CUDA graph" if "eager" not in modes else "eagerly, host time included" if len(modes) == 1 else "as marked"
    )
    blocks = [row.get("scope") == "block" for row in rows]
    span = "hidden states to hidden states" if all(blocks) else "expert ids to summed output"
    span += " (with scope=block, the whole block)" * (any(blocks) and not all(blocks))
    yield (
        f"Times are per call, from {span}, {how}, over several routing draws with weights cold in "
        "the cache. Weights are seeded unless the model is a checkpoint. Every timed case matched an fp32 reference."
    )


def kernel_rule_note(rule: Rule) -> str:
    looks = f"{', '.join(map(str, rule.looks))} pairs"
    if rule.early:
        looks += f", and from {min(rule.early.pairs)} on for a change of {rule.early.least_change:.0%} or more"
    return (
        f"Each replicate is a fresh pair of processes taking turns (ABBA). Intervals hold for the whole table at "
        f"{100 * (1 - rule.alpha):g}%, with looks at {looks}. A change must exceed the margin of "
        f"{rule.margin * 100:g}%; 'same' means that the whole interval lies inside it."
    )


def serving_rule_note(rule: Rule, own_looks: Sequence[tuple[int, ...] | None]) -> str:
    """`own_looks` are those of each serving case, where they are not the rule's."""
    plans = (
        f"{looks[0]} {'was' if looks == (1,) else 'were'} planned"
        if len(looks) == 1
        else f"they stop at {', '.join(map(str, looks[:-1]))} or {looks[-1]} pairs, once settled"
        for looks in dict.fromkeys(own or rule.looks for own in own_looks)
    )
    return (
        f"A serving replicate is one launch of each side's server, in alternating order; {', or '.join(plans)}. "
        f"Intervals hold for the whole table at {100 * (1 - rule.alpha):g}%. A change must exceed the margin "
        f"of {rule.margin * 100:g}%; 'same' means that the whole interval lies inside it."
    )
