"""The keys of `kind: kernel`, and how they become a case."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from moebench.backends import locate
from moebench.errors import InputError, suggest
from moebench.formats.detect import format_of
from moebench.formats.facts import format_named
from moebench.scenario.case import Case, Kind, Size, validate
from moebench.scenario.models import FIELDS, Model, find_model
from moebench.scenario.reader import Given

ROUTINGS = ("uniform", "balanced", "zipf-1.2", "last")


def _routing(name: str) -> str:
    name = "zipf-1.2" if name.lower() == "zipf" else name.lower()
    if match := re.fullmatch(r"zipf-(\d{1,2}(\.\d+)?)", name):
        return f"zipf-{float(match[1]):g}"
    if name not in ROUTINGS:
        raise InputError(f"unknown routing '{name}'. {suggest(name, ROUTINGS)}")
    return name


def _backend(name: str) -> str:
    name = name if ":" in name else name.lower()
    locate(name)
    return name


Positive = Annotated[Size, Field(ge=1, lt=2**31)]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class KernelKeys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    hidden: Positive | None = None
    intermediate: Positive | None = None
    experts: Positive | None = None
    top_k: Positive | None = None
    tp: Positive = 1
    ep: Positive = 1
    format: Annotated[str, AfterValidator(lambda name: format_named(name).name)] | None = None
    backend: Annotated[str, AfterValidator(_backend)] | None = None
    routing: Annotated[str, AfterValidator(_routing)] = "uniform"
    padding: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    timing: Annotated[Literal["graph", "eager"], Lower] | None = None
    tokens: Annotated[Size, Field(ge=0, lt=2**31)] = 1
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 120.0


def _build(values: Mapping[str, Given], gpu: bool) -> Case:
    keys = validate(KernelKeys, values)
    model = _model(keys, values)
    sizes = model.sizes | {key: size for key in FIELDS if (size := getattr(keys, key)) is not None}
    _check_sizes(sizes, model, values)
    format = keys.format or _own_format(model, values)
    shard = sizes | {"intermediate": sizes["intermediate"] // keys.tp, "experts": sizes["experts"] // keys.ep}
    settings = keys.model_dump() | shard
    settings |= {
        "model": model.label or None,
        "format": format,
        "backend": keys.backend or ("triton" if gpu else "torch"),
        "timing": keys.timing or ("graph" if gpu else "eager"),
    }
    defaults = {key: field.default for key, field in KernelKeys.model_fields.items()}
    defaults |= model.sizes | {"timing": "graph" if gpu else "eager", "tokens": None, "timeout": keys.timeout}
    labels = {
        key: str(value) if key in ("model", "format", "backend", "routing", "timing") else f"{key}={value}"
        for key, value in (settings | sizes).items()
        if value != defaults[key]
    }
    folders = {"backend": values["backend"].folder} if "backend" in values else {}
    skip = _misfit(keys, sizes) or format_named(format).misfit(shard["hidden"], shard["intermediate"])
    return Case("kernel", settings, labels, folders, skip)


def _model(keys: KernelKeys, values: Mapping[str, Given]) -> Model:
    try:
        return find_model(keys.model, values["model"].folder) if keys.model else Model("", {})
    except InputError as error:
        raise values["model"].error(str(error)) from None


def _own_format(model: Model, values: Mapping[str, Given]) -> str:
    if model.config is None or model.file is None:
        return "bf16"
    try:
        return format_of(model.config, model.file.parent).name
    except InputError as error:
        raise values["model"].error(str(error)) from None


def _check_sizes(sizes: dict[str, int], model: Model, values: Mapping[str, Given]) -> None:
    missing = [key for key in FIELDS if key not in sizes]
    if missing and model.file:
        fields = " or ".join(FIELDS[missing[0]])
        raise values["model"].error(f"{model.file} has no {fields}. Is it a MoE model? If so, set {missing[0]}.")
    if missing:
        given = next(iter(values.values()))
        raise given.error(f"the layer has no {', '.join(missing)}. Give each, or a model such as qwen3-30b-a3b.")
    if sizes["top_k"] > sizes["experts"]:
        given = values.get("top_k") or values.get("experts") or values["model"]
        raise given.error(f"top_k {sizes['top_k']} exceeds the {sizes['experts']} experts. Lower it, or add experts.")


def _misfit(keys: KernelKeys, sizes: dict[str, int]) -> str | None:
    """A skip and not an error, since one tp may suit only some of a sweep's models."""
    for key, ranks, size in (("tp", keys.tp, "intermediate"), ("ep", keys.ep, "experts")):
        if sizes[size] % ranks:
            return f"{key} {ranks} does not divide {size} {sizes[size]}"
    return None


KERNEL = Kind(
    KernelKeys,
    _build,
    aliases={"batch_size": "tokens"},
    numeric=frozenset({"tokens", "tp", "ep", "seed", *FIELDS}),
)
