"""Names the cases of a command, and pairs them across its sides."""

import os
import unicodedata
from collections.abc import Mapping, Sequence

from moebench.errors import InputError
from moebench.privacy import scrub_paths
from moebench.scenario.case import Case, SideCase
from moebench.scenario.source import Scenario
from moebench.scenario.sweep import Point, Values, canonical_key, expand, keys_in_use


def plan_cases(
    scenarios: Sequence[Scenario], defaults: Values, overrides: Values, sides: Mapping[str, Values], gpu: bool
) -> list[Case]:
    """`sides` maps each side to its own overrides."""
    per_side = {canonical_key(key) for values in sides.values() for key in values}
    planned: dict[str, dict[str, SideCase]] = {}
    for side, own in sides.items():
        in_use = {key for scenario in scenarios for key in keys_in_use(scenario.root, [overrides, own])}
        for scenario in scenarios:
            for point in expand(scenario.root, defaults, [overrides, own], gpu, in_use):
                if clash := sorted(per_side & point.swept.keys()):
                    raise InputError(
                        f"{point.where}: '{clash[0]}' is set per side, but the {side} side sweeps it. "
                        f"Give each side one value, or add --set {clash[0]}=VALUE."
                    )
                name = _name(point, per_side)
                if _identity(planned.setdefault(name, {}).setdefault(side, point.case)) != _identity(point.case):
                    raise InputError(f"{point.where}: two different cases are called '{name}'. Give each a name.")
    return [Case(name, cases) for name, cases in planned.items()]


def _identity(case: SideCase) -> tuple[object, ...]:
    """Two scenarios may each have a kernel file or a checkpoint of one name."""
    source = str(case.spec.backend).rpartition(":")[0]
    file = case.folders["backend"] / source if source.endswith(".py") else None
    found = file and os.path.isfile(file)  # noqa: PTH113 - pathlib raises on a name that is too long
    return case.spec, case.checkpoint, file.resolve() if file and found else None


def _name(point: Point, per_side: set[str]) -> str:
    """Unnamed cases spell out every key, swept or not, so that a case has one name in every run."""
    labels = point.case.labels
    if point.name is None:
        words = [label for key, label in labels.items() if key not in per_side and _shared(key, point, per_side)]
    else:
        words = [point.name, *(labels.get(key, f"{key}={value}") for key, value in point.swept.items())]
    return unicodedata.normalize("NFC", scrub_paths(" ".join(words))) or point.case.spec.kind


def _shared(key: str, point: Point, per_side: set[str]) -> bool:
    """A model set per side brings its own sizes and format, so only swept keys still name the case."""
    return "model" not in per_side or key in point.swept
