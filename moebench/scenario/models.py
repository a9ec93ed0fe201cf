"""A model's MoE shape, from a preset or from the fields of any config.json."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moebench.errors import InputError, suggest
from moebench.files import user_path
from moebench.formats.checkpoints.locate import has_weights, open_checkpoint
from moebench.formats.detect import SIZE_FIELDS, family_of, format_of, read_object, text_config
from moebench.formats.facts import format_named


@dataclass(frozen=True)
class ModelFacts:
    label: str
    sizes: dict[str, int]  # hidden, intermediate, experts, top_k; a config may lack some
    config: dict[str, Any] | None = None
    file: Path | None = None
    variant: str = "swiglu"
    checkpoint: str | None = None  # a folder or hub id that holds weights

    def format(self, real_weights: bool, layer: int | None, given: str | None) -> str:
        """The given format, or else the model's own. A local checkpoint is checked here, before anything starts."""
        if real_weights and self.checkpoint and Path(self.checkpoint).is_absolute():
            own = _stored_format(Path(self.checkpoint), layer, given)
            return given or own
        if given or self.config is None or self.file is None:
            return given or "bf16"
        return format_of(self.config, self.file.parent).name


PRESETS = {  # in the order of SIZE_FIELDS
    "deepseek-v3": (7168, 2048, 256, 8),
    "glm-4.5-air": (4096, 1408, 128, 8),
    "gpt-oss-120b": (2880, 2880, 128, 4),
    "gpt-oss-20b": (2880, 2880, 32, 4),
    "granite-3.1-1b-a400m": (1024, 512, 32, 8),
    "kimi-k2": (7168, 2048, 384, 8),
    "llama-4-scout": (5120, 8192, 16, 1),
    "mixtral-8x7b": (4096, 14336, 8, 2),
    "olmoe-1b-7b": (2048, 1024, 64, 8),
    "qwen3-235b-a22b": (4096, 1536, 128, 8),
    "qwen3-30b-a3b": (2048, 768, 128, 8),
    "qwen3.5-35b-a3b": (2048, 512, 256, 8),
    "qwen3.6-35b-a3b": (2048, 512, 256, 8),
    "tiny": (256, 128, 8, 2),  # no real model: small enough for a CPU
}
_PRESET_VARIANTS = {"gpt-oss-120b": "gpt-oss", "gpt-oss-20b": "gpt-oss", "llama-4-scout": "llama4"}
_FAMILY_VARIANTS = {"gpt_oss": "gpt-oss", "llama4": "llama4"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@cache
def find_model(name: str, folder: Path) -> ModelFacts:
    if name.lower() in PRESETS:
        sizes = dict(zip(SIZE_FIELDS, PRESETS[name.lower()], strict=True))
        return ModelFacts(name.lower(), sizes, variant=_PRESET_VARIANTS.get(name.lower(), "swiglu"))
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


def _from_config(label: str, file: Path, checkpoint: str | None) -> ModelFacts:
    config = read_object(file)
    fields, sizes = text_config(config), {}
    for key, names in SIZE_FIELDS.items():
        name = next((name for name in names if fields.get(name) is not None), None)
        if name is None:
            continue
        if type(fields[name]) not in (int, float) or not 1 <= fields[name] < 2**31 or fields[name] % 1:
            raise InputError(f"{file}: {name} is {fields[name]!r}, but it should be a positive whole number.")
        sizes[key] = int(fields[name])
    return ModelFacts(label, sizes, config, file, _FAMILY_VARIANTS.get(family_of(config), "swiglu"), checkpoint)


@cache
def _stored_format(folder: Path, layer: int | None, given: str | None) -> str:
    return open_checkpoint(folder, layer, format_named(given) if given else None).format.name


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import
    from huggingface_hub.errors import EntryNotFoundError

    try:
        with suppress(EntryNotFoundError):
            hf_hub_download(repository, "hf_quant_config.json")  # some ModelOpt models name their format only there
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub client raises its own, its HTTP library's and OS errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model '{repository}' is no local path, and the hub gave no config.json for it: {cause} "
            "Check the name, or give a local folder."
        ) from None
