"""Orders the cases: by backend, since each has its own processes, then by the weights that they share."""

from collections.abc import Iterable
from dataclasses import dataclass

from moebench.runner.side import Side
from moebench.scenario.plan import Planned

_NOT_OF_THE_WEIGHTS = ("tokens", "routing", "padding", "timing", "timeout")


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
        weights = [
            {key: value for key, value in own.settings.items() if key not in _NOT_OF_THE_WEIGHTS}
            | {"checkpoint": own.checkpoint}
            for own in case.sides.values()
        ]
        lanes.setdefault(tuple(backends), {}).setdefault(repr(weights), []).append(case)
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


def _tokens(case: Planned) -> int:
    return max(int(own.settings["tokens"]) for own in case.sides.values())
