"""What an expert computes between its two projections, and the variants of a layer that a scenario can name.

The controller reads this file too, so it imports no torch. A formula is handed `torch.nn.functional` as `F`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from moebench.errors import InputError, suggest

if TYPE_CHECKING:
    from torch import Tensor

Factor = Callable[[ModuleType, "Tensor", "Activation"], "Tensor"]
# The scenario key of each constant, and its field in Activation.
CONSTANTS = {"swiglu_limit": "limit", "swiglu_alpha": "alpha", "situ_beta": "beta", "situ_linear_beta": "linear_beta"}


@dataclass(frozen=True)
class Activation:
    """A formula with its constants. Those that the formula lacks are 0."""

    name: str = "swiglu"  # a key of FORMULAS, or a user's FILE.py:NAME
    limit: float = 0
    alpha: float = 0
    beta: float = 0  # situ's soft cap of the gate, where 0 is no cap
    linear_beta: float = 0  # and of up
    function: "Callable[[Tensor, Tensor], Tensor] | None" = field(default=None, repr=False)  # a user's, in a worker

    @property
    def gated(self) -> bool:
        return self.name not in FORMULAS or FORMULAS[self.name].of_gate is not None

    @property
    def projections(self) -> int:
        """In the rows of w1: gate and up, or up alone."""
        return 2 if self.gated else 1

    @property
    def constants(self) -> dict[str, float]:
        """Those of its formula, by their scenario keys."""
        defaults = FORMULAS[self.name].defaults if self.name in FORMULAS else {}
        return {key: getattr(self, CONSTANTS[key]) for key in defaults}


class Formula(NamedTuple):
    """The activation is `of_gate(gate) * of_up(up)`, or `of_up(up)` alone."""

    of_gate: Factor | None
    of_up: Factor = lambda F, up, a: up
    defaults: Mapping[str, float] = {}


def _clamped(F: ModuleType, up: "Tensor", a: Activation) -> "Tensor":
    return up.clamp(-a.limit, a.limit)


def _oai_gate(F: ModuleType, gate: "Tensor", a: Activation) -> "Tensor":
    gate = gate.clamp_max(a.limit)
    return gate * (a.alpha * gate).sigmoid()


def _capped(values: "Tensor", cap: float) -> "Tensor":
    return cap * (values / cap).tanh() if cap else values


FORMULAS = {
    "swiglu": Formula(lambda F, gate, a: F.silu(gate)),
    "geglu": Formula(lambda F, gate, a: F.gelu(gate)),
    "geglu-tanh": Formula(lambda F, gate, a: F.gelu(gate, approximate="tanh")),
    "relu": Formula(None, lambda F, up, a: up.relu()),
    "relu2": Formula(None, lambda F, up, a: up.relu().square()),
    "swiglu-clamp": Formula(lambda F, gate, a: F.silu(gate.clamp_max(a.limit)), _clamped, {"swiglu_limit": 10.0}),
    "swiglu-step": Formula(lambda F, gate, a: F.silu(gate).clamp_max(a.limit), _clamped, {"swiglu_limit": 7.0}),
    "swigluoai": Formula(
        _oai_gate, lambda F, up, a: _clamped(F, up, a) + 1, {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
    ),
    "situ": Formula(
        lambda F, gate, a: _capped(gate, a.beta) * gate.sigmoid(),
        lambda F, up, a: _capped(up, a.linear_beta),
        {"situ_beta": 4.0, "situ_linear_beta": 25.0},
    ),
}


@dataclass(frozen=True)
class Variant:
    name: str = "swiglu"
    activation: Activation = Activation()
    biases: bool = False
    weight_on_input: bool = False

    @property
    def keys(self) -> dict[str, float | None]:
        """The constants as a spec holds them: None for the variant's own, as before there were such keys."""
        usual, own = variant_named(self.name).activation.constants, self.activation.constants
        return {key: None if own.get(key) == usual.get(key) else own[key] for key in CONSTANTS}

    def __str__(self) -> str:
        constants = ", ".join(f"{key} {value:g}" for key, value in self.activation.constants.items())
        remark = constants if self.activation.gated else "no gate"
        return f"{self.name} ({remark})" if remark else self.name


SWIGLU = Variant()
_WITH_EXTRAS = {
    "gpt-oss": Variant("gpt-oss", Activation("swigluoai"), biases=True),
    "llama4": Variant("llama4", weight_on_input=True),
}
VARIANTS = (*FORMULAS, *_WITH_EXTRAS)


def is_users(name: str) -> bool:
    file, _, function = name.rpartition(":")
    return file.endswith(".py") and function.isidentifier()


def variant_named(name: str, constants: Mapping[str, object] = {}) -> Variant:
    """`constants` has scenario keys, as a spec does. The variant takes those of its formula that are not None."""
    if is_users(name):
        return Variant(name, Activation(name))
    name = name.lower()
    if name not in VARIANTS:
        raise InputError(f"unknown variant '{name}'. {suggest(name, VARIANTS)} Your own activation is FILE.py:NAME.")
    variant = _WITH_EXTRAS.get(name) or Variant(name, Activation(name))
    values: dict[str, Any] = {
        CONSTANTS[key]: usual if constants.get(key) is None else constants[key]
        for key, usual in FORMULAS[variant.activation.name].defaults.items()
    }
    return replace(variant, activation=replace(variant.activation, **values))
