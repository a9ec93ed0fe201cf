"""What differed between two sides, apart from their times. Each finding is a sentence."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from moebench.common import changes
from moebench.results.records import BASE, PR, Environment, Loaded, Outcome, Record

_ENVIRONMENT = {"device": "device", "driver": "driver", "platform": "platform", "torch": "torch", "triton": "Triton"}


def case_differences(base: Sequence[Outcome], pr: Sequence[Outcome]) -> Iterator[str]:
    """From each side's replicates, in order. Only sides that got as far as a call are compared."""
    if not (base and pr and base[0].inputs and pr[0].inputs):
        return
    old, new = base[0], pr[0]
    for label, before, after in (
        ("kernel", old.kernel, new.kernel),
        ("tuned file", old.tuned_file, new.tuned_file),
        ("declares", old.declared, new.declared),
    ):
        if before != after:
            yield f"{label}: {before or 'none'} → {after or 'none'}"
    if changed := [f"{k} {_show(was)} → {_show(now)}" for k, was, now in changes(old.config or {}, new.config or {})]:
        yield f"config: {', '.join(changed)}"
    counts = [sum(launch.count for launch in side.launches) for side in (old, new)]
    if old.launches and new.launches and round(counts[0], 2) != round(counts[1], 2):
        yield f"launches per call: {counts[0]:g} → {counts[1]:g}"
    yield from _autotuner_differences(base, pr)


def _autotuner_differences(base: Sequence[Outcome], pr: Sequence[Outcome]) -> Iterator[str]:
    for kernel in sorted({name for outcome in (*base, *pr) for name in outcome.autotuned}):
        old, new = (sorted({outcome.autotuned.get(kernel, "none") for outcome in side}) for side in (base, pr))
        if old != new:
            yield f"autotuner of {kernel}: {' or '.join(old)} → {' or '.join(new)}"
        elif len(old) > 1:
            yield f"autotuner of {kernel} chose differently from process to process: {' or '.join(old)}"


def drew_unlike_inputs(record: Record) -> bool:
    return len({outcome.inputs for name, outcome in record.sides.items() if name in (BASE, PR) and outcome.inputs}) > 1


def environment_differences(base: Environment | None, pr: Environment | None) -> list[str]:
    labels = _ENVIRONMENT | {"python": "Python"} if base and pr else {}
    if base and pr and base.threads and pr.threads:  # older runs do not say
        labels["threads"] = "threads"
    values = ((label, getattr(base, key), getattr(pr, key)) for key, label in labels.items())
    return [f"{label} {old or 'none'} → {new or 'none'}" for label, old, new in values if old != new]


@dataclass
class CodeSeen:
    """What one side's processes loaded, and how their cases ended."""

    loaded: Loaded | None = None
    statuses: set[str] = field(default_factory=set)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            self.statuses.add(outcome.status)
            if outcome.loaded is not None:
                self.loaded = self.loaded or Loaded()
                self.loaded.files |= outcome.loaded.files
                self.loaded.packages |= outcome.loaded.packages


def changed_files(base: Loaded, pr: Loaded) -> list[str]:
    """Paths whose content differs, then those that one side alone loaded."""
    old, new = ({name.partition(":")[2]: content for name, content in side.files.items()} for side in (base, pr))
    edited = sorted(path for path in old.keys() & new.keys() if old[path] != new[path])
    return edited + sorted(old.keys() ^ new.keys())


def other_copies(changed: Iterable[str], loaded: Loaded) -> list[str]:
    """Those of the changed modules that were loaded from elsewhere, such as an installed copy of their package."""
    elsewhere = [name.partition(":")[2] for name in loaded.files if name.startswith(("installed:", "outside:"))]
    tails = {tuple(path.split("/")[-2:]) for path in elsewhere}  # a module and its package
    unused = (path for path in changed if path.endswith(".py") and f"checkout:{path}" not in loaded.files)
    tails |= {(name.rpartition("/")[2],) for name in loaded.files if name.startswith("outside:")}  # one at the root
    return [path for path in unused if tuple(path.split("/")[-2:]) in tails]


def changed_packages(base: Loaded, pr: Loaded) -> list[str]:
    found = changes(base.packages, pr.packages)
    return sorted(f"{name} {old} → {new}" for name, old, new in found if old and new and name not in _ENVIRONMENT)


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
