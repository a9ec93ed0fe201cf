"""How 4-bit weights are stored for Hopper. panels.py has the other formats.

A matrix [E, N, K] becomes int32 [E, N/64, K/128, 64 rows, 16 words]. Word 4c + q of a row holds columns
32q + 8p + 2c + e (p < 4, e < 2), as half e of pair p. Those are the columns that lane c of a quad feeds to the
tensor core, so one 16-byte load unpacks with no shuffle. Gate and up rows alternate in runs of 8, as in panels.

A code is masked into the lowest values of bf16, where it reads as 2^126 or 2^133 times too small, and its stored
scale is that much too large. Where a scale would overflow so, all those of its projection are first divided by a
power of two. That factor joins the global scale in `row_scales`, which multiply the result of gate and up.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import Weights
from .panels import arrange

EXCESS = {"int4": 133, "mxfp4": 126, "nvfp4": 126}  # of a stored scale, as a power of two
# Where the four bits of each e2m1 code lie, from its mantissa to its sign, for the low half of each pair. The high
# half is 16 bits further round. Three pairs reach bf16's bits 6, 7, 8 and 15 in one rotation.
E2M1_PLACES = (0, 1, 2, 9, 4, 5, 6, 13, 10, 11, 12, 19, 14, 7, 8, 15)


def holds(weights: Weights, projections: int) -> bool:
    """Whether every weight survives repacking exactly, and the factor leaves the sums well inside fp32's range."""
    if weights.kind not in EXCESS or weights.data.is_meta:
        return True
    scales, factors = _scales_and_factors(weights, projections)
    ordinary = scales >= 0 if weights.kind == "nvfp4" else scales.abs() <= 2.0**32  # neither is true of NaN
    exact = (factors == 1) | (scales == 0) | (scales.abs() >= factors * 2.0**-120)
    return bool((ordinary & exact).all())


def repack(up: Weights, down: Weights) -> tuple[Weights, Weights]:
    """The down projection's factor moves to the up rows, through which its input passes linearly."""
    if down.kind not in EXCESS:
        if not down.data.is_meta:
            arrange(up.data, 2)
            arrange(down.data, 1)
        return up, down
    (up, factors), (down, down_factors) = _repack(up, 2), _repack(down, 1)
    if not factors.is_meta:
        factors[:, 1:] *= down_factors
    return replace(up, row_scales=factors), replace(down, row_scales=None)


def _repack(weights: Weights, projections: int) -> tuple[Weights, Tensor]:
    """With fp32 factors [E, projections]."""
    data, (experts, rows, _) = weights.data, weights.shape
    if data.is_meta:  # Compiling reads only the dtypes, and arithmetic on such tensors imports torch's own compiler.
        words = data.view(torch.int32)
        return replace(weights, data=words, scales=words), data.new_empty(experts, projections, dtype=torch.float32)
    scales, factors = _scales_and_factors(weights, projections)
    scales = (scales / factors * 2.0**100 * 2.0 ** (EXCESS[weights.kind] - 100)).bfloat16().view(experts, rows, -1)
    if weights.kind == "nvfp4":  # Its stored scales have no zero.
        data = data.view(experts, rows, -1, 8) * (scales != 0)[..., None]
    if projections == 2:
        data, scales = (part.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3) for part in (data, scales))
    if weights.kind == "int4":
        data, scales = _pack_codes(data), _pack_whole_scales(scales)
    else:
        data, scales = _place_e2m1(_pack_codes(data)), _pack_byte_scales(scales, weights.kind)
    factors = factors[..., 0] if weights.row_scales is None else factors[..., 0] * weights.row_scales
    return replace(weights, data=data, scales=scales), factors


def _scales_and_factors(weights: Weights, projections: int) -> tuple[Tensor, Tensor]:
    """fp32 [E, projections, groups] and [E, projections, 1]."""
    assert weights.scales is not None
    scales = weights.scales
    if weights.kind == "mxfp4":  # E8M0 has no zero, so a group of zeros may come with any scale.
        used = (weights.data.view(torch.int32) & 0x77777777).view(*scales.shape, 4).any(3)
        scales = (scales.int() << 23).clamp_min(1 << 22).view(torch.float32) * used
    scales = scales.float().view(len(scales), projections, -1)
    # The exponent's bits, since frexp and exp2 are not exact on every device.
    largest = scales.abs().amax(2, keepdim=True).view(torch.int32) >> 23
    return scales, ((largest + EXCESS[weights.kind] - 127).clamp(127, 254) << 23).view(torch.float32)


def _pack_codes(data: Tensor) -> Tensor:
    """Half e of pair p is the nibble at bit 16e + 4p."""
    experts, rows = data.shape[:2]
    source = data.reshape(experts * rows // 64, 64, -1, 4, 2, 2, 4)  # block, row, group, q, p // 2, p % 2, c
    even, odd = source.permute(5, 0, 2, 1, 6, 3, 4)  # each is block, group, row, c, q, p // 2
    halves = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -2)
    return halves.reshape(experts, rows // 64, -1, 64, 64).view(torch.int32)


def _place_e2m1(words: Tensor) -> Tensor:
    placed = torch.zeros_like(words)
    for bit, place in enumerate(E2M1_PLACES):
        placed |= _rotated(words >> bit & 0x10001, place)
    return placed


def _pack_whole_scales(scales: Tensor) -> Tensor:
    """Rows r and r + 8 share an int32, the narrowest load that Triton pipelines."""
    experts, rows, _ = scales.shape
    return scales.reshape(experts, rows // 64, 4, 2, 8, -1).permute(0, 1, 5, 2, 4, 3).contiguous().view(torch.int32)


def _pack_byte_scales(scales: Tensor, kind: str) -> Tensor:
    """Only 8 bits of each scale vary. A word has two scales' bits in their places, and the next two's rotated by 8."""
    experts, rows, _ = scales.shape
    mask, words = (0x7F807F80, 1) if kind == "mxfp4" else (0x0FF00FF0, 2)
    pairs = (scales.contiguous().view(torch.int32) & mask).view(experts, rows // 64, 64, -1, words, 2)
    return (pairs[..., 0] | _rotated(pairs[..., 1], 8)).transpose(2, 3).contiguous()


def _rotated(words: Tensor, left: int) -> Tensor:
    """For words whose top bit is clear."""
    return words << left | words >> 32 - left if left else words


@triton.constexpr_function
def is_packed(kind: str) -> bool:
    return kind in EXCESS


@triton.jit
def scale_offsets(block: tl.tensor, row: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Where the scale word of `row` lies, for a block of 64 rows by 128 columns. nvfp4's second follows it."""
    if KIND == "int4":
        offset = block * 32 + row % 64 // 16 * 8 + row % 8
    else:
        offset = (block * 64 + row % 64) * (1 if KIND == "mxfp4" else 2)
    return offset


@triton.jit
def load_factors(row_scales: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """Those that `repack` leaves for the results of gate and of up."""
    return tl.load(row_scales + 2 * expert), tl.load(row_scales + 2 * expert + 1)
