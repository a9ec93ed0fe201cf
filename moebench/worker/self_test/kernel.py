"""A layer in plain torch whose delays, cache misses and faults are known beforehand."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor

from moebench.formats.weights import Experts
from moebench.worker.self_test import BEHAVIOURS, SPIN, Behaviour


class Kernel:
    """Every expert multiplies every token. With `top_k` equal to `experts`, that is just the layer's work."""

    def __init__(self, experts: Experts) -> None:
        self._w1, self._w2 = experts.w1.data, experts.w2.data  # [E, 2I, H] and [E, H, I]
        self._ids = torch.arange(len(self._w1), device=self._w1.device)[:, None, None]
        self._behaviour = Behaviour(**json.loads(os.environ[BEHAVIOURS])[str(self._w1.shape[2])])
        if self._behaviour.walks:
            from moebench.worker.self_test.walk import walk  # needs Triton, which every GPU build of torch brings

            own = self._w1.view(torch.int32).view(-1)
            self._walk, self._walked = walk, own if self._behaviour.walks == "own" else _shared(len(own), own.device)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if self._behaviour.walks:
            self._walk(self._walked)
        if self._behaviour.drops_an_expert:
            topk_weights = topk_weights.clone()
            topk_weights[-1:, :1].zero_()
        with self._spin(x) if self._behaviour.spins else nullcontext():
            output = self._layer(x, topk_weights, topk_ids)
        for _ in range(self._behaviour.spins - 1):
            with self._spin(x):
                pass
        return output

    def _layer(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        gates = ((topk_ids == self._ids) * topk_weights).sum(-1, keepdim=True)  # [E, M, 1]
        gate, up = (x @ self._w1.flatten(0, 1).T).unflatten(1, self._w1.shape[:2]).transpose(0, 1).chunk(2, -1)
        return (torch.bmm(torch.nn.functional.silu(gate) * up, self._w2.mT) * gates).sum(0).to(x.dtype)

    @contextmanager
    def _spin(self, x: Tensor) -> Iterator[None]:
        """On a CPU the delay includes the block, whose own time varies too much there."""
        if x.is_cuda:
            yield
            torch.cuda._sleep(round(self._behaviour.spin_length))
            return
        end = time.monotonic() + self._behaviour.spin_length
        with torch.profiler.record_function(SPIN):
            yield
            while time.monotonic() < end:
                pass


@cache
def _shared(length: int, device: torch.device) -> Tensor:
    return torch.zeros(length, dtype=torch.int32, device=device)
