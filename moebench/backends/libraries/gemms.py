"""A layer around a library that has only the two GEMMs, in the fastest of the settings that it offers."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from moebench.backends.base import Choice, Layer, Setting
from moebench.backends.libraries.package import Package
from moebench.formats.facts import RULES
from moebench.formats.variants import CONSTANTS, FORMULAS
from moebench.formats.weights import Experts

Plan = TypeVar("Plan")  # a frozen dataclass with a `layout`, whose text names it
SEARCH_MILLISECONDS = 8  # for each plan


class GemmLayer(Layer, Generic[Plan]):
    _chosen: ClassVar[dict[Hashable, Any]] = {}  # shared, so that all copies of a layer run the same plan

    def __init__(self, package: Package, architecture: int, layout: str | None, experts: Experts, setting: Setting):
        """`layout` is the only one to try, if the user named one."""
        from moebench.backends.libraries.rows import RowKernels
        from moebench.kernels import Activation

        own, rule = experts.activation, RULES[experts.format.activations] if experts.format.activations else None
        if own.name not in FORMULAS or experts.weight_on_input or "act-order groups" in experts.extras:
            raise NotImplementedError(f"the kernels around {package.facts.title}'s GEMMs lack {experts.extras[-1]}")
        activation = Activation(own.name, **{key: float(getattr(own, key)) for key in CONSTANTS.values()})
        self.rows = RowKernels(experts.w1.shape[0], activation, rule, overlap=architecture >= 90)
        self.layout, self.ranks, self.top_k = layout, setting.ep, setting.top_k
        self._package = package
        self._key = (type(self), layout, experts.format, experts.w1.shape, experts.extras, setting.top_k, setting.ep)

    @abstractmethod
    def plans(self, tokens: int) -> Sequence[Plan]:
        """Those that may be the fastest."""

    @abstractmethod
    def run(self, plan: Plan, x: Tensor, gates: Tensor, ids: Tensor) -> Tensor: ...

    def config(self, plan: Plan, tokens: int) -> dict[str, Any]:
        return asdict(plan)  # type: ignore[call-overload, no-any-return]

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, key = arguments[0], (self._key, len(arguments[0]))
        if not len(x):
            return torch.empty_like(x)
        if key not in self._chosen:
            plans = self.plans(len(x))
            with self._package.known_interface():
                times = [_milliseconds(partial(self.run, plan, *arguments), len(plans) > 1) for plan in plans]
            self._chosen[key] = plans[times.index(min(times))]
        return self.run(self._chosen[key], *arguments)

    def autotuned(self, tokens: int) -> dict[str, str]:
        searched = tokens and len(self.plans(tokens)) > 1
        return {self._package.facts.title: str(self._chosen[self._key, tokens])} if searched else {}

    def choice(self, tokens: int) -> Choice:
        notes = (f"only the GEMMs are {self._package.facts.title}'s, and the rest is built in",)
        if not tokens:
            return Choice(notes=notes)
        plan = self._chosen[self._key, tokens]
        return Choice(plan.layout, config=self.config(plan, tokens), notes=notes)


def _milliseconds(call: Callable[[], Tensor], timed: bool) -> float:
    """In a graph and from a cold cache, as it will be measured. Triton's interpreter has no times to compare."""
    from triton.testing import do_bench

    if not (call().is_cuda and timed):
        return 0.0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return float(do_bench(graph.replay, warmup=1, rep=SEARCH_MILLISECONDS, return_mode="median"))
