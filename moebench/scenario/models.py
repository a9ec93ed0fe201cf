"""A model's MoE shape, from a preset or from the fields of any config.json."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from moebench.errors import InputError, suggest
from moebench.files import user_path
from moebench.formats.block_config import ModelBlock, block_of, unknown_block
from moebench.formats.block_families import GEMMA_ROUTER
from moebench.formats.checkpoints.locate import has_weights, open_checkpoint
from moebench.formats.detect import (
    QUANTIZATION_FILES,
    SIZE_FIELDS,
    formats_by_layer,
    known_format,
    read_object,
    usual_layers,
)
from moebench.formats.facts import Format, format_named
from moebench.formats.model_layer import ModelLayer, layer_of, usual_layer
from moebench.formats.variants import variant_named
from moebench.specs import BlockConfig


@dataclass(frozen=True, eq=False)
class ModelFacts:
    label: str
    preset: ModelLayer = field(default_factory=lambda: ModelLayer({}))  # where there is no config
    config: dict[str, Any] | None = None
    file: Path | None = None
    checkpoint: str | None = None  # a folder or hub id that holds weights
    preset_block: ModelBlock = field(default_factory=ModelBlock)

    @property
    def sizes(self) -> dict[str, int]:
        return self.layer(False, None).sizes

    def layer(self, real_weights: bool, index: int | None) -> ModelLayer:
        """Without an index, a checkpoint gives its first layer with experts, and a config its commonest kind."""
        return self.preset if self.config is None else _layer(self, real_weights, index)[1]

    def block(self, real_weights: bool, index: int | None) -> ModelBlock:
        return self.preset_block if self.config is None else block_of(self.layer(real_weights, index), index)

    def format(self, real_weights: bool, layer: int | None, given: str | None) -> str:
        """The given format, or else the model's own. A local checkpoint is checked here, before anything starts."""
        if real_weights and self.checkpoint and Path(self.checkpoint).is_absolute():
            own = _stored_format(Path(self.checkpoint), layer, given)
            return given or own
        if given or self.config is None:
            return given or "bf16"
        formats = _formats(self)
        return known_format(formats.get(_layer(self, real_weights, layer)[0], formats[usual_layers(formats)[0]])).name


