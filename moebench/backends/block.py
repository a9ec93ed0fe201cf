"""Makes a whole block of a layer that has only the routed experts, with plain torch calls around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from moebench.backends.base import Builder, Choice, Draw, Layer, Setting
from moebench.formats.block import Block
from moebench.formats.variants import Activation
from moebench.formats.weights import Experts, activate


def completed(build: Builder, experts: Experts, setting: Setting) -> Layer:
    """The backend's layer for all that the weights hold."""
    layer = build(experts, setting)
    if experts.block is None or layer.runs_block:
        return layer
    return TorchBlock(layer, experts.block, experts.activation, experts.w1.shape[0])


class TorchBlock(Layer):
    runs_block = True

    def __init__(self, routed: Layer, block: Block, activation: Activation, local_experts: int) -> None:
        self._routed, self._block, self._local_experts = routed, block, local_experts
        self._activate = partial(activate, activation)
        self.declaration = routed.declaration

    def __call__(self, *arguments: Tensor) -> Tensor:
        (x,), block = arguments, self._block
        weights, ids = block.route(x)
        own = ids if self._local_experts == len(block.router) else ids.masked_fill(ids >= self._local_experts, -1)
        routed = self._routed(*self._routed.arguments(Draw(block.experts_input(x), weights, own, ids)))
        return block.output(x, routed.to(x.dtype), self._activate)

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        with self._routed.calling(tokens):
            yield

    def autotuned(self, tokens: int) -> dict[str, str]:
        return self._routed.autotuned(tokens)

    def choice(self, tokens: int) -> Choice:
        choice = self._routed.choice(tokens)
        return replace(choice, notes=(*choice.notes, "all but the routed experts is plain torch calls"))

    def close(self) -> None:
        self._routed.close()
