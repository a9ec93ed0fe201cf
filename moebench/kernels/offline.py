"""Compiles the kernels for a GPU that is not there, from tensors that hold no data."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from .layer import FusedMoE
from .target import Target
from .weights import Plan, Weights


def compile_layer(layer: FusedMoE, tokens: int, plan: Plan | None = None) -> list[Any]:
    """The compiled kernel of each launch, which also lands in Triton's disk cache.

    This replaces Triton's driver for good, so call it in a process that launches nothing.
    """
    target = layer.target
    warp = 64 if str(target.arch).startswith("gfx9") else 32
    driver = SimpleNamespace(
        get_current_device=lambda: target,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(target.backend, target.arch, warp),
    )
    triton.runtime.driver.set_active(driver)
    dtype = torch.float16 if layer.down.element == "fp16" else torch.bfloat16
    x = _blank(dtype, tokens, layer.down.shape[1])
    gates, ids = _blank(torch.float32, tokens, layer.top_k), _blank(torch.int32, tokens, layer.top_k)
    kernels, launch = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **options: kernels.append(launch(*args, warmup=True, **options))
    try:
        (plan or layer.plan(tokens))(x, gates, ids, layer.up, layer.down, x)
    finally:
        triton.JITFunction.run = launch
    return kernels


def blank_layer(like: Weights, top_k: int, target: Target, experts: int, hidden: int, inner: int) -> FusedMoE:
    """A layer of the given size without data, in the format of `like`, a down projection, and with its extras."""
    _, like_rows, like_columns = like.shape

    def blank(projections: int, rows: int, columns: int) -> Weights:
        by_row = like.row_scales is not None and like.row_scales.shape[1] == like_rows
        shapes = {
            "row_scales": (rows if by_row else projections,),
            "groups": (projections, columns),
            "input_scales": (),
            "bias": (rows,),
        }
        parts: dict[str, Any] = {}
        for name, part in vars(like).items():
            if isinstance(part, Tensor):
                if name not in shapes:
                    shapes[name] = rows * part.shape[1] // like_rows, columns * part.shape[2] // like_columns
                parts[name] = _blank(part.dtype, experts, *shapes[name])
        return replace(like, shape=(experts, rows, columns), **parts)

    first = like.activation.projections
    return FusedMoE(blank(first, first * inner, hidden), blank(1, hidden, inner), top_k, target)


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
