"""The cases of a changed tuned file: its name gives the layer, and its entries give the batch sizes."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise, product
from pathlib import Path, PurePosixPath
from typing import Any

from moebench.auto.choice import Choice, Plan
from moebench.backends.tuned import file_per_projection, nearest, triton_folder
from moebench.errors import InputError
from moebench.files import read_bytes
from moebench.formats.facts import format_named
from moebench.scenario.models import PRESETS

CONTROLS = 3  # batch sizes of a file
_ENGINE = re.compile(r"E=([1-9]\d*),N=([1-9]\d*),device_name=([^,]+?)(,.*?)?(?:_down)?\.json")
_BUILTIN = re.compile(r"(\w+),H=(\d+),I=(\d+),E=(\d+),top_k=(\d+),format=([\w-]+),device_name=(.+)\.json")
_FORMATS = {  # by what follows the device in an engine's file name
    None: "bf16",
    ",dtype=fp8_w8a8": "fp8-channel",
    ",dtype=fp8_w8a8,per_channel_quant=True": "fp8-channel",
    ",dtype=fp8_w8a8,block_shape=[128,128]": "fp8-block",
    ",dtype=fp8_w8a16": "fp8-tensor-a16",
    ",dtype=int8_w8a8": "int8",
    ",dtype=int8_w8a16": "int8-a16",
    ",dtype=int4_w4a16": "int4-g128",
    ",dtype=nvfp4_emulation": "nvfp4",
}
_VLLM_ONLY = ("int8", "fp8-tensor-a16", "int8-a16", "nvfp4")
_SGLANG_FORMATS = {  # it names a scale for each channel, where vLLM leaves that out
    **{key: format for key, format in _FORMATS.items() if format not in _VLLM_ONLY},
    ",dtype=fp8_w8a8": "fp8-tensor",
    ",dtype=int8_w8a8,per_channel_quant=True": "int8",
}
_TRITON_FOLDER = re.compile(r"triton_\d+(_\d+)*")
_FOLDERS = re.compile(r"moebench/kernels/tuned|(src/|python/)?(vllm|sglang)/.+/configs")
_RANKS = (2, 4, 8, 16, 32)
_USUAL_HIDDEN = 4096
_HOPPER = re.compile(r"(?<![A-Za-z])G?H(100|200|800|20)(?!\d)")
Table = dict[int, Any]


@dataclass(frozen=True)
class TunedFile:
    path: str
    device: str
    keys: dict[str, Any] | None  # None if no format reads it
    is_builtin: bool = False

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def is_sglangs(self) -> bool:
        return not self.is_builtin and _has_triton_folder(self.path)

    @property
    def kernel(self) -> str:
        """The one of its engine's that reads it."""
        return "emulation" if self.name.endswith("_emulation.json") else "triton"

    @property
    def is_in_place(self) -> bool:
        """A tuner leaves a file of the same name wherever it ran."""
        folder = PurePosixPath(self.path).parents[self.is_sglangs]
        return bool(_FOLDERS.fullmatch(str(folder)))

    @property
    def name_looked_for(self) -> str:
        """SGLang has a space in the block's shape, and vLLM has none."""
        return re.sub(r"(block_shape=\[\d+,) *", r"\1" + " " * self.is_sglangs, self.name)

    def files_in_force(self, root: Path, triton: str | None) -> list[Path]:
        """SGLang has one for each projection: that of its own Triton, or else of the newest that has one."""
        file = root / self.path
        if not self.is_sglangs:
            return [file]
        own = file.parents[1] / triton_folder(triton) if triton else file.parent
        folders = (folder for folder in file.parents[1].glob("*") if _TRITON_FOLDER.fullmatch(folder.name))
        newest_first = sorted(folders, key=lambda folder: [-int(part) for part in folder.name.split("_")[1:]])
        names = file_per_projection(re.sub(r"_down\.json$", ".json", self.name), {})
        return [next(filter(Path.exists, (each / name for each in (own, *newest_first))), own / name) for name in names]

    def is_read_on(self, device: str, root: Path) -> bool:
        own = re.sub("[ /]", "_", device)
        if self.name.startswith("hopper,") and _HOPPER.search(own):  # another card's file stands in for a missing one
            return own == self.device or not (root / self.path.replace(self.device, own)).exists()
        return self.device == own or (not self.is_sglangs and self.device == "NVIDIA_H200" and "H200" in own.split("_"))


def tuned_file(path: str) -> TunedFile | None:
    name = PurePosixPath(path).name
    if match := _BUILTIN.fullmatch(name):
        hidden, width, experts, top_k = map(int, match.group(2, 3, 4, 5))
        fitting = (keys for keys in _presets(experts, width) if PRESETS[keys["model"]][::3] == (hidden, top_k))
        layer = next(fitting, {"hidden": hidden, "intermediate": width, "experts": experts, "top_k": top_k})
        return TunedFile(path, match[7], layer | {"format": match[6]}, is_builtin=True)
    if not (match := _ENGINE.fullmatch(name)):
        return None
    is_sglangs = _has_triton_folder(path)
    format = (_SGLANG_FORMATS if is_sglangs else _FORMATS).get(match[4] and match[4].replace(" ", ""))
    experts, width = int(match[1]), int(match[2])
    if is_sglangs and format == "int4-g128":  # its N counts bytes
        width *= 2
    guess = {"hidden": _USUAL_HIDDEN, "intermediate": width, "experts": experts}
    presets = chain(_presets(experts, width), _with_shared_expert(experts, width) if is_sglangs else ())
    layer = next(presets, guess | {"top_k": min(experts, 2 if experts <= 16 else 8)})
    if format == "int4-g128" and format_named(format).misfit(_USUAL_HIDDEN, width):
        format = "int4-g32"
    return TunedFile(path, match[3], layer | {"format": format} if format else None)


