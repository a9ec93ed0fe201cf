"""What one search covers: a layer, a format and a routing, with all its batch sizes. It yields one file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from moebench.backends.tuned import FOLDER_VARIABLES
from moebench.errors import InputError
from moebench.formats.facts import format_named
from moebench.privacy import scrub_paths
from moebench.results.records import BASE
from moebench.scenario.case import Case
from moebench.scenario.plan import Planned


@dataclass(frozen=True)
class Target:
    name: str
    settings: dict[str, Any]  # a case's, without its tokens
    sizes: tuple[int, ...]  # rising
    checkpoint: str | None = None  # a local folder
    from_scratch: bool = False  # the search never reads the tuned file that is in force
    cases: list[Planned] = field(default_factory=list)  # with the base side alone

    @property
    def backend(self) -> str:
        return str(self.settings["backend"])


def targets_of(cases: Iterable[Planned], from_scratch: bool) -> list[Target]:
    """Cases that cannot exist or have no tokens are left to the comparison."""
    groups: dict[str, list[Planned]] = {}
    for case in cases:
        own = case.sides[BASE]
        if case.kind != "kernel":
            raise InputError(f"'{case.name}' is a {case.kind} case, and only kernels can be tuned. Remove it.")
        if own.settings["backend"] not in FOLDER_VARIABLES:
            raise InputError(
                f"'{case.name}' has the backend {own.settings['backend']}, and only {' and '.join(FOLDER_VARIABLES)} "
                "can be tuned. Choose one with --backend."
            )
        if not own.skip and own.settings["tokens"]:
            groups.setdefault(repr([own.settings | {"tokens": 0, "timeout": 0}, own.checkpoint]), []).append(case)
    targets = [_target(group, from_scratch) for group in groups.values()]
    by_file: dict[object, Target] = {}
    for target in targets:
        if sum(other.name == target.name for other in targets) > 1:
            raise InputError(f"two different layers are called '{target.name}'. Tune one at a time.")
        if (other := by_file.setdefault(_file_key(target), target)) is not target:
            keys = [key for key, value in target.settings.items() if value != other.settings[key]] or ["model"]
            raise InputError(
                f"'{other.name}' and '{target.name}' would share one tuned file, but differ in {', '.join(keys)}. "
                f"Tune one at a time, such as with --set {keys[0]}=VALUE."
            )
    return targets


def name_of(case: Case) -> str:
    """Of the target that the case belongs to."""
    return scrub_paths(" ".join(label for key, label in case.labels.items() if key != "tokens"))


def _target(cases: list[Planned], from_scratch: bool) -> Target:
    own = cases[0].sides[BASE]
    return Target(
        name_of(own),
        {key: value for key, value in own.settings.items() if key != "tokens"},
        tuple(sorted({case.sides[BASE].settings["tokens"] for case in cases})),
        own.checkpoint,
        from_scratch,
        [Planned(case.name, {BASE: case.sides[BASE]}) for case in cases],
    )


def _file_key(target: Target) -> tuple[object, ...]:
    """Equal for targets whose files are sure to have one name. Only the backend knows the name itself."""
    settings, format = target.settings, format_named(target.settings["format"])
    shape = settings["experts"], settings["intermediate"]
    if target.backend == "triton":
        return "triton", *shape, settings["hidden"], settings["top_k"], format.name, settings["variant"] == "swiglu"
    element = "16 bits" if format.bits == 16 else format.element
    return "vllm", *shape, element, bool(format.activations), format.scaling == "block"
