"""The weights that a group of cases shares, and the backend's layers built from them."""

import math
from collections.abc import Callable

from moebench.backends.base import Builder, Layer, Setting
from moebench.specs import TrialSpec
from moebench.worker.experts import experts_of
from moebench.worker.memory import allocated_bytes


class LoadedWeights:
    """Calls rotate through the copies, so that no call finds its weights in the cache."""

    def __init__(
        self, build: Builder, spec: TrialSpec, copies: int, device: str, enter_phase: Callable[[str], None]
    ) -> None:
        """`spec` is the group's largest case."""
        self.experts = experts_of(spec, device)
        self.tensors = list(self.experts.tensors().values())
        self.expert_bytes = sum(tensor.nbytes for tensor in self.tensors) / spec.experts
        self.expert_elements = sum(math.prod(matrix.shape[1:]) for matrix in (self.experts.w1, self.experts.w2))
        options = {"producer": spec.producer, "scale_shape": spec.scale_shape}
        setting = Setting(spec.top_k, max(spec.tokens, 1), spec.tp, spec.ep, options, enter_phase)
        self.layers: list[Layer] = []
        for _ in range(copies):
            enter_phase("load")
            before = allocated_bytes()
            self.layers.append(build(self.experts.clone(), setting))
            self._layer_bytes = allocated_bytes() - before

    @property
    def harness_bytes(self) -> int:
        """Memory that serving one layer would not need: the reference's weights and the extra copies."""
        return sum(tensor.nbytes for tensor in self.tensors) + (len(self.layers) - 1) * self._layer_bytes

    def close(self) -> None:
        for layer in self.layers:
            layer.close()
