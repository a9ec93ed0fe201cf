"""Activations to e4m3, with one scale per token and 128 columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .overlap import launch_options, start_next, wait_for_previous

GROUPS = 32  # per program


def empty_quantized(like: Tensor, rows: int, columns: int, native: bool = True) -> tuple[Tensor, Tensor]:
    """Room for codes and scales. Where the GPU lacks e4m3, fp16 holds the same values."""
    codes = like.new_empty(rows, columns, dtype=torch.float8_e4m3fn if native else torch.float16)
    return codes, like.new_empty(rows, columns // 128, dtype=torch.float32)


def quantize(values: Tensor, native: bool = True, overlap: str | None = None) -> tuple[Tensor, Tensor]:
    """Codes [rows, K] and fp32 scales [rows, K/128].

    `overlap` is this launch's place among overlapped ones: "first", "beside" a previous launch whose result it does
    not need, or "after" the one that writes `values`.
    """
    codes, scales = empty_quantized(values, len(values), values.shape[1], native)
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


@triton.jit
def _round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth one e4m3 step rounds to nearest even. Steps stop shrinking at 2**-6."""
    power = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, 121 << 23)
    large = (power + (20 << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return values + large - large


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
    if codes.dtype.element_ty == tl.float16:
        scaled = _round_to_e4m3(scaled)
    tl.store(codes + place, scaled.to(codes.dtype.element_ty), group < groups)
    tl.store(scales + group, scale, group < groups)
    if PLACE == "beside" and tl.program_id(0) == 0:
        wait_for_previous()
