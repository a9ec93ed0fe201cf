"""Layouts that keep all experts in one tensor, with gate and up together."""

import torch
from torch import Tensor

from moebench.errors import InputError
from moebench.formats.checkpoints.layouts import FLOATS
from moebench.formats.checkpoints.source import Source
from moebench.formats.detect import family_of
from moebench.formats.weights import Experts

Parts = dict[str, Tensor]  # one projection's tensors, [E, ...], keyed as Field.part
MX_BLOCK_BYTES = 16


def read_stacked(source: Source, count: int) -> tuple[Parts, ...]:
    """Any gate, up and down of the first experts, on the CPU."""
    checkpoint = source.checkpoint
    _, hidden, intermediate = checkpoint.sizes
    if checkpoint.format.bits < 16 and checkpoint.producer != "gpt-oss":
        raise InputError(
            f"{checkpoint.folder}: stacked experts are read in 16 bits and in gpt-oss's MXFP4, not as "
            f"{checkpoint.format.name} from {checkpoint.producer}. Use a checkpoint with tensors per expert."
        )
    gate_up = _projection(source, checkpoint.projections[0], (1 + checkpoint.gated) * intermediate, hidden, count)
    down = _projection(source, checkpoint.projections[1], hidden, intermediate, count)
    if not checkpoint.gated:
        return gate_up, down
    interleaved = checkpoint.producer == "gpt-oss"
    halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(intermediate), slice(intermediate, None))
    gate, up = ({part: tensor[:, rows] for part, tensor in gate_up.items()} for rows in halves)
    return gate, up, down


def gpt_oss_tensors(experts: Experts) -> dict[str, Tensor]:
    """The inverse, for gpt-oss. Its layout always has biases, so missing ones are written as zeros."""
    tensors = {}
    for name, matrix, bias in (
        ("gate_up_proj", experts.w1, experts.w1_bias),
        ("down_proj", experts.w2, experts.w2_bias),
    ):
        if bias is None:
            bias = torch.zeros(matrix.shape[:2], dtype=getattr(torch, matrix.format.dtype), device=experts.device)
        parts = matrix.tensors() | {"bias": bias}
        if matrix is experts.w1:
            parts = {part: torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2) for part, tensor in parts.items()}
        tensors[f"{name}_bias"] = parts["bias"]
        if "scales" in parts:
            tensors[f"{name}_blocks"] = parts["data"].unflatten(-1, (-1, MX_BLOCK_BYTES))
            tensors[f"{name}_scales"] = parts["scales"]
        else:
            tensors[name] = parts["data"].mT.contiguous()
    return tensors


def _projection(source: Source, name: str, rows: int, columns: int, count: int) -> Parts:
    checkpoint = source.checkpoint
    experts, dtype = checkpoint.sizes[0], getattr(torch, checkpoint.format.dtype)
    parts = {}
    if checkpoint.format.bits < 16:
        blocks = (experts, rows, columns // 32)
        parts["data"] = source.read(f"{name}_blocks", (*blocks, MX_BLOCK_BYTES), (torch.uint8,)).flatten(-2)
        parts["scales"] = source.read(f"{name}_scales", blocks, (torch.uint8,))
    elif family_of(checkpoint.config) in ("gpt_oss", "llama4"):  # the shape cannot tell when the matrix is square
        parts["data"] = source.read(name, (experts, columns, rows), FLOATS)[:count].to(dtype).mT
    else:
        weight = f"{name}.weight" if name.endswith("_linear") or source.has(f"{name}.weight") else name
        parts["data"] = source.read(weight, (experts, rows, columns), FLOATS)[:count].to(dtype)
    if checkpoint.producer == "gpt-oss" or source.has(f"{name}_bias"):
        parts["bias"] = source.read(f"{name}_bias", (experts, rows), FLOATS).to(dtype)
    return {part: tensor[:count] for part, tensor in parts.items()}
