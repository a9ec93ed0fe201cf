"""SGLang's Triton configs. Its kernel descends from vLLM's, but each projection has its own tiles, and may use TMA."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moebench.backends.tuned import DOWN, TMA, Config, joined, split
from moebench.specs import KernelSpec
from moebench.tuning.entries import Survey
from moebench.tuning.space import Move, Space, power_of_two_from
from moebench.tuning.vllm_space import JOINT_MOVES, K, M, N, VllmSpace

TMA_FROM_LOAD = 16  # tokens per expert, from which the first guesses use it


class SglangSpace(Space):
    def __init__(self, spec: KernelSpec, survey: Survey) -> None:
        super().__init__(spec, survey)
        self._tiles = VllmSpace(spec, survey)
        self._has_tma = survey.facts["up_tma"], survey.facts["down_tma"]

    def seeds(self, tokens: int, start: Config) -> list[Config]:
        tma = {TMA: self.load(tokens) >= TMA_FROM_LOAD}
        return [joined(seed, seed | tma) for seed in self._tiles.seeds(tokens, start)]

    def axes(self, config: Config) -> Mapping[str, Sequence[Any]]:
        tiles = self._tiles.axes(config)
        return joined(*({**tiles, **({TMA: (False, True)} if has else {})} for has in self._has_tma))

    def joint_moves(self, config: Config) -> Sequence[Move]:
        of_down = ({DOWN + key: way for key, way in move.items()} for move in JOINT_MOVES if M not in move)
        return [*JOINT_MOVES, *of_down]

    def neighbours(self, config: Config) -> Iterator[Config]:
        """A config without TMA says nothing of it, which would count as the largest value."""
        return super().neighbours({TMA: False, DOWN + TMA: False} | config)

    def fitted(self, config: Config, tokens: int) -> Config | None:
        shapes = (self.projections * self.inner, self.hidden), (self.hidden, self.inner)
        halves = []
        for half, has_tma, (rows, depth) in zip(split(config), self._has_tma, shapes, strict=True):
            tma = {TMA: True} if half.pop(TMA, False) and has_tma else {}
            half |= {key: min(half[key], power_of_two_from(max(size, 32))) for key, size in ((N, rows), (K, depth))}
            if (tiles := self._tiles.fitted(half, tokens)) is None:
                return None
            halves.append({key: value for key, value in tiles.items() if key != "SPLIT_K"} | tma)  # only vLLM has it
        return joined(*halves)
