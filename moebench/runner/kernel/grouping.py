"""Orders the cases: by backend, since each has its own processes, then by the weights that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from moebench.common import grouped
from moebench.host.machine import Machine
from moebench.runner.kernel import sizing
from moebench.runner.kernel.client import WeightsRequest
from moebench.scenario.case import Case, SideCase
from moebench.sides.side import Side

WeightGroup = list[Case]  # cases that share their weights


@dataclass(frozen=True)
class BackendCases:
    """The cases that one set of workers serves."""

    backends: dict[str, str]  # by side, as its worker is given it
    groups: list[WeightGroup]  # each from its smallest case up, so that a workspace that cannot grow shows
    _weights: dict[tuple[str, str], WeightsRequest] = field(default_factory=dict)

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]

    def weights(self, case: Case, side: str, machine: Machine) -> WeightsRequest:
        """The same for all cases of a group."""
        if (case.name, side) not in self._weights:
            group = next(group for group in self.groups if any(member is case for member in group))
            specs = [sizing.trial_spec(member.sides[side], machine) for member in group]
            copies = max(sizing.weight_copies(spec, machine) for spec in specs)
            weights = WeightsRequest(max(specs, key=lambda spec: spec.tokens), copies)
            self._weights.update({(member.name, side): weights for member in group})
        return self._weights[case.name, side]

    def most_workers(self, machine: Machine) -> int:
        return sizing.most_workers((own.kernel for case in self.cases for own in case.sides.values()), machine)


def by_backend(cases: Iterable[Case], sides: Iterable[Side]) -> list[BackendCases]:
    by_name = {side.name: side for side in sides}
    found = grouped(cases, lambda c: tuple((n, o.kernel.backend, o.folders.get("backend")) for n, o in c.sides.items()))
    return [
        BackendCases(
            {name: by_name[name].backend_of(own) for name, own in same[0].sides.items()},
            [sorted(group, key=_tokens) for group in by_weights(same)],
        )
        for same in found.values()
    ]


def by_weights(cases: Iterable[Case]) -> list[WeightGroup]:
    """Whatever their backends."""
    return list(grouped(cases, lambda case: tuple(map(_weights_of, case.sides.values()))).values())


def _weights_of(own: SideCase) -> tuple[object, ...]:
    return own.checkpoint, replace(
        own.kernel, backend="", tokens=0, routing="", trace=None, padding=0, timing="", timeout=0
    )


def _tokens(case: Case) -> int:
    return max(own.kernel.tokens for own in case.sides.values())
