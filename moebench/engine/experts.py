"""Builds the backend's layers, and holds the first of each shape to the fp32 reference before anything is served."""

from collections.abc import Callable, Sequence

from torch import Tensor

from moebench.backends.base import Builder, Layer, Setting
from moebench.engine.architecture import Architecture
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec
from moebench.worker.check import Checker, WrongResult
from moebench.worker.inputs import seeded_draws
from moebench.worker.replay import Calls, Replay

Capture = Callable[[Calls], Replay]


class CheckedBuilder:
    def __init__(self, build: Builder, most_tokens: int, sizes: Sequence[int], capture: Capture | None) -> None:
        """`sizes` are the token counts to check. The largest goes first, so that a workspace never grows later."""
        self._build, self._most_tokens, self._capture = build, most_tokens, capture
        self._sizes = sorted(set(sizes), reverse=True)
        self._checked: set[tuple[object, ...]] = set()
        self.notes: list[str] = []

    def __call__(self, experts: Experts, architecture: Architecture) -> Layer:
        options = {"producer": None, "scale_shape": None}
        setting = Setting(architecture.top_k, self._most_tokens, options=options)
        kind = experts.format, experts.w1.shape, experts.activation, architecture.top_k
        if kind in self._checked:
            return self._build(experts, setting)
        layer = self._build(experts.clone(), setting)
        if layer.routes_itself and (self._capture or not architecture.renormalizes):
            raise NotImplementedError(
                "a kernel that does its own routing needs timing: eager, and weights that sum to 1"
            )
        for tokens in self._sizes:
            try:
                self._check(layer, experts, architecture.top_k, tokens)
            except WrongResult as error:
                raise WrongResult(f"at tokens={tokens}, {error}") from None
        self._checked.add(kind)
        self.notes += [f"the kernel is {note}" for note in layer.choice(self._sizes[-1]).notes if note == "emulated"]
        self.notes += [f"the kernel declares: {layer.declaration.text}"] if layer.declaration else []
        return layer

    def _check(self, layer: Layer, experts: Experts, top_k: int, tokens: int) -> None:
        """Two calls on the same buffers with other values. If steps are graphs, the second is a replay."""
        count, hidden, width = experts.w2.shape
        format = experts.format.name
        spec = TrialSpec(
            hidden=hidden, intermediate=width, experts=count, top_k=top_k, format=format, tokens=tokens, draws=2
        )
        draws = seeded_draws(spec, experts.device.type, normalized=layer.routes_itself)
        checker = Checker(experts, draws, layer.declaration)
        buffers = [tensor.clone() for tensor in layer.arguments(draws.draw(0))]

        def call() -> list[Tensor]:
            with layer.calling(tokens):
                output = layer(*buffers)
            checker.check_form(output)
            return [output.clone()]

        first, second = call(), (self._capture or Replay)(call)
        for buffer, value in zip(buffers, layer.arguments(draws.draw(1)), strict=True):
            buffer.copy_(value)
        second.run()
        checker.check(first + second.outputs)
