"""The keys of `kind: kernel`, and how they become a case."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from moebench.backends import locate
from moebench.errors import InputError, suggest
from moebench.formats.checkpoints.producers import PRODUCERS, producer_misfit
from moebench.formats.detect import SIZE_FIELDS
from moebench.formats.facts import format_named
from moebench.scenario.case import Kind, SideCase, Size, validate
from moebench.scenario.models import ModelFacts, find_model
from moebench.scenario.reader import Given
from moebench.scenario.routing import Routing, find_routing
from moebench.specs import KernelSpec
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
    variant: Annotated[Literal["swiglu", "gpt-oss", "llama4"], Lower] | None = None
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


def _build(values: Mapping[str, Given], gpu: bool) -> SideCase:
    keys = validate(KernelKeys, values)
    with _blame(values.get("model")):
        model = find_model(keys.model, values["model"].folder) if keys.model else ModelFacts("", {})
    defaults = {key: field.default for key, field in KernelKeys.model_fields.items()} | model.sizes
    defaults |= {
        "weights": "checkpoint" if model.checkpoint else "seeded",
        "variant": model.variant,
        "timing": "graph" if gpu else "eager",
    }
    whole: dict[str, Any] = defaults | keys.model_dump(exclude_none=True) | {"model": model.label or None}
    _check_sizes(whole, model, values)
    _check_weights(whole, defaults, model, values)
    real = whole["weights"] == "checkpoint"
    with _blame(values.get("model")):
        whole["format"] = model.format(real, keys.layer, keys.format)
    whole["backend"] = keys.backend or ("triton" if gpu else "torch")
    defaults |= {"tokens": None, "timeout": keys.timeout}  # always in a case's name, and never
    labels = {
        key: str(value) if key in _NAMED_BY_VALUE else f"{key}={value}"
        for key, value in whole.items()
        if value != defaults[key]
    }
    shard = whole | {"intermediate": whole["intermediate"] // keys.tp, "experts": whole["experts"] // keys.ep}
    folders = {"backend": values["backend"].folder} if "backend" in values else {}
    routing = find_routing(keys.routing, values.get("routing"))
    folders |= {"routing": values["routing"].folder} if keys.routing.endswith(SUFFIX) else {}
    labels |= {"routing": routing.label} if "routing" in labels else {}
    skip = _misfit(whole, shard) or routing.misfit(whole["experts"], whole["top_k"])
    return SideCase(KernelSpec(**shard, trace=routing.trace), labels, folders, skip, model.checkpoint if real else None)


@contextmanager
def _blame(given: Given | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise given.error(str(error)) if given else error from None


def _check_sizes(whole: dict[str, Any], model: ModelFacts, values: Mapping[str, Given]) -> None:
    missing = [key for key in SIZE_FIELDS if whole[key] is None]
    if missing and model.file:
        fields = " or ".join(SIZE_FIELDS[missing[0]])
        raise values["model"].error(f"{model.file} has no {fields}. Is it a MoE model? If so, set {missing[0]}.")
    if missing:
        given = next(iter(values.values()))
        raise given.error(f"the layer has no {', '.join(missing)}. Give each, or a model such as qwen3-30b-a3b.")
    if whole["top_k"] > whole["experts"]:
        given = values.get("top_k") or values.get("experts") or values["model"]
        raise given.error(f"top_k {whole['top_k']} exceeds the {whole['experts']} experts. Lower it, or add experts.")


def _check_weights(whole: dict[str, Any], own: dict[str, Any], model: ModelFacts, values: Mapping[str, Given]) -> None:
    if whole["weights"] == "seeded":
        if whole["layer"] is not None:
            raise values["layer"].error("'layer' picks from a checkpoint, but these weights are seeded. Remove it.")
    elif not model.checkpoint:
        raise values["weights"].error("the model has no weights. Give a checkpoint folder or a hub id as the model.")
    elif key := next((key for key in ("hidden", "intermediate", "experts", "variant") if whole[key] != own[key]), None):
        raise values[key].error(f"the checkpoint's {key} is {own[key]}. To change it, add 'weights: seeded'.")


def _misfit(whole: dict[str, Any], shard: dict[str, Any]) -> str | None:
    """A skip and not an error, since one tp or producer may suit only some of a sweep's cases."""
    for ranks, size in (("tp", "intermediate"), ("ep", "experts")):
        if whole[size] % whole[ranks]:
            return f"{ranks} {whole[ranks]} does not divide {size} {whole[size]}"
    format = format_named(whole["format"])
    unwritable = producer_misfit(format, whole["producer"]) if whole["producer"] else None
    return format.misfit(shard["hidden"], shard["intermediate"]) or unwritable


KERNEL = Kind(
    KernelKeys,
    _build,
    aliases={"batch_size": "tokens"},
    numeric=frozenset({"tokens", "tp", "ep", "seed", "layer", *SIZE_FIELDS}),
)
