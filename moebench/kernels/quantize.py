"""The Hopper path's activations: e4m3, with one scale per token and 128 columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap import launch_options, start_next, wait_for_previous

GROUPS = 32  # per program


def empty_quantized(like: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Room for codes and scales."""
    codes = like.new_empty(rows, columns, dtype=torch.float8_e4m3fn)
    return codes, like.new_empty(rows, columns // 128, dtype=torch.float32)


def quantize(values: Tensor, overlap: str | None = None) -> tuple[Tensor, Tensor]:
    """Codes [rows, K] and fp32 scales [rows, K/128].

    `overlap` is this launch's place among overlapped ones: "first", "beside" a previous launch whose result it does
    not need, or "after" the one that writes `values`.
    """
    codes, scales = empty_quantized(values, len(values), values.shape[1])
    options = launch_options(overlap in ("beside", "after"))
    _quantize[(triton.cdiv(scales.numel(), GROUPS),)](values, codes, scales, scales.numel(), GROUPS, overlap, **options)
    return codes, scales


@triton.jit
def fit_e4m3(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """fp32 values divided by their scale, and that scale, which keeps the axis."""
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), AXIS, keep_dims=True), 448.0), 1 / (448 * 512))
    # Quotients of bf16 numbers often lie exactly between two codes, so one Newton step makes the division exact.
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    scales, inverses = scale.broadcast_to(values.shape), inverse.broadcast_to(values.shape)
    return tl.fma(tl.fma(rough, -scales, values), inverses, rough), scale


@triton.jit(do_not_specialize=["groups"])
def _quantize(
    values: tl.tensor, codes: tl.tensor, scales: tl.tensor, groups: tl.tensor, BLOCK: tl.constexpr, PLACE: tl.constexpr
) -> None:
    if PLACE is not None:
        start_next()
    if PLACE == "after":
        wait_for_previous()
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    place = group * 128 + tl.arange(0, 128)[None, :]
    scaled, scale = fit_e4m3(tl.load(values + place, group < groups, 0.0).to(tl.float32), 1)
    tl.store(codes + place, scaled.to(codes.dtype.element_ty), group < groups)
    tl.store(scales + group, scale, group < groups)
    if PLACE == "beside" and tl.program_id(0) == 0:
        wait_for_previous()
