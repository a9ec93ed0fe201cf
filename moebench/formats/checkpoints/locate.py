"""Finds one layer's experts in a folder or on the hub, from configs and file headers alone. Needs no torch."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from moebench.errors import InputError
from moebench.formats.checkpoints.producers import PRODUCERS, producers_of
from moebench.formats.detect import QUANTIZATION_FILES, Config, family_of, format_of, quantization_of, read_object
from moebench.formats.facts import Format
from moebench.formats.model_layer import layer_of

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_MODEL_FILES = (  # that a model may lack
    *(INDEX, *QUANTIZATION_FILES, "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
# The names of an expert's projections, or of those of all experts if they are stacked. The first that exists tells.
PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("up_proj", "down_proj"))
STACKED = (("gate_up_proj", "down_proj"), ("input_linear", "output_linear"), ("up_proj", "down_proj"))
_EXPERT_TENSOR = re.compile(
    r"(?P<prefix>(?:\w+\.)*?layers\.(?P<layer>\d+)\.(?:(?:\w+\.)?experts|block_sparse_moe(?=\.input_linear))\.)"
    r"(?:\d+\.(?P<single>gate_proj|w1|up_proj)\.|gate_up_proj|input_linear|up_proj)"
)


@dataclass(frozen=True)
class Checkpoint:
    """Where one layer's experts are, and how they are stored."""

    folder: Path
    config: Config
    layer: int
    format: Format
    producer: str
    sizes: tuple[int, int, int]  # experts, hidden, intermediate
    prefix: str  # such as model.layers.3.mlp.experts.
    projections: tuple[str, ...]  # one of PROJECTIONS or of STACKED
    files: dict[str, Path]  # of each tensor under the prefix
    stacked: bool = False

    @property
    def gated(self) -> bool:
        return self.projections[0] != "up_proj"

    def misfit(self, tp: int, ep: int, format: Format | None = None) -> str | None:
        """Why rank 0's shard cannot be cut from it, and then held in `format`, if it cannot."""
        experts, hidden, intermediate = self.sizes
        if experts % ep:
            return f"ep is {ep}, which does not divide the {experts} experts"
        if intermediate % tp:
            return f"tp is {tp}, which does not divide the intermediate size {intermediate}"
        return self.format.misfit(hidden, intermediate // tp) or (format or self.format).misfit(
            hidden, intermediate // tp
        )


def has_weights(folder: Path) -> bool:
    """Whether the folder holds more of a model than its config. Pickled weights count: opening them is an error."""
    return (folder / INDEX).is_file() or bool(_weight_files(folder) or _pickles(folder))


def fetch_checkpoint(model: str | Path, layer: int | None = None, format: Format | None = None) -> Checkpoint:
    """As `open_checkpoint`, but `model` may be a hub id, of which only the layer's shards are downloaded."""
    if Path(model).exists() or isinstance(model, Path):
        return open_checkpoint(Path(model), layer, format)
    config = _download(model, "config.json", None)
    if config is None:
        raise InputError(f"the hub model '{model}' has no config.json. Give a model in transformers' layout.")
    revision = config.parent.name  # one commit for all files, so that they land in one folder
    for name in QUANTIZATION_FILES:
        _download(model, name, revision)
    if not _download(model, INDEX, revision) and not _download(model, SINGLE_FILE, revision):
        raise InputError(f"the hub model '{model}' has no {SINGLE_FILE} and no {INDEX}. Only safetensors are read.")
    return _open(config.parent, layer, format, lambda name: _download(model, name, revision))


def fetch_model(repository: str, weights: bool) -> Path:
    """The folder of a hub model, with its config, and if asked for, all of its weights and its tokenizer."""
    config = _download(repository, "config.json", None)
    if config is None:
        raise InputError(f"the hub model '{repository}' has no config.json. Give a model in transformers' layout.")
    if weights:
        found = {name for name in _MODEL_FILES if _download(repository, name, config.parent.name)}
        for shard in sorted(set(_shards(config.parent).values())) if INDEX in found else [SINGLE_FILE]:
            _download(repository, shard, config.parent.name)
    return config.parent


def open_checkpoint(
    folder: Path, layer: int | None = None, format: Format | None = None, drafter: bool = False
) -> Checkpoint:
    """The default layer is the first with experts. `format` counts only where the config does not tell it.

    With `drafter`, the layers are those of the model's MTP head.
    """
    return _open(folder.absolute(), layer, format, lambda name: None, drafter)


def tensor_files(folder: Path) -> dict[str, Path]:
    """Every tensor's file. Each file is checked, and what the index lists but the file lacks is left out."""
    files = sorted({folder / shard for shard in _shards(folder).values()})
    return {name: file for file in files for name in _tensor_names(file)}


