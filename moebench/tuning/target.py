"""What one search covers: a layer, a format and a routing, with all its batch sizes. It yields one file."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from moebench.backends import TUNABLE
from moebench.errors import InputError
from moebench.privacy import scrub_paths
from moebench.results.records import BASE
from moebench.scenario.case import Case, SideCase
from moebench.specs import KernelSpec


@dataclass(frozen=True)
class Target:
    name: str
    spec: KernelSpec  # of its cases, with no tokens
    sizes: tuple[int, ...]  # rising
    from_scratch: bool = False  # the search never reads the tuned file that is in force
    cases: list[Case] = field(default_factory=list)  # with the base side alone

    def at(self, tokens: int) -> KernelSpec:
        return replace(self.spec, tokens=tokens)


def targets_of(cases: Iterable[Case], from_scratch: bool) -> list[Target]:
    """Cases that cannot exist or have no tokens are left to the comparison."""
    groups: dict[object, list[Case]] = {}
    for case in cases:
        own = case.sides[BASE]
        if case.kind != "kernel":
            raise InputError(f"'{case.name}' is a {case.kind} case, and only kernels can be tuned. Remove it.")
        if own.kernel.backend not in TUNABLE:
            raise InputError(
                f"'{case.name}' has the backend {own.kernel.backend}, and only {', '.join(TUNABLE)} "
                "can be tuned. Choose one with --backend."
            )
        if own.kernel.scope != "experts":
            raise InputError(
                f"'{case.name}' has scope: {own.kernel.scope}, and only the experts have tiles to tune. "
                "Tune them with --set scope=experts: a block reads the same tuned file."
            )
        if not own.skip and own.kernel.tokens:
            groups.setdefault((replace(own.kernel, tokens=0, timeout=0), own.checkpoint), []).append(case)
    targets = [_target(group, from_scratch) for group in groups.values()]
    by_file: dict[object, Target] = {}
    for target in targets:
        if sum(other.name == target.name for other in targets) > 1:
            raise InputError(f"two different layers are called '{target.name}'. Tune one at a time.")
        file = target.spec.backend, TUNABLE[target.spec.backend].file_key(target.spec)
        if (other := by_file.setdefault(file, target)) is not target:
            keys = [key for key, value in vars(target.spec).items() if value != vars(other.spec)[key]] or ["model"]
            raise InputError(
                f"'{other.name}' and '{target.name}' would share one tuned file, but differ in {', '.join(keys)}. "
                f"Tune one at a time, such as with --set {keys[0]}=VALUE."
            )
    return targets


def name_of(case: SideCase) -> str:
    """Of the target that the case belongs to."""
    return scrub_paths(" ".join(label for key, label in case.labels.items() if key != "tokens"))


def _target(cases: list[Case], from_scratch: bool) -> Target:
    own, sizes = cases[0].sides[BASE], tuple(sorted({case.sides[BASE].kernel.tokens for case in cases}))
    alone = [Case(case.name, {BASE: case.sides[BASE]}) for case in cases]
    return Target(name_of(own), replace(own.kernel, tokens=0), sizes, from_scratch, alone)
