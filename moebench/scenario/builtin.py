"""What a serving case means for `server: builtin`."""

from collections.abc import Mapping
from dataclasses import replace

from moebench.errors import InputError
from moebench.formats.facts import format_named
from moebench.scenario.case import SideCase
from moebench.scenario.models import PRESETS, ModelFacts, find_model
from moebench.scenario.reader import Given
from moebench.scenario.routing import find_routing
from moebench.serving.weightless import SHAPES
from moebench.specs import ServingSpec

MOST_SLOTS = 32


def is_seeded(model: str, weights: str) -> bool:
    return weights == "dummy" or model.lower() in PRESETS


def completed(case: SideCase, values: Mapping[str, Given], gpu: bool) -> SideCase:
    """With the defaults of a kernel case."""
    spec, name = case.serving, str(case.spec.model)
    seeded = is_seeded(name, spec.weights)
    try:
        model = find_model(name, values["model"].folder)
        format = model.format(False, None, spec.format)
    except InputError as error:
        raise values["model"].error(str(error)) from None
    if not seeded:
        if model.checkpoint is None:
            raise values["model"].error("the model has no weights. Give a checkpoint, or add 'weights: dummy'.")
        if key := next((key for key in ("layers", "experts", "routing") if getattr(spec, key)), None):
            raise values[key].error(f"a real model has its own {key}. Remove the key, or add 'weights: dummy'.")
    routing = find_routing(spec.routing or "uniform", values.get("routing"))
    spec = replace(spec, weights="dummy" if seeded else "real", format=format)
    spec = replace(spec, routing=spec.routing or "uniform", trace=routing.trace) if seeded else spec
    backend, timing = ("triton", "graph") if gpu else ("torch", "eager")
    spec = replace(spec, backend=spec.backend or backend, timing=spec.timing or timing)
    labels = case.labels | ({"routing": routing.label} if "routing" in case.labels else {})
    skip = _refusal(spec, model)
    if not skip and spec.experts and spec.experts < model.sizes.get("top_k", 0):
        skip = f"each token takes {model.sizes['top_k']} experts, and the case has {spec.experts}"
    if not skip and len(model.sizes) == 4:
        skip = format_named(format).misfit(model.sizes["hidden"], model.sizes["intermediate"])
        skip = skip or routing.misfit(spec.experts or model.sizes["experts"], model.sizes["top_k"])
    return replace(case, spec=spec, labels=labels, skip=skip)


def _refusal(spec: ServingSpec, model: ModelFacts) -> str | None:
    """A skip and not an error, since the case may also sweep other servers, or its --set be meant for kernel cases."""
    lacking = {
        "no vision": spec.image,
        "no tensor parallelism": spec.tp > 1,
        "no paged cache, and so no prefix cache": spec.prefix_cache,
        f"no paged cache, and at most {MOST_SLOTS} requests at once": (spec.concurrency or 0) > MOST_SLOTS,
        f"no decoder for {model.label}": model.config is None and model.label not in SHAPES,
    }
    what = next((what for what, asked in lacking.items() if asked), None)
    return what and f"the built-in server has {what}: use a real server, such as vllm"
