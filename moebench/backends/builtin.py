"""The `triton` backend: moebench's own kernels."""

import os
import re
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moebench.backends import TUNABLE
from moebench.backends.base import Builder, Choice, Layer, Setting, Survey
from moebench.backends.tuned import Config, nearest, steps_of
from moebench.errors import InputError
from moebench.files import read_json
from moebench.formats.facts import RULES
from moebench.formats.variants import CONSTANTS, Activation
from moebench.formats.weights import Experts, Matrix

if TYPE_CHECKING:
    from moebench.kernels import FusedMoE, Weights

FOLDER_VARIABLE = TUNABLE["triton"].folder_variable
UNNAMED_VARIANTS = ("swiglu", "gpt-oss", "llama4")  # in the name of a tuned file


def load(variant: str | None) -> Builder:
    if find_spec("triton") is None:
        raise NotImplementedError("triton is not installed")
    from moebench.kernels import FusedMoE, find_target, start_triton

    target = find_target()
    start_triton()

    def build(experts: Experts, setting: Setting) -> Layer:
        kernels = FusedMoE(*kernel_projections(experts), setting.top_k, target)
        layer = TritonLayer(kernels, experts.format.name, experts.variant)
        layer.reread_table()
        return layer

    return build


def shipped_tables() -> Path:
    """They lie beside the kernels that they were tuned on, so each side of a comparison has its own."""
    from moebench import kernels

    return Path(kernels.__file__).parent / "tuned"


def kernel_projections(experts: Experts) -> tuple["Weights", "Weights"]:
    """Gate and up, and down, with all extras."""
    extras: dict[str, Any] = {"weight_on_input": experts.weight_on_input, **_activation_field(experts.activation)}

    def projection(matrix: Matrix, input_scales: Tensor | None, bias: Tensor | None) -> "Weights":
        return replace(kernel_weights(matrix), input_scales=_contiguous(input_scales), bias=_contiguous(bias), **extras)

    return (
        projection(experts.w1, experts.a1_scales, experts.w1_bias),
        projection(experts.w2, experts.a2_scales, experts.w2_bias),
    )


def _activation_field(activation: Activation) -> dict[str, Any]:
    """The kernels are a side's own, and may be those of a commit that knew only SwiGLU and gpt-oss's."""
    from moebench import kernels

    name, constants = activation.name, {key: float(getattr(activation, key)) for key in CONSTANTS.values()}
    if name in getattr(kernels, "ACTIVATIONS", ()):
        return {"activation": kernels.Activation(name, **constants)}
    if name not in ("swiglu", "swigluoai"):
        raise NotImplementedError(f"these Triton kernels lack the activation {name}")
    return {"clamped_swiglu": None if name == "swiglu" else (constants["limit"], constants["alpha"])}


def kernel_weights(matrix: Matrix) -> "Weights":
    from moebench.kernels import Quantizer, Weights

    format, matrix = matrix.format, matrix.map(Tensor.contiguous)
    if format.block and any(size % step for size, step in zip(matrix.shape[1:], format.block, strict=True)):
        raise NotImplementedError(f"the Triton kernels need whole blocks of {format.block[0]} by {format.block[1]}")
    scales, row_scales = matrix.scales, matrix.global_scales
    if scales is not None and format.scaling == "channel":
        row_scales, scales = scales.squeeze(2), None
    return Weights(
        format.element,
        matrix.shape,
        matrix.data,
        scales,
        matrix.zeros,
        group=format.block[1] if format.block else 128,
        row_scales=row_scales,
        groups=matrix.groups,
        quantizer=Quantizer(**asdict(RULES[format.activations])) if format.activations else None,
    )


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class TritonLayer(Layer):
    def __init__(self, kernels: "FusedMoE", format: str = "", variant: str = "swiglu") -> None:
        self.kernels, self._format, self._variant = kernels, format, variant
        self._file: Path | None = None
        self._entries: dict[int, Config | None] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.kernels(*arguments)

    def choice(self, tokens: int) -> Choice:
        plan: Any = self.kernels.plan(tokens)
        return Choice(
            kernel=f"{self.kernels.path}-{type(plan).__name__.lower()}",
            tuned_file=str(self._file) if self._file else None,
            config=asdict(plan),
            notes=("emulated",) if self.kernels.emulated else (),
        )

    def table_name(self) -> str:
        (experts, hidden, inner), data = self.kernels.down.shape, self.kernels.down.data
        device = re.sub(r"[ /]", "_", torch.cuda.get_device_name(data.device)) if data.is_cuda else "CPU"
        shape = f"H={hidden},I={inner},E={experts},top_k={self.kernels.top_k}"
        variant = "" if self._variant in UNNAMED_VARIANTS else f",variant={self._variant}"
        return f"{self.kernels.path},{shape},format={self._format}{variant},device_name={device}.json"

    def reread_table(self) -> None:
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder and not Path(folder).is_dir():
            raise InputError(f"{FOLDER_VARIABLE} is {folder}, which is no folder. Give an absolute path, or unset it.")
        self._file = self._find_table([Path(place) for place in (folder, shipped_tables()) if place])
        if not (self._file or self._entries):  # the kernels may be those of a commit that knew no tables
            return
        content = read_json(self._file, limit_mib=4) if self._file else {}
        try:
            self._entries = {int(size): content[size] for size in sorted(dict(content), key=int)}
            self.kernels.use_table(self._entries)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._file} is no tuned table: {error}. Remove it, or tune again.") from None

    def _find_table(self, folders: list[Path]) -> Path | None:
        """This card's, or else another card's for the Hopper path, which runs on one architecture only."""
        name = self.table_name()
        files = [folder / name for folder in folders]
        if self.kernels.path == "hopper":
            any_card = re.sub("device_name=.*", "device_name=*.json", name)
            files += [file for folder in folders for file in sorted(folder.glob(any_card))]
        return next((file for file in files if file.exists()), None)

    def survey(self, experts: Experts, sizes: list[int], limit: int) -> Survey:
        from moebench.kernels import tables
        from moebench.kernels.hopper.single import takes_gemv
        from moebench.kernels.quantize import quantizes_tiles

        entries, down = self._entries, self.kernels.down
        return Survey(
            steps=steps_of(lambda tokens: entries[nearest(entries, tokens)] if entries else None, limit),
            keys=list(entries),
            starts=[tables.entry_of(self.kernels.plan(tokens)) for tokens in sizes],
            facts={
                "path": self.kernels.path,
                "kind": down.kind,
                "scales_steps": down.input_scaling == "group",
                "quantizes_tiles": quantizes_tiles(down),
                "takes_gemv": takes_gemv(down),
            },
            sources=sorted(Path(tables.__file__).parent.rglob("*.py")),
        )
