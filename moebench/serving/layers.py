"""The MoE layers of a served model, read from its config.json if that is on this machine."""

import re
from contextlib import suppress
from pathlib import Path

from moebench.formats.detect import format_of, moe_layers_of, read_object
from moebench.formats.model_layer import layer_of
from moebench.formats.variants import SWIGLU
from moebench.results.serving import MoeLayers
from moebench.serving.launchers.base import ServerSpec

# Flags with which a layer's shape or format is no longer the config's.
_RESHAPING = re.compile(r"-tp|-dp|-q$|--(\w+-)+parallel|--quantization|--dtype|--hf-overrides|--config")


def moe_layers(spec: ServerSpec) -> MoeLayers | None:
    """Only for the servers whose kernel is also a backend."""
    flags = (word.partition("=")[0].replace("_", "-") for word in spec.arguments)
    if spec.server not in ("builtin", "vllm") or spec.model is None or spec.tp > 1 or any(map(_RESHAPING.match, flags)):
        return None
    with suppress(ValueError):  # a model without experts, or of an unknown format, is still served
        if file := _config_file(spec.model):
            config = read_object(file)
            layers = [layer_of(config, index).certain() for index in moe_layers_of(config) or [0]]
            if any(layer != layers[0] or layer.variant != SWIGLU for layer in layers):
                return None  # only a kernel case of plain SwiGLU is linked, and one stands for all layers
            sizes = layers[0].sizes
            format = (spec.engine and spec.engine.format) or format_of(config, file.parent).name
            return MoeLayers.model_validate(sizes | {"count": len(moe_layers_of(config)), "format": format})
    return None


def _config_file(model: str) -> Path | None:
    if Path(model).is_absolute():
        return Path(model, "config.json")
    from huggingface_hub import try_to_load_from_cache  # slow to import

    found = try_to_load_from_cache(model, "config.json")
    return Path(found) if isinstance(found, str) else None
