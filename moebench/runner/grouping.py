"""Orders the cases: by backend, since each has its own processes, then by the weights that they share."""

from collections.abc import Iterable
from dataclasses import dataclass

from moebench.runner.side import Side
from moebench.scenario.plan import Planned

_NOT_OF_THE_WEIGHTS = ("backend", "tokens", "routing", "trace", "padding", "timing", "timeout")


@dataclass(frozen=True)
class Lane:
    """The cases that one set of workers serves."""

    backends: dict[str, str]  # by side, as its worker is given it
    groups: list[list[Planned]]  # largest first, so that an engine sizes its workspaces once

    @property
    def cases(self) -> list[Planned]:
        return [case for group in self.groups for case in group]


def lanes_of(cases: Iterable[Planned], sides: Iterable[Side]) -> list[Lane]:
    by_name = {side.name: side for side in sides}
    lanes: dict[tuple[object, ...], dict[str, list[Planned]]] = {}
    for case in cases:
        backends = [(name, own.settings["backend"], own.folders.get("backend")) for name, own in case.sides.items()]
        lanes.setdefault(tuple(backends), {}).setdefault(_weights(case), []).append(case)
    return [
        Lane(
            {
                name: by_name[name].backend(own.settings["backend"], own.folders.get("backend"))
                for name, own in next(iter(groups.values()))[0].sides.items()
            },
            [sorted(group, key=_tokens, reverse=True) for group in groups.values()],
        )
        for groups in lanes.values()
    ]


def families_of(cases: Iterable[Planned]) -> list[list[Planned]]:
    """The cases that share weights, whatever their backends: a table compares those, so they belong on one card."""
    families: dict[str, list[Planned]] = {}
    for case in cases:
        families.setdefault(_weights(case), []).append(case)
    return list(families.values())


def _weights(case: Planned) -> str:
    return repr(
        [
            ({key: value for key, value in own.settings.items() if key not in _NOT_OF_THE_WEIGHTS}, own.checkpoint)
            for own in case.sides.values()
        ]
    )


def _tokens(case: Planned) -> int:
    return max(int(own.settings["tokens"]) for own in case.sides.values())
