"""The weights that a group of cases shares, and the backend's layers built from them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

from moebench.backends.base import Builder, Layer, Setting
from moebench.backends.block import completed
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec
from moebench.worker.experts import experts_of
from moebench.worker.memory import allocated_bytes
from moebench.worker.unchanged import WeightsWatch
from moebench.worker.untimed import UntimedDraws, second_layer_weights


class LoadedWeights:
    """Calls rotate through the copies, so that no call finds its weights in the cache."""

    def __init__(
        self,
        build: Builder,
        spec: TrialSpec,
        copies: int,
        device: str,
        enter_phase: Callable[[str], None],
        second_layer: bool = False,
    ) -> None:
        """`spec` is the group's largest case. A `second_layer` has other weights, and is only checked."""
        self._spec = spec
        self.experts = experts_of(spec, device)
        self.tensors = list(self.experts.tensors().values())
        around = self.experts.block.tensors().values() if self.experts.block else ()  # which every token uses
        self.block_bytes = sum(tensor.nbytes for tensor in around)
        self.block_elements = sum(tensor.numel() for tensor in around if tensor.ndim == 2)
        self.expert_bytes = (sum(tensor.nbytes for tensor in self.tensors) - self.block_bytes) / spec.experts
        self.expert_elements = sum(math.prod(matrix.shape[1:]) for matrix in (self.experts.w1, self.experts.w2))
        options = {"producer": spec.producer, "scale_shape": spec.scale_shape}
        setting = Setting(spec.top_k, max(spec.tokens, 1), spec.tp, spec.ep, options, enter_phase)
        self.layers: list[Layer] = []
        self.watches: list[WeightsWatch] = []
        # Memory that serving one layer would not need: the reference's weights and the extra layers.
        self.harness_bytes = sum(tensor.nbytes for tensor in self.tensors)

        def add(weights: Callable[[Experts], Experts]) -> Layer:
            enter_phase("load")
            with self.harness_memory() if self.layers else nullcontext():
                # Nothing here keeps the tensors that the backend is given, so that it can free them.
                layer = completed(build, self._watched(weights(self.experts)), setting)
            self.watches[-1].start()
            return layer

        for _ in range(copies):
            self.layers.append(add(Experts.clone))
        self.second_layer = add(second_layer_weights) if second_layer else None

    @cached_property
    def untimed(self) -> UntimedDraws:
        with self.harness_memory():
            return UntimedDraws(self.experts, self.layers[0], self._spec)

    @contextmanager
    def harness_memory(self) -> Iterator[None]:
        """What is allocated meanwhile, and kept, does not count as the backend's."""
        before = allocated_bytes()
        yield
        self.harness_bytes += allocated_bytes() - before

    def close(self) -> None:
        for layer in filter(None, [*self.layers, self.second_layer]):
            layer.close()

    def _watched(self, experts: Experts) -> Experts:
        self.watches.append(WeightsWatch(experts))
        return experts