PRESETS = {  # in the order of SIZE_FIELDS
    "deepseek-v3": (7168, 2048, 256, 8),
    "deepseek-v4-flash": (4096, 2048, 256, 6),
    "deepseek-v4-pro": (7168, 3072, 384, 6),
    "gemma-4-26b-a4b": (2816, 704, 128, 8),
    "glm-4.5-air": (4096, 1408, 128, 8),
    "glm-5": (6144, 2048, 256, 8),
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "granite-3.1-1b-a400m": (1024, 512, 32, 8),
    "kimi-k2": (7168, 2048, 384, 8),
    "kimi-k2.5": (7168, 2048, 384, 8),
    "kimi-k3": (3584, 3072, 896, 16),
    "llama-4-scout": (5120, 8192, 16, 1),
    "minimax-m2.5": (3072, 1536, 256, 8),
    "minimax-m3": (6144, 3072, 128, 4),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "nemotron-3-nano": (2688, 1856, 128, 6),
    "nemotron-3-super": (1024, 2688, 512, 22),
    "nemotron-3-ultra": (2048, 5120, 512, 22),
    "olmoe-1b-7b": (2048, 1024, 64, 8),
    "qwen3-235b-a22b": (4096, 1536, 128, 8),
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "qwen3.5-35b-a3b": (2048, 512, 256, 8),
    "qwen3.6-35b-a3b": (2048, 512, 256, 8),
    "tiny": (256, 128, 8, 2),  # no real model: small enough for a CPU
}
PRESET_VARIANTS = {  # each with its own constants
    **dict.fromkeys(("deepseek-v4-flash", "deepseek-v4-pro"), "swiglu-clamp"),
    **dict.fromkeys(("gpt-oss-120b", "gpt-oss-20b"), "gpt-oss"),
    **dict.fromkeys(("nemotron-3-nano", "nemotron-3-super", "nemotron-3-ultra"), "relu2"),
    "gemma-4-26b-a4b": "geglu-tanh",
    "kimi-k3": "situ",
    "llama-4-scout": "llama4",
    "minimax-m3": "swigluoai",
}
_LATENT_PRESETS = {"kimi-k3": 7168, "nemotron-3-super": 4096, "nemotron-3-ultra": 8192}  # the model's own width
_biased = partial(BlockConfig, scoring="sigmoid", router_bias="scores")
_PRESET_BLOCKS = {  # the others have a softmax router that renormalizes, and no shared expert
    "deepseek-v3": _biased(expert_groups=8, top_groups=4, routed_scale=2.5, shared_intermediate=2048),
    "deepseek-v4-flash": _biased(scoring="sqrtsoftplus", routed_scale=1.5, shared_intermediate=2048),
    "deepseek-v4-pro": _biased(scoring="sqrtsoftplus", routed_scale=2.5, shared_intermediate=3072),
    "glm-4.5-air": _biased(shared_intermediate=1408),
    "glm-5": _biased(routed_scale=2.5, shared_intermediate=2048),
    **dict.fromkeys(("gpt-oss-120b", "gpt-oss-20b"), BlockConfig(router_bias="logits")),
    **dict.fromkeys(("kimi-k2", "kimi-k2.5"), _biased(routed_scale=2.827, shared_intermediate=2048)),
    "kimi-k3": _biased(shared_intermediate=6144, latent_norm=True),
    "llama-4-scout": BlockConfig(scoring="sigmoid", renormalize=False, shared_intermediate=8192),
    "minimax-m2.5": _biased(),
    "minimax-m3": _biased(routed_scale=2.0, shared_intermediate=3072),
    "nemotron-3-nano": _biased(routed_scale=2.5, shared_intermediate=3712),
    "nemotron-3-super": _biased(routed_scale=5.0, shared_intermediate=5376),
    "nemotron-3-ultra": _biased(routed_scale=5.0, shared_intermediate=10240),
    "olmoe-1b-7b": BlockConfig(renormalize=False),
    **dict.fromkeys(("qwen3.5-35b-a3b", "qwen3.6-35b-a3b"), BlockConfig(shared_intermediate=512, shared_gate=True)),
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@cache
def find_model(name: str, folder: Path) -> ModelFacts:
    if (preset := name.lower()) in PRESETS:
        sizes = dict(zip(SIZE_FIELDS, PRESETS[preset], strict=True))
        variant = variant_named(PRESET_VARIANTS.get(preset, "swiglu"))
        layer = ModelLayer(sizes, variant, model_hidden=_LATENT_PRESETS.get(preset))
        return ModelFacts(preset, layer, preset_block=_preset_block(preset))
    for start in (folder, Path.cwd()):
        path = start / user_path(name)
        if os.path.exists(path):  # noqa: PTH110 - pathlib raises on a name that is too long
            file = (path / "config.json" if path.is_dir() else path).absolute()
            label = file.parent.resolve().name if file.name == "config.json" else file.stem
            return _from_config(label, file, str(file.parent) if path.is_dir() and has_weights(path) else None)
    if _HUB_ID.fullmatch(name) and not name.endswith(".json") and not (folder / name).parent.is_dir():
        return _from_config(name, _download_config(name), name)
    if "/" in name or name.endswith(".json"):
        raise InputError(f"model '{name}' does not exist. Relative paths start at {folder}.")
    raise InputError(f"unknown model '{name}'. {suggest(name, PRESETS)} A config.json, folder or hub id also works.")


def _preset_block(preset: str) -> ModelBlock:
    if preset.startswith("gemma-4"):
        return unknown_block(GEMMA_ROUTER)
    return ModelBlock(replace(_PRESET_BLOCKS.get(preset, BlockConfig()), model_hidden=_LATENT_PRESETS.get(preset, 0)))


def _from_config(label: str, file: Path, checkpoint: str | None) -> ModelFacts:
    return ModelFacts(label, config=read_object(file), file=file, checkpoint=checkpoint)


@cache
def _layer(model: ModelFacts, real_weights: bool, index: int | None) -> tuple[int, ModelLayer]:
    assert model.config is not None
    formats, note = _formats(model), None
    if index is None:
        index, note = (min(formats), None) if real_weights else usual_layer(model.config, formats)
    elif index not in formats and not real_weights:
        raise InputError(f"layer {index} of {model.label} has no experts. Set layer to one such as {min(formats)}.")
    layer = layer_of(model.config, index)
    return index, replace(layer, notes=(*layer.notes, note)) if note else layer


@cache
def _formats(model: ModelFacts) -> dict[int, Format | str]:
    assert model.config is not None and model.file
    return formats_by_layer(model.config, model.file.parent)


@cache
def _stored_format(folder: Path, layer: int | None, given: str | None) -> str:
    return open_checkpoint(folder, layer, format_named(given) if given else None).format.name


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import
    from huggingface_hub.errors import EntryNotFoundError

    try:
        for name in QUANTIZATION_FILES:
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, name)
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub client raises its own, its HTTP library's and OS errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model '{repository}' is no local path, and the hub gave no config.json for it: {cause} "
            "Check the name, or give a local folder."
        ) from None
