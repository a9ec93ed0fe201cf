"""Experts as a producer would have written them, for an engine's own loader to read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moebench.errors import InputError, suggest
from moebench.formats.checkpoints.layouts import fields_of
from moebench.formats.checkpoints.producers import PRODUCERS, SCALE_SHAPES, producers_of, quantization_config
from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.detect import Config
from moebench.formats.weights import Experts, Matrix


class Written(NamedTuple):
    producer: str
    quantization_config: Config | None
    # Named as under `mlp.experts.`, such as `0.gate_proj.weight`. They may share memory with the experts.
    tensors: Iterator[tuple[str, Tensor]]


def write_experts(
    experts: Experts, producer: str | None = None, scale_shape: str | None = None, tp: int = 1
) -> Written:
    """Both defaults are the usual ones. With `tp`, the experts are rank 0's shard, and the other ranks' is zero."""
    format = experts.format
    producer = producer or next(iter(producers_of(format)), "compressed-tensors")
    act_order = experts.w1.groups is not None or experts.w2.groups is not None
    config = quantization_config(format, producer, act_order)
    scale_shape = scale_shape or PRODUCERS[producer].scale_shape
    if scale_shape not in SCALE_SHAPES:
        raise InputError(f"unknown scale_shape '{scale_shape}'. {suggest(scale_shape, SCALE_SHAPES)}")
    if act_order and producer == "awq":
        raise InputError("awq cannot store weights in act-order. Set producer to gptq or compressed-tensors.")
    if producer == "gpt-oss" and not experts.activation.gated:
        raise InputError("gpt-oss's layout needs a gate, and these experts have none. Choose another producer.")
    whole = _unsharded(experts, tp) if tp > 1 else experts
    if producer == "gpt-oss":
        return Written(producer, config, iter(gpt_oss_tensors(whole).items()))
    return Written(producer, config, _tensors_per_expert(whole, producer, scale_shape, act_order))


def _tensors_per_expert(
    experts: Experts, producer: str, scale_shape: str, act_order: bool
) -> Iterator[tuple[str, Tensor]]:
    count = experts.activation.projections
    biases = [None] * count if experts.w1_bias is None else experts.w1_bias.chunk(count, 1)
    first = zip(("gate_proj", "up_proj")[-count:], _first_projections(experts), biases, strict=True)
    for projection, matrix, input_scales, bias in (
        *((name, matrix, experts.a1_scales, bias) for name, matrix, bias in first),
        ("down_proj", experts.w2, experts.a2_scales, experts.w2_bias),
    ):
        parts = _implied_parts(matrix, with_groups=act_order or producer == "gptq") | matrix.tensors()
        parts |= {} if input_scales is None else {"input_scales": input_scales[:, None]}
        parts |= {} if bias is None else {"bias": bias}
        for field in fields_of(producer, matrix.format, *matrix.shape[1:]):
            if field.optional and field.part not in parts:
                continue
            stored = _in_dtype(field.to_disk(parts[field.part]), field.dtypes[0])
            shape = field.shape or ((1,) if scale_shape == "vector" else ())
            for expert, tensor in enumerate(stored):
                yield f"{expert}.{projection}.{field.suffix}", tensor.reshape(shape).contiguous()


def _first_projections(experts: Experts) -> tuple[Matrix, ...]:
    return experts.w1.halves() if experts.activation.gated else (experts.w1,)


def _implied_parts(matrix: Matrix, with_groups: bool) -> dict[str, Tensor]:
    """What some producers spell out and a Matrix leaves unsaid."""
    count, rows, columns = matrix.shape
    device = matrix.data.device
    parts = {"shape": torch.tensor([rows, columns], device=device).expand(count, 2)}
    if matrix.format.scaling == "group" and matrix.format.block and matrix.scales is not None:
        parts["zeros"] = torch.full_like(matrix.scales, 8, dtype=torch.uint8)
        if with_groups:
            groups = torch.arange(columns, dtype=torch.int32, device=device) // matrix.format.block[1]
            parts["groups"] = groups.expand(count, 1, columns)
    return parts


def _in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """In the producer's dtype, unless that would change a value and so the weights."""
    if tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    return cast if torch.equal(cast.to(tensor.dtype), tensor) else tensor


def _unsharded(experts: Experts, tp: int) -> Experts:
    def widened(name: str, shard: Tensor, axis: int) -> Tensor:
        rest = torch.full_like(shard, 8) if name == "zeros" else torch.zeros_like(shard)
        return torch.cat([shard, *[rest] * (tp - 1)], axis)

    def grown(matrix: Matrix, axis: int, names: tuple[str, ...]) -> Matrix:
        changes: dict[str, Any] = {
            name: widened(name, tensor, axis) for name, tensor in matrix.tensors().items() if name in names
        }
        changes["shape"] = tuple(size * tp if at == axis else size for at, size in enumerate(matrix.shape))
        return replace(matrix, **changes)

    if experts.w2.groups is not None:
        raise InputError("a shard of act-order weights cannot be written back as a checkpoint. Set tp to 1.")
    packed = ("data", "scales", "zeros")
    w1 = Matrix.join([grown(half, 1, packed) for half in _first_projections(experts)], 1)
    w2 = grown(experts.w2, 2, packed if experts.format.block else ("data",))
    bias = experts.w1_bias
    if bias is not None:
        bias = torch.cat([widened("bias", half, 1) for half in bias.chunk(experts.activation.projections, 1)], 1)
    return replace(experts, w1=w1, w2=w2, w1_bias=bias)
