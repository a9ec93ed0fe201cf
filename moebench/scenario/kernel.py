"""The keys of `kind: kernel`, and how they become a case."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from moebench.backends import locate
from moebench.backends.tuned import content_hash
from moebench.errors import InputError, suggest
from moebench.formats.block_config import ModelBlock
from moebench.formats.checkpoints.producers import PRODUCERS, producer_misfit
from moebench.formats.detect import SIZE_FIELDS
from moebench.formats.facts import format_named
from moebench.formats.model_layer import ModelLayer
from moebench.formats.variants import CONSTANTS, VARIANTS, is_users, variant_named
from moebench.scenario.block import BLOCK_SIZES, block_misfit, find_block, settled_block
from moebench.scenario.case import Kind, SideCase, Size, local_path, validate
from moebench.scenario.models import ModelFacts, find_model
from moebench.scenario.reader import Given
from moebench.scenario.routing import Routing, find_routing
from moebench.specs import BLOCK_KEYS, KernelSpec
from moebench.worker.traces import SUFFIX

_NAMED_BY_VALUE = ("model", "format", "backend", "routing", "timing", "producer")


def _backend(name: str) -> str:
    name = name if ":" in name else name.lower()
    locate(name)
    return name


def _producer(name: str) -> str:
    if name.lower() not in PRODUCERS:
        raise InputError(f"unknown producer '{name}'. {suggest(name, PRODUCERS)}")
    return name.lower()


Backend = Annotated[str, AfterValidator(_backend)]
FormatName = Annotated[str, AfterValidator(lambda name: format_named(name).name)]
Positive = Annotated[Size, Field(ge=1, lt=2**31)]
Natural = Annotated[Size, Field(ge=0, lt=2**31)]
Constant = Annotated[float, Field(ge=1e-2, le=1e4)]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class KernelKeys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    weights: Annotated[Literal["seeded", "checkpoint"], Lower] | None = None
    layer: Natural | None = None
    hidden: Positive | None = None
    intermediate: Positive | None = None
    experts: Positive | None = None
    top_k: Positive | None = None
    variant: Annotated[str, AfterValidator(lambda name: variant_named(name).name)] | None = None
    swiglu_limit: Constant | None = None
    swiglu_alpha: Constant | None = None
    situ_beta: Constant | None = None
    situ_linear_beta: Annotated[float, Field(ge=0, le=1e4)] | None = None
    tp: Positive = 1
    ep: Positive = 1
    format: FormatName | None = None
    producer: Annotated[str, AfterValidator(_producer)] | None = None
    scale_shape: Annotated[Literal["scalar", "vector"], Lower] | None = None
    backend: Backend | None = None
    routing: Routing = "uniform"
    padding: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Natural = 0
    timing: Annotated[Literal["graph", "eager"], Lower] | None = None
    tokens: Natural = 1
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 120.0
    scope: Annotated[Literal["experts", "block"], Lower] = "experts"
    scoring: Annotated[Literal["softmax", "sigmoid", "sqrtsoftplus"], Lower] | None = None
    router_bias: Annotated[Literal["none", "logits", "scores"], Lower] | None = None
    expert_groups: Positive | None = None
    top_groups: Positive | None = None
    renormalize: bool | None = None
    routed_scale: Annotated[float, Field(ge=1e-2, le=1e2)] | None = None
    shared_intermediate: Natural | None = None
    shared_gate: bool | None = None
    model_hidden: Natural | None = None
    latent_norm: bool | None = None


def _build(values: Mapping[str, Given], gpu: bool) -> SideCase:
    keys = validate(KernelKeys, values)
    with _blame(values.get("model")):
        model = find_model(keys.model, values["model"].folder) if keys.model else ModelFacts("")
    real = keys.weights == "checkpoint" or (keys.weights is None and bool(model.checkpoint))
    with _blame(values.get("layer") or values.get("model")):
        layer = model.layer(real, keys.layer)
    _check_doubts(layer, model, keys, values)
    defaults = {key: field.default for key, field in KernelKeys.model_fields.items()} | layer.sizes
    block = find_block(model, real, keys.layer, keys.scope, values)
    defaults |= vars(block.config)
    defaults |= {
        "weights": "checkpoint" if model.checkpoint else "seeded",
        "variant": None if "variant" in layer.doubts else layer.variant.name,
        "timing": "graph" if gpu else "eager",
    }
    if keys.variant in (None, defaults["variant"]):
        defaults |= layer.variant.keys
    whole: dict[str, Any] = defaults | keys.model_dump(exclude_none=True) | {"model": model.label or None}
    whole |= _constants(whole, values) | settled_block(whole, values)
    _check_sizes(whole, values)
    _check_weights(whole, defaults, model, values)
    with _blame(values.get("model")):
        whole["format"] = model.format(real, keys.layer, keys.format)
    whole["backend"] = keys.backend or ("triton" if gpu else "torch")
    defaults |= {"tokens": None, "timeout": keys.timeout}  # always in a case's name, and never
    constants = variant_named(whole["variant"], whole).activation.constants
    labels = {
        key: str(value) if key in _NAMED_BY_VALUE else f"{key}={constants.get(key, value)}"
        for key, value in whole.items()
        if value != defaults[key] and (key in values or key not in BLOCK_KEYS)
    }
    shard = whole | {"intermediate": whole["intermediate"] // keys.tp, "experts": whole["experts"] // keys.ep}
    shard["shared_intermediate"] //= keys.tp
    folders = {"backend": values["backend"].folder} if "backend" in values else {}
    routing = find_routing(keys.routing, values.get("routing"))
    folders |= {"routing": values["routing"].folder} if keys.routing.endswith(SUFFIX) else {}
    labels |= {"routing": routing.label} if "routing" in labels else {}
    skip = _misfit(whole, shard) or block_misfit(whole) or routing.misfit(whole["experts"], whole["top_k"])
    users = _users_file(whole["variant"], values)
    folders |= {"variant_file": values["variant"].folder} if users else {}
    spec = KernelSpec(**shard | users, trace=routing.trace, layer_note=_note(layer, block, whole))
    return SideCase(spec, labels, folders, skip, model.checkpoint if real else None)


@contextmanager
def _blame(given: Given | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise given.error(str(error)) if given else error from None


def _check_doubts(layer: ModelLayer, model: ModelFacts, keys: KernelKeys, values: Mapping[str, Given]) -> None:
    for key, doubt in layer.doubts.items():
        if getattr(keys, key) is None:
            users = ", which may be your own FILE.py:NAME" * (key == "variant")
            raise values["model"].error(f"{model.file} {doubt}. To measure it all the same, set {key}{users}.")


def _constants(whole: dict[str, Any], values: Mapping[str, Given]) -> dict[str, float | None]:
    variant = variant_named(whole["variant"], whole)
    for key in (key for key in CONSTANTS if whole[key] is not None and key not in variant.activation.constants):
        takers = [name for name in VARIANTS if key in variant_named(name).activation.constants]
        raise values[key].error(f"{variant.name} has no {key}. Remove it, or set variant to {' or '.join(takers)}.")
    return variant.keys


def _users_file(name: str, values: Mapping[str, Given]) -> dict[str, Any]:
    """The spec's keys for a user's activation. Its hash tells one version of the reference from another."""
    if not is_users(name):
        return {}
    written, given = name.rpartition(":")[0], values["variant"]
    file = local_path(written, given.folder)
    if file is None or not file.is_file():
        raise given.error(f"the activation's file '{written}' does not exist. Paths start at {given.folder}.")
    return {"variant_file": written, "variant_hash": content_hash(file)}


def _note(layer: ModelLayer, block: ModelBlock, whole: dict[str, Any]) -> str | None:
    if whole["scope"] == "block":
        seeded = ["only the routed experts are the checkpoint's"] if whole["weights"] == "checkpoint" else []
        return "; ".join([*seeded, *block.notes, *layer.notes]) or None
    latent = layer.model_hidden and whole["hidden"] == layer.sizes.get("hidden")
    notes = [f"the experts are latent, in a model {layer.model_hidden} wide"] if latent else []
    return "; ".join([*notes, *layer.notes]) or None


def _check_sizes(whole: dict[str, Any], values: Mapping[str, Given]) -> None:
    missing = [key for key in SIZE_FIELDS if whole[key] is None]
    if missing:
        given = next(iter(values.values()))
        raise given.error(f"the layer has no {', '.join(missing)}. Give each, or a model such as qwen3-30b-a3b.")
    if whole["top_k"] > whole["experts"]:
        given = values.get("top_k") or values.get("experts") or values["model"]
        raise given.error(f"top_k {whole['top_k']} exceeds the {whole['experts']} experts. Lower it, or add experts.")


def _check_weights(whole: dict[str, Any], own: dict[str, Any], model: ModelFacts, values: Mapping[str, Given]) -> None:
    if whole["weights"] == "seeded":
        if whole["layer"] is not None and model.config is None:
            raise values["layer"].error("these weights are seeded, with no config to pick a 'layer' from. Remove it.")
    elif not model.checkpoint:
        raise values["weights"].error("the model has no weights. Give a checkpoint folder or a hub id as the model.")
    else:
        fixed = ("hidden", "intermediate", "experts", *(("variant", *CONSTANTS) if own["variant"] else ()))
        if key := next((key for key in fixed if whole[key] != own[key]), None):
            value = variant_named(own["variant"], own).activation.constants[key] if key in CONSTANTS else own[key]
            raise values[key].error(f"the checkpoint's {key} is {value}. To change it, add 'weights: seeded'.")


def _misfit(whole: dict[str, Any], shard: dict[str, Any]) -> str | None:
    """A skip and not an error, since one tp or producer may suit only some of a sweep's cases."""
    for ranks, size in (("tp", "intermediate"), ("tp", "shared_intermediate"), ("ep", "experts")):
        if whole[size] % whole[ranks]:
            return f"{ranks} {whole[ranks]} does not divide {size} {whole[size]}"
    format = format_named(whole["format"])
    unwritable = producer_misfit(format, whole["producer"]) if whole["producer"] else None
    return format.misfit(shard["hidden"], shard["intermediate"]) or unwritable


KERNEL = Kind(
    KernelKeys,
    _build,
    aliases={"batch_size": "tokens"},
    numeric=frozenset({"tokens", "tp", "ep", "seed", "layer", *SIZE_FIELDS, *BLOCK_SIZES}),
)
