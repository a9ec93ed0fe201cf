"""Compiles the kernels for a GPU that is not there, from tensors that hold no data."""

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
    dtype = layer.down.data.dtype if layer.down.kind == "dense" else torch.bfloat16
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
    """A layer of the given size without data, in the format of `like`."""

    def blank(rows: int, columns: int) -> Weights:
        _, like_rows, like_columns = like.shape
        data, scales, zeros = (
            None
            if part is None
            else _blank(part.dtype, experts, rows * part.shape[1] // like_rows, columns * part.shape[2] // like_columns)
            for part in (like.data, like.scales, like.zeros)
        )
        assert data is not None
        return Weights(like.kind, (experts, rows, columns), data, scales, zeros, like.group)

    return FusedMoE(blank(2 * inner, hidden), blank(hidden, inner), top_k, target)


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
