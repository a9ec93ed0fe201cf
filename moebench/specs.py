"""What a case measures on one side, with every key resolved. Workers import this, so it needs no other package.

A new key must have a default, and that default must mean what happened before the key existed. Stored runs that
lack the key are read with that default, and so still match new runs.
"""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from functools import cache
from typing import Any, ClassVar

Keys = Mapping[str, Any]  # a spec as it is stored: JSON


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """What surrounds the routed experts. With `scope: experts`, every key is at its default."""

    scoring: str = "softmax"
    router_bias: str = "none"  # or what it is added to: logits, or the scores by which experts are chosen
    expert_groups: int = 1
    top_groups: int = 1  # those that a token may choose from
    renormalize: bool = True
    routed_scale: float = 1.0
    shared_intermediate: int = 0  # of one rank; 0 is no shared expert
    shared_gate: bool = False
    model_hidden: int = 0  # the width of the hidden states, if the experts are latent
    latent_norm: bool = False

    @property
    def scoring_members(self) -> int:
        """A group's score is the sum of so many of its best experts': 2 since DeepSeek-V3 brought the bias."""
        return 2 if self.router_bias == "scores" else 1


BLOCK_KEYS = tuple(field.name for field in fields(BlockConfig))


def block_config(keys: Keys) -> BlockConfig:
    return BlockConfig(**{key: keys[key] for key in BLOCK_KEYS})


@dataclass(frozen=True, kw_only=True)
class KernelSpec(BlockConfig):
    kind: ClassVar[str] = "kernel"

    model: str | None = None
    weights: str = "seeded"
    layer: int | None = None
    hidden: int
    intermediate: int  # of one rank
    experts: int  # of one rank
    top_k: int
    variant: str = "swiglu"
    tp: int = 1
    ep: int = 1
    format: str
    producer: str | None = None
    scale_shape: str | None = None
    backend: str
    routing: str = "uniform"
    padding: float = 0.0
    seed: int = 0
    timing: str
    tokens: int
    timeout: float = 120.0
    trace: str | None = None  # a hash of the routing trace, so that an edit stops --resume
    # The activation's constants. None is the variant's own.
    swiglu_limit: float | None = None
    swiglu_alpha: float | None = None
    situ_beta: float | None = None
    situ_linear_beta: float | None = None
    variant_file: str | None = None  # of a user's activation
    variant_hash: str | None = None  # of that file
    layer_note: str | None = None  # what else the model's config said, such as that its layers differ
    scope: str = "experts"

    @property
    def width(self) -> int:
        """Of a call's input and output."""
        return self.model_hidden or self.hidden


@dataclass(frozen=True, kw_only=True)
class TrialSpec(KernelSpec):
    """With what the controller decides for a worker."""

    backend: str = ""  # a worker imported its own before any case
    timing: str = "eager"
    checkpoint: str | None = None  # a local folder; without one the weights are seeded
    draws: int = 1  # calls per replay, each with its own inputs and routing


@dataclass(frozen=True, kw_only=True)
class Speculation:
    method: str  # eagle3, mtp, draft or ngram
    model: str | None = None
    tokens: int
    acceptance: float | None = None  # a synthetic acceptance length


@dataclass(frozen=True, kw_only=True)
class ServingSpec:
    kind: ClassVar[str] = "serving"

    server: str
    model: str | None = None
    weights: str = "real"
    layers: int | None = None
    format: str | None = None
    lm_head: str | None = None
    speculative: Speculation | None = None
    prefix_cache: bool = False
    server_args: tuple[str, ...] = ()
    prompts: str | None = None
    system_tokens: int = 0
    input_tokens: int | None  # None with prompts
    output_tokens: int
    image: str | None = None
    endpoint: str | None = None
    temperature: float = 0.0
    ignore_eos: bool = True
    concurrency: int | None  # None is no limit
    request_rate: float | None = None
    requests: int
    warmup: int
    seed: int = 0
    timeout: float = 1200.0
    data: str | None = None  # a hash of the prompts and the image
    routing: str | None = None
    backend: str | None = None
    timing: str | None = None
    trace: str | None = None
    tp: int = 1
    experts: int | None = None  # fewer than the model's own
    fewest_input_tokens: int | None = None  # lengths are then drawn from here up to `input_tokens`
    fewest_output_tokens: int | None = None
    launches: int | None = None  # of each side
    evaluate: str | None = None  # an lm-eval task


Spec = KernelSpec | ServingSpec
SPECS: dict[str, type] = {spec.kind: spec for spec in (KernelSpec, ServingSpec)}
_FREE_KEYS = ("timeout", "launches", "layer_note")


def keys_of(spec: Spec) -> dict[str, Any]:
    return {key: _as_json(value) for key, value in asdict(spec).items()}


def with_defaults(kind: str, keys: Keys) -> dict[str, Any]:
    """With the keys that a stored run predates. `layer_note` stays out: such a run's report describes no layer."""
    return {**keys, **{key: value for key, value in _defaults(kind).items() if key not in (*keys, "layer_note")}}


def identity(kind: str, keys: Keys) -> dict[str, Any]:
    """What tells a case from others: the keys that are not at their default. Some keys change no number."""
    usual = _defaults(kind)
    return {key: value for key, value in keys.items() if key not in _FREE_KEYS and value != usual.get(key, MISSING)}


@cache
def _defaults(kind: str) -> Keys:
    known = fields(SPECS[kind]) if kind in SPECS else ()
    return {field.name: _as_json(field.default) for field in known if field.default is not MISSING}


def _as_json(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
