"""Reads one layer's experts, and cuts rank 0's shard from them."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from moebench.errors import InputError
from moebench.formats.calibration import converted
from moebench.formats.checkpoints.layouts import Field, fields_of
from moebench.formats.checkpoints.locate import Checkpoint, open_checkpoint
from moebench.formats.checkpoints.source import Source
from moebench.formats.checkpoints.stacked import Parts, read_stacked
from moebench.formats.facts import Format
from moebench.formats.model_layer import layer_of
from moebench.formats.variants import Variant
from moebench.formats.weights import Experts, Matrix, chunks


def load_experts(
    folder: Path,
    layer: int | None = None,
    format: Format | None = None,
    device: str = "cpu",
    tp: int = 1,
    ep: int = 1,
    drafter: bool = False,
    variant: Variant | None = None,
) -> Experts:
    """The first 1/ep of the experts, and the first 1/tp of their width. Another format than its own is requantized.

    The default variant is the one that the config describes.
    """
    checkpoint = open_checkpoint(folder, layer, format, drafter)
    if reason := checkpoint.misfit(tp, ep, format):
        raise InputError(f"{folder}: {reason}. Change tp, ep or format.")
    variant = variant or layer_of(checkpoint.config, checkpoint.layer).certain("variant").variant
    if variant.activation.gated != checkpoint.gated:
        has = "a gate" if checkpoint.gated else f"no {checkpoint.prefix}0.gate_proj, and so no gate"
        raise InputError(f"{folder}: the experts have {has}, unlike {variant.name}. Check config.json and the weights.")
    experts, hidden, intermediate = checkpoint.sizes
    count, width = experts // ep, intermediate // tp
    with Source(checkpoint) as source:
        if checkpoint.stacked:
            *first, down = read_stacked(source, count)
        else:
            shapes = [(intermediate, hidden)] * variant.activation.projections + [(hidden, intermediate)]
            *first, down = (
                _read_projection(source, [f"{expert}.{name}" for expert in range(count)], (count, *shape), device)
                for name, shape in zip(checkpoint.projections, shapes, strict=True)
            )
    stored = checkpoint.format
    _drop_defaults(stored, *first)
    _drop_defaults(stored, down)
    first, down = [_rows_of_rank_0(parts, tp) for parts in first], _columns_of_rank_0(down, tp, stored)
    if lone := first[0].keys() ^ first[-1].keys():
        raise InputError(f"{folder}: only one of gate and up has {lone.pop()}. Get an intact copy.")
    # The copies are the layer's own: contiguous, and free of the file's mapping.
    w1 = {part: torch.cat([parts[part].to(device) for parts in first], 1).contiguous() for part in first[0]}
    w2 = {
        part: torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
        for part, tensor in down.items()
    }
    # Gate and up read one quantized input, so it gets the scale that fits both.
    a1_scales, a2_scales = (parts.pop("input_scales").amax(1) if stored.calibrated else None for parts in (w1, w2))
    w1_bias, w2_bias = w1.pop("bias", None), w2.pop("bias", None)
    loaded = Experts(
        Matrix(stored, (count, len(first) * width, hidden), **w1),
        Matrix(stored, (count, hidden, width), **w2),
        a1_scales,
        a2_scales,
        w1_bias,
        w2_bias,
        variant.activation,
        variant.weight_on_input,
    )
    return converted(loaded, format or stored)


def load_linear(like: Checkpoint, files: dict[str, Path], module: str, shape: tuple[int, int], device: str) -> Tensor:
    """fp32 [N, K] of a projection outside the experts that is quantized as they are."""
    with Source(replace(like, prefix="", files=files)) as source:
        parts = _read_projection(source, [module], (1, *shape), device)
    _drop_defaults(like.format, parts)
    weights = {part: tensor for part, tensor in parts.items() if part not in ("input_scales", "bias")}
    return Matrix(like.format, (1, *shape), **weights).dequantize(0)


def _read_projection(source: Source, modules: list[str], shape: tuple[int, int, int], device: str) -> Parts:
    checkpoint, parts = source.checkpoint, {}
    for field in fields_of(checkpoint.producer, checkpoint.format, *shape[1:]):
        names = [f"{module}.{field.suffix}" for module in modules]
        if field.optional and not any(map(source.has, names)):
            continue
        runs = (
            torch.stack([source.read(name, field.shape, field.dtypes) for name in names[run]]) for run in chunks(shape)
        )
        parts[field.part] = torch.cat([field.from_disk(run.to(device)) for run in runs])
        _check_values(source, names, field, parts[field.part], shape)
    parts.pop("shape", None)
    return parts


def _check_values(source: Source, names: list[str], field: Field, values: Tensor, shape: tuple[int, int, int]) -> None:
    """Refuses what a kernel would turn into a memory fault or a wrong answer."""
    format = source.checkpoint.format
    if not field.shape:
        valid, problem = values.isfinite() & (values > 0), "is no positive finite scale"
    elif field.part == "shape":
        valid, problem = values == values.new_tensor(shape[1:]), f"does not say {list(shape[1:])}, the config's [N, K]"
    elif field.part == "groups" and format.block:
        valid, problem = (values >= 0) & (values < shape[2] // format.block[1]), "names a group that does not exist"
    elif field.part == "zeros" and not format.asymmetric:
        valid, problem = values == 8, "has zero points other than 8, but the config says symmetric"
    else:
        return
    if invalid := (~valid.flatten(1).all(1)).nonzero().flatten().tolist():
        raise source.error(names[invalid[0]], problem)


def _drop_defaults(format: Format, *projections: Parts) -> None:
    """Removes tensors that change nothing, so that kernels see plain experts: GPTQ writes all three."""

    def is_default(part: str, tensor: Tensor) -> bool:
        if part == "groups" and format.block:
            return bool((tensor == torch.arange(tensor.shape[-1], device=tensor.device) // format.block[1]).all())
        return not format.asymmetric if part == "zeros" else not tensor.any()

    for part in ("zeros", "groups", "bias"):
        if all(is_default(part, parts[part]) for parts in projections if part in parts):
            for parts in projections:
                parts.pop(part, None)


def _rows_of_rank_0(parts: Parts, tp: int) -> Parts:
    by_row = ("data", "scales", "zeros", "bias")
    return {part: tensor[:, : tensor.shape[1] // tp] if part in by_row else tensor for part, tensor in parts.items()}


def _columns_of_rank_0(parts: Parts, tp: int, format: Format) -> Parts:
    """The bias stays, since one rank must add it. In act-order any column may use any group, so all scales stay."""
    by_column = ("data", "scales", "zeros") if format.block and "groups" not in parts else ("data", "groups")
    return {
        part: tensor[..., : tensor.shape[2] // tp] if part in by_column else tensor for part, tensor in parts.items()
    }
