"""What differed between two sides, apart from their times. Each finding is a sentence."""

import json
from collections.abc import Iterable, Iterator, Sequence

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
    configs = old.config or {}, new.config or {}
    keys = configs[0] | configs[1] if configs[0] != configs[1] else {}
    if changed := [key for key in keys if configs[0].get(key) != configs[1].get(key)]:
        yield "config: " + ", ".join(f"{k} {_show(configs[0].get(k))} → {_show(configs[1].get(k))}" for k in changed)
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
    values = ((label, getattr(base, key), getattr(pr, key)) for key, label in labels.items())
    return [f"{label} {old or 'none'} → {new or 'none'}" for label, old, new in values if old != new]


def all_loaded(side_outcomes: Iterable[Outcome]) -> Loaded | None:
    reports = [outcome.loaded for outcome in side_outcomes if outcome.loaded is not None]
    files = {name: content for report in reports for name, content in report.files.items()}
    packages = {name: version for report in reports for name, version in report.packages.items()}
    return Loaded(files=files, packages=packages) if reports else None


def changed_files(base: Loaded, pr: Loaded) -> list[str]:
    """Paths whose content differs, then those that one side alone loaded."""
    old, new = ({name.partition(":")[2]: content for name, content in side.files.items()} for side in (base, pr))
    edited = sorted(path for path in old.keys() & new.keys() if old[path] != new[path])
    return edited + sorted(old.keys() ^ new.keys())


def changed_packages(base: Loaded, pr: Loaded) -> list[str]:
    shared = sorted((base.packages.keys() & pr.packages.keys()) - _ENVIRONMENT.keys())
    return [
        f"{name} {base.packages[name]} → {pr.packages[name]}"
        for name in shared
        if base.packages[name] != pr.packages[name]
    ]


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
