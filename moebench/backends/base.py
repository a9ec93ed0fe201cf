"""What the harness asks of a backend.

`NotImplementedError("why")`, raised while loading or building, skips the case; any other exception is a crash.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from moebench.backends.tuned import Config
from moebench.formats.facts import FNUZ_MAXES, FNUZ_RULES, FP8_MAX, Format
from moebench.formats.weights import Experts


@dataclass(frozen=True)
class Draw:
    """One call's inputs."""

    x: Tensor  # [M, H], or the hidden states of a block, in the format's dtype
    topk_weights: Tensor  # fp32 [M, k]
    topk_ids: Tensor  # int32 [M, k]; distinct within a token; -1 is padding or another rank's expert
    global_ids: Tensor  # as topk_ids, but other ranks' experts keep their ids; this is rank 0


@dataclass(frozen=True)
class Setting:
    """What a layer may know beside its weights. It serves every token count up to `max_tokens`."""

    top_k: int
    max_tokens: int
    tp: int = 1  # the weights are already one rank's shard
    ep: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # scenario keys that only some backends read
    enter_phase: Callable[[str], None] = lambda phase: None  # call with "convert" once the weights are loaded


@dataclass(frozen=True)
class Declaration:
    """How a backend's result differs from what the format says. The check holds it to this."""

    text: str  # shown in the row, such as "activations stay in 16 bits"
    activations: str | None  # the rule that it really applies
    experts: Callable[[Experts], Experts] = lambda experts: experts  # the weights that it really uses


def fp8_range(format: Format, largest: object) -> Declaration | None:
    """For a kernel whose FP8 activations end at `largest`. None where that is what the format says anyway."""
    if f"{format.activations}-fnuz240" not in FNUZ_RULES:  # its activations have no such range
        return None
    if largest not in (FP8_MAX, *FNUZ_MAXES):
        raise ValueError(f"fp8_max is {largest!r}, but it should be 448 for e4m3fn, or 240 or 224 for e4m3fnuz")
    if largest == FP8_MAX:
        return None
    return Declaration(f"activations are e4m3fnuz, up to {largest:g}", f"{format.activations}-fnuz{largest:g}")


@dataclass(frozen=True)
class Choice:
    """What a backend picked for one token count."""

    kernel: str | None = None
    tuned_file: str | None = None  # path of the config file that was really read
    config: dict[str, Any] | None = None  # tile sizes and the like, as JSON
    notes: tuple[str, ...] = ()  # such as "emulated" or "includes routing"
    other_tuned_files: tuple[str, ...] = ()  # such as the down projection's. They are hashed with the loaded files


@dataclass(frozen=True)
class Survey:
    """What the tuner must know of a layer, with the tables that it reads now."""

    steps: list[tuple[int, Config | None]]  # from each batch size on, the entry in force; None is the backend's rule
    keys: list[int]  # the batch sizes of its tuned file, if it has one
    starts: list[Config]  # what runs at each size that was asked for
    facts: dict[str, Any]  # for this backend's search space, as JSON
    sources: list[Path]  # the code that the times depend on
    warning: str | None = None


class Layer(ABC):
    """One MoE layer, ready to be called. It owns the `Experts` that it was built from."""

    declaration: Declaration | None = None
    routes_itself = False  # it takes logits, which can only give weights that sum to 1
    runs_block = False  # it takes the hidden states alone, and computes `experts.block` too

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        """A draw in the form that `__call__` takes. Not timed."""
        return (draw.x,) if self.runs_block else (draw.x, draw.topk_weights, draw.topk_ids)

    @abstractmethod
    def __call__(self, *arguments: Tensor) -> Tensor:
        """The timed call: [M, H]. The result must outlive later calls and share no memory with them."""

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        """Surrounds every run of calls, eager or captured. Not timed."""
        yield

    def choice(self, tokens: int) -> Choice:
        """Asked after the first call with that many tokens."""
        return Choice()

    def autotuned(self, tokens: int) -> dict[str, str]:
        """What a search by timing chose in the first call, by what it tuned. Triton's autotuners need not be named."""
        return {}

    def table_name(self) -> str:
        """The name of the tuned file that the layer looks for. Only the tuner calls this and the next two."""
        raise NotImplementedError("this backend reads no tuned file")

    def reread_table(self) -> None:
        """After that file, or the variable that names its folder, has changed."""
        raise NotImplementedError("this backend reads no tuned file")

    def survey(self, experts: Experts, sizes: list[int], limit: int) -> Survey:
        """Covers batches of up to `limit` tokens. `experts` are those that the layer was built from."""
        raise NotImplementedError("this backend reads no tuned file")

    def close(self) -> None:  # noqa: B027 - most layers hold nothing but their own tensors
        """Drops whatever global state still refers to the layer."""


Builder = Callable[[Experts, Setting], Layer]
