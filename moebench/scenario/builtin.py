"""What a serving case means for `server: builtin`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moebench.errors import InputError
from moebench.formats.facts import format_named
from moebench.scenario.case import Case
from moebench.scenario.models import PRESETS, Model, find_model
from moebench.scenario.reader import Given
from moebench.scenario.routing import find_routing
from moebench.serving.weightless import SHAPES

MOST_SLOTS = 32


def is_seeded(model: str, weights: str) -> bool:
    return weights == "dummy" or model.lower() in PRESETS


def completed(case: Case, values: Mapping[str, Given], gpu: bool) -> Case:
    """With the defaults of a kernel case."""
    settings, name = case.settings, case.settings["model"]
    seeded = is_seeded(name, settings["weights"])
    try:
        model = find_model(name, values["model"].folder)
        format = model.format(False, None, settings["format"])
    except InputError as error:
        raise values["model"].error(str(error)) from None
    if not seeded:
        if model.checkpoint is None:
            raise values["model"].error("the model has no weights. Give a checkpoint, or add 'weights: dummy'.")
        if key := next((key for key in ("layers", "routing") if settings.get(key)), None):
            raise values[key].error(f"a real model has its own {key}. Remove the key, or add 'weights: dummy'.")
    routing = find_routing(settings.get("routing", "uniform"), values.get("routing"))
    own: dict[str, Any] = {"weights": "dummy" if seeded else "real", "format": format, "routing": None}
    own |= routing.settings if seeded else {}
    own["backend"] = settings.get("backend", "triton" if gpu else "torch")
    own["timing"] = settings.get("timing", "graph" if gpu else "eager")
    labels = case.labels | ({"routing": routing.label} if "routing" in case.labels else {})
    skip = _refusal(settings, model)
    if not skip and len(model.sizes) == 4:
        skip = format_named(format).misfit(model.sizes["hidden"], model.sizes["intermediate"])
        skip = skip or routing.misfit(model.sizes["experts"], model.sizes["top_k"])
    return replace(case, settings=settings | own, labels=labels, skip=skip)


def _refusal(settings: dict[str, Any], model: Model) -> str | None:
    """A skip and not an error, since the case may also sweep other servers, or its --set be meant for kernel cases."""
    lacking = {
        "no vision": settings["image"],
        "no paged cache, and so no prefix cache": settings["prefix_cache"],
        f"no paged cache, and at most {MOST_SLOTS} requests at once": (settings["concurrency"] or 0) > MOST_SLOTS,
        f"no decoder for {model.label}": model.config is None and model.label not in SHAPES,
    }
    what = next((what for what, asked in lacking.items() if asked), None)
    return what and f"the built-in server has {what}: use a real server, such as vllm"
