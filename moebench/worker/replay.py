"""One pass over all of a case's draws: a CUDA graph, or a plain loop."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from moebench.worker.memory import release_idle_memory
from moebench.worker.poison import poison, poison_if_reused

Calls = Callable[[], list[Tensor]]


class Replay:
    """Calls the kernel from Python each time."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.outputs: list[Tensor] = []
        self.renew_inputs: Callable[[], None] = lambda: None  # a clock calls this before each run, outside its time

    def run(self) -> None:
        self.outputs = self._calls()

    def poison_outputs(self) -> None:
        for output in self.outputs:
            poison_if_reused(output)


class GraphReplay(Replay):
    """Raises if the capture fails. `torch.cuda.graph` would also collect garbage, which is slow beside an engine."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls)
        leave_default_stream()
        torch.cuda.synchronize()
        release_idle_memory()
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            self.outputs = calls()
        except BaseException:
            with suppress(RuntimeError):  # it would hide the error that names the cause
                self._graph.capture_end()
            raise
        self._graph.capture_end()

    def run(self) -> None:
        self._graph.replay()

    def poison_outputs(self) -> None:
        for output in self.outputs:
            poison(output)


def leave_default_stream() -> None:
    """Graphs cannot be captured there. Working on one stream throughout also warms up per-stream workspaces."""
    if torch.cuda.current_stream() == torch.cuda.default_stream():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())