def _has_triton_folder(path: str) -> bool:
    return bool(_TRITON_FOLDER.fullmatch(PurePosixPath(path).parent.name))


def _with_shared_expert(experts: int, width: int) -> Iterator[dict[str, Any]]:
    """Without expert parallelism, SGLang may run a model's shared expert as one more that every token uses."""
    for keys in _presets(experts - 1, width):
        if "ep" not in keys:
            yield keys | {"experts": experts, "top_k": PRESETS[keys["model"]][3] + 1}


def _presets(experts: int, width: int) -> Iterator[dict[str, Any]]:
    """Those of which one rank has this layer. A whole model comes first, and then those most in need of sharding."""
    largest_first = sorted(PRESETS, key=lambda model: -math.prod(PRESETS[model][:3]))
    yield from ({"model": model} for model in PRESETS if tuple(PRESETS[model][1:3]) == (width, experts))
    for key, model, ranks in product(("tp", "ep"), largest_first, _RANKS):
        if tuple(PRESETS[model][1:3]) == ((width * ranks, experts) if key == "tp" else (width, experts * ranks)):
            yield {"model": model, key: ranks}


def add_tuned(plan: Plan, file: TunedFile, backend: Any, base: Path, pr: Path, triton: str | None = None) -> None:
    """`base` and `pr` are the sides' folders. Without a version of Triton, it is the one that the file is for."""
    if file.keys is None:
        plan.notes.append(f"moebench has no case that reads {file.name}.")
        return
    if file.name != file.name_looked_for:
        plan.notes.append(f"{file.name} is never read: its engine looks for {file.name_looked_for}.")
        return
    in_force = {root: file.files_in_force(root, triton) for root in (base, pr)}
    if not any(root / file.path in files for root, files in in_force.items()):
        other = next(each for each in in_force[pr] if each.name == file.name).parent.name
        plan.notes.append(f"{file.name} is not read with Triton {triton}: SGLang takes the one in {other}.")
        return
    old, new = (_joint_table(in_force[root]) for root in (base, pr))
    if old is None or new is None:
        sizes = changed = sorted(old or new or [1])
        what = f"is no table of batch sizes on the {'PR' if new is None else 'base'}"
    else:
        sizes = sorted(old.keys() | new.keys())
        changed = _changed_sizes(old, new, sizes)
        what = "has other tiles for these batch sizes" if old and new else "is new" if new else "is removed"
    if not changed:
        plan.notes.append(f"{file.name} gives every batch size the same tiles as before.")
        return
    keys, guessed = file.keys | {"backend": backend}, "model" not in file.keys and not file.is_builtin
    if file.is_sglangs and any((each.keys, each.tokens) == (keys, changed) for each in plan.changed):
        return  # the other projection's file has brought these
    guess = ". No preset has its shape, so hidden and top_k are guesses" * guessed
    plan.changed.append(Choice(f"{file.name} {what}{guess}", keys, changed, changed[0]))
    if same := [size for size in sizes if size not in changed]:
        spread = sorted({same[place * (len(same) - 1) // (CONTROLS - 1)] for place in range(CONTROLS)})
        plan.controls.append(Choice("these batch sizes keep their tiles", keys, spread))


def _joint_table(files: list[Path]) -> Table | None:
    """With an entry of each file. The first stands in for one that is missing."""
    tables = [table for file in files if (table := _table(file)) is not None]
    if len(tables) < len(files):
        return None
    tables = [table or tables[0] for table in tables]
    sizes = dict.fromkeys(size for table in tables for size in table)
    return {size: [table[nearest(table, size)] if table else None for table in tables] for size in sizes}


def _table(file: Path) -> Table | None:
    """Empty if there is no such file, and None if its backend cannot read it, as with a byte order mark."""
    if not file.exists():
        return {}
    ignored = None if _has_triton_folder(file.as_posix()) else "triton_version"  # SGLang fails on that key
    with suppress(InputError, ValueError, AttributeError, RecursionError):
        entries = json.loads(read_bytes(file, limit_mib=4).decode()).items()
        return {int(size): entry for size, entry in entries if size != ignored}
    return None


def _changed_sizes(old: Table, new: Table, sizes: list[int]) -> list[int]:
    """Of the tables' own. If an entry only moved, the change lies between those, and its first size is given."""

    def differs(tokens: int) -> bool:
        before, after = (table[nearest(table, tokens)] if table else None for table in (old, new))
        return bool(before != after)

    borders = sorted(
        (low + high) // 2 + side
        for table in (sorted(old), sorted(new))
        for low, high in pairwise(table)
        for side in (0, 1)
    )
    return list(filter(differs, sizes)) or list(filter(differs, borders))[:1]
