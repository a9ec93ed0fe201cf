"""A model's MoE shape, from a preset or from the fields of any config.json."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from moebench.errors import InputError, suggest
from moebench.files import read_json


@dataclass(frozen=True)
class Model:
    label: str
    sizes: dict[str, int]  # hidden, intermediate, experts, top_k; a config may lack some
    config: dict[str, Any] | None = None
    file: Path | None = None


FIELDS = {  # our key to the config's fields, in order of preference
    "hidden": ("hidden_size",),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k"),
}
PRESETS = {  # in the order of FIELDS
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
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@cache
def find_model(name: str, folder: Path) -> Model:
    if name.lower() in PRESETS:
        return Model(name.lower(), dict(zip(FIELDS, PRESETS[name.lower()], strict=True)))
    for start in (folder, Path.cwd()):
        path = start / Path(name).expanduser()
        if path.exists():
            file = (path / "config.json" if path.is_dir() else path).absolute()
            return _from_config(file.parent.resolve().name if file.name == "config.json" else file.stem, file)
    if _HUB_ID.fullmatch(name) and not name.endswith(".json") and not (folder / name).parent.is_dir():
        return _from_config(name, _download_config(name))
    if "/" in name or name.endswith(".json"):
        raise InputError(f"model '{name}' does not exist. Relative paths start at {folder}.")
    raise InputError(f"unknown model '{name}'. {suggest(name, PRESETS)} A config.json, folder or hub id also works.")


def _from_config(label: str, file: Path) -> Model:
    config = read_json(file, limit_mib=64)
    if not isinstance(config, dict):
        raise InputError(f"{file}: not a model config: it should hold one JSON object.")
    nested = config.get("text_config")
    fields = config | nested if isinstance(nested, dict) else config
    sizes = {}
    for key, names in FIELDS.items():
        name = next((name for name in names if fields.get(name) is not None), None)
        if name is None:
            continue
        if type(fields[name]) is not int or fields[name] < 1:
            raise InputError(f"{file}: {name} is {fields[name]!r}, but it should be a positive whole number.")
        sizes[key] = fields[name]
    return Model(label, sizes, config, file)


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub client raises its own, its HTTP library's and OS errors
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model '{repository}' is no local path, and the hub gave no config.json for it: {cause} "
            "Check the name, or give a local folder."
        ) from None
