"""The configs that a search may try, and the steps between them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moebench.backends.tuned import Config
from moebench.formats.variants import variant_named
from moebench.specs import KernelSpec
from moebench.tuning.entries import Survey

Move = Mapping[str, int]  # keys, each with a step up (1) or down (-1) its axis
MOST_REGISTERS = 256  # of one thread


class Space(ABC):
    def __init__(self, spec: KernelSpec, survey: Survey) -> None:
        self.hidden, self.inner, self.top_k = spec.hidden, spec.intermediate, spec.top_k
        self.projections = variant_named(spec.variant).activation.projections  # in the rows of w1
        self._pairs_per_token = self.top_k / (spec.experts * spec.ep)
        self.shared_bytes, self.amd = survey.shared_bytes, survey.arch.startswith("gfx")

    def load(self, tokens: int) -> float:
        """Mean tokens per expert."""
        return float(tokens * self._pairs_per_token)

    @abstractmethod
    def seeds(self, tokens: int, start: Config) -> list[Config]:
        """Good guesses, likeliest first. They may be far from `start` and from each other."""

    @abstractmethod
    def axes(self, config: Config) -> Mapping[str, Sequence[Any]]:
        """The values of each key that is worth varying, rising. None counts as the largest."""

    @abstractmethod
    def joint_moves(self, config: Config) -> Sequence[Move]:
        """Steps that pay only together, such as a larger tile and more warps."""

    @abstractmethod
    def fitted(self, config: Config, tokens: int) -> Config | None:
        """The one spelling of what would really run, or None if it cannot fit or cannot win."""

    def neighbours(self, config: Config) -> Iterator[Config]:
        axes = self.axes(config)
        for move in (*({key: way} for key in axes for way in (1, -1)), *self.joint_moves(config)):
            steps = {key: _beyond(axes.get(key, ()), config.get(key), way) for key, way in move.items()}
            if all(steps.values()):
                yield config | {key: values[0] for key, values in steps.items()}


def _beyond(axis: Sequence[Any], value: Any, way: int) -> list[Any]:
    """Nearest first. The value itself need not be on the axis."""

    def place(item: Any) -> float:
        return 1e9 if item is None else float(item)

    return [item for item in axis[::way] if way * place(item) > way * place(value)]


def power_of_two_from(size: float) -> int:
    return 1 << max(0, round(size + 0.499) - 1).bit_length()