def _open(
    folder: Path, layer: int | None, given: Format | None, fetch: Callable[[str], object], drafter: bool = False
) -> Checkpoint:
    config = read_object(folder / "config.json")
    shard_of = {name: shard for name, shard in _shards(folder).items() if name.startswith("mtp.") == drafter}
    found = _experts_of_layer(folder, shard_of, layer)
    prefix, stacked = found["prefix"], not found["single"]
    shard_of = {name: shard for name, shard in shard_of.items() if name.startswith(prefix)}
    start, layouts = (prefix, STACKED) if stacked else (f"{prefix}0.", PROJECTIONS)
    there = (names for names in layouts if any(name.startswith(start + names[0]) for name in shard_of))
    projections = next(there, layouts[0])
    try:
        format = format_of(config, folder, [start + projections[0], start + projections[-1]])
    except InputError:
        if given is None:
            raise
        format = given
    producer, sizes = _producer(config, folder, format), _sizes(config, folder, int(found["layer"]))
    if any(name.startswith(f"{prefix}{sizes[0]}.") for name in shard_of):
        raise InputError(
            f"{folder}: config.json says {sizes[0]} experts, but {prefix}{sizes[0]} exists. Mend the file."
        )
    for shard in sorted(set(shard_of.values())):
        fetch(shard)
        present = set(_tensor_names(folder / shard))
        if missing := next((name for name in shard_of if shard_of[name] == shard and name not in present), None):
            raise InputError(f"{folder / shard} lacks the tensor {missing}, which {INDEX} lists. Download it again.")
    files = {name: folder / shard for name, shard in shard_of.items()}
    return Checkpoint(folder, config, int(found["layer"]), format, producer, sizes, prefix, projections, files, stacked)


def _shards(folder: Path) -> dict[str, str]:
    """Each tensor's file."""
    if (folder / INDEX).is_file():
        listed = read_object(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict) or not all(isinstance(shard, str) for shard in listed.values()):
            raise InputError(f"{folder / INDEX} has no weight_map of tensors to files. Download it again.")
        for shard in map(PurePosixPath, set(listed.values())):
            if shard.is_absolute() or ".." in shard.parts:
                raise InputError(f"{folder / INDEX} names {shard}, outside its folder. Get an intact copy of it.")
        return listed
    if files := _weight_files(folder):
        return {name: file.name for file in files for name in _tensor_names(file)}
    if pickles := _pickles(folder):
        raise InputError(f"{pickles[0]} is a pickle, which can run code and is never read. Convert it to safetensors.")
    raise InputError(f"{folder} has no {SINGLE_FILE} and no {INDEX}. Give a folder with weights.")


def _weight_files(folder: Path) -> list[Path]:
    """Other safetensors files may lie beside the weights."""
    return [folder / SINGLE_FILE] if (folder / SINGLE_FILE).is_file() else sorted(folder.glob("*model*.safetensors"))


def _pickles(folder: Path) -> list[Path]:
    return sorted(file for pattern in ("*model*.bin", "*.pt", "*.pth") for file in folder.glob(pattern))


def _tensor_names(file: Path) -> list[str]:
    """Opening checks the header against the file's length."""
    if not file.is_file():
        raise InputError(f"{file} is missing, and it holds some of the layer's tensors. Download it.")
    try:
        with safe_open(file, framework="numpy") as opened:
            return list(opened.keys())
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is truncated or no safetensors file ({error}). Download it again.") from None


def _experts_of_layer(folder: Path, names: dict[str, str], layer: int | None) -> re.Match[str]:
    by_layer = {int(match["layer"]): match for name in names if (match := _EXPERT_TENSOR.match(name))}
    if not by_layer:
        raise InputError(f"{folder} has no tensors of experts in a known layout. Is it a MoE model?")
    if layer is None or layer in by_layer:
        return by_layer[min(by_layer) if layer is None else layer]
    layers = sorted(by_layer)
    unbroken = len(layers) > 2 and layers[-1] - layers[0] + 1 == len(layers)
    choices = f"{layers[0]} to {layers[-1]}" if unbroken else ", ".join(map(str, layers))
    raise InputError(f"layer {layer} of {folder} has no experts. Set layer to one of: {choices}.")


def _producer(config: Config, folder: Path, format: Format) -> str:
    if format.bits == 16:
        return "gpt-oss" if family_of(config) == "gpt_oss" else "transformers"
    quantization = quantization_of(config, folder)
    method = quantization.get("quant_method")
    for key, only in (("version", "gemm"),) if method == "awq" else (("checkpoint_format", "gptq"),):
        if str(quantization.get(key) or only).lower() != only:
            raise InputError(f"{folder}: {method}'s {key} is {quantization[key]}, and only {only} is read. Repack it.")
    methods = (method, "modelopt") if format.scaling == "nvfp4" and "quant_algo" in quantization else (method,)
    if names := [name for name, producer in PRODUCERS.items() if producer.quant_method in methods]:
        if able := [name for name in names if name in producers_of(format)]:
            return able[0]
        raise InputError(
            f"{folder}: {format.name} is not read in the layout of {names[0]}. "
            "Set format to what the checkpoint holds, or add 'weights: seeded'."
        )
    return next(iter(producers_of(format)), "compressed-tensors")


def _sizes(config: Config, folder: Path, layer: int) -> tuple[int, int, int]:
    """One that is in doubt will do, since every tensor's shape is held to it."""
    own = layer_of(config, layer)
    if missing := next((key for key in ("experts", "hidden", "intermediate") if key not in own.sizes), None):
        raise InputError(f"{folder / 'config.json'} {own.doubts[missing]}. Mend the file.")
    return own.sizes["experts"], own.sizes["hidden"], own.sizes["intermediate"]


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    """None if the repository has no such file."""
    from huggingface_hub import hf_hub_download  # the controller's; a worker may lack it
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub client raises its own, its HTTP library's and OS errors
        # Offline, a file that was never asked for looks like one that cannot be reached. Later checks name what lacks.
        unreachable = isinstance(error, LocalEntryNotFoundError)
        if isinstance(error, EntryNotFoundError) and (not unreachable or name in _MODEL_FILES):
            return None
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"cannot get {name} of '{repository}': {cause} Check the name, or give a folder.") from None
