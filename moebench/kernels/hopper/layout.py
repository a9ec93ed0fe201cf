"""How Hopper stores the weights that it decodes in registers: 4-bit ones, and int8 under a 16-bit input.

A matrix [E, N, K] becomes int32 [E, N/64, K/128, 64 rows, 16 words], with K padded by zeros. Word 4c + q of a row holds
columns 32q + 8p + 2c + e (p < 4, e < 2), as half e of pair p. Those are the columns that lane c of a quad feeds to the
tensor core, so one 16-byte load unpacks with no shuffle. int8 has two such planes for each block, with two pairs in a
word. Gate and up rows alternate in runs of 8, as in panels.py, which has the other formats.

A code is masked into the lowest values of bf16, where it reads as 2^126 or 2^133 times too small, and its stored
scale is that much too large. Where a scale would overflow so, all those of its projection are first divided by a
power of two. That factor joins the global scale, and multiplies the projection's result.

Under an FP8 input, int4 becomes e4m3, whose lowest values are whole numbers times 2^-9. Word 4c + q then holds columns
32q + 16p + 4c + e (p < 2, e < 4). Its fp32 scales multiply each step's product, since e4m3 would round a scaled weight.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ..repacking import place_e2m1, rotated
from ..weights import Packing, Weights
from .panels import arrange

EXCESS = {"int4": 133, "mxfp4": 126, "nvfp4": 126}  # of a stored scale, as a power of two
LARGEST_ZERO = 31  # a zero point has five bits of its group's word
INT8_FACTOR = 64  # decoded int8 is that much too small


def holds(weights: Weights, projections: int) -> bool:
    """Whether every weight survives repacking exactly, and the factor leaves the sums well inside fp32's range."""
    if weights.kind == "int4" and weights.scales is not None and weights.scales.element_size() != 2:
        return False
    if weights.kind not in EXCESS or weights.data.is_meta:
        return True
    if weights.zeros is not None and weights.zeros.max() > LARGEST_ZERO:
        return False
    scales, factors = _scales_and_factors(weights, projections)
    ordinary = scales >= 0 if weights.kind == "nvfp4" else scales.abs() <= 2.0**32  # neither is true of NaN
    exact = (factors == 1) | (scales == 0) | (scales.abs() >= factors * 2.0**-120)
    return bool((ordinary & exact).all())


def repack(up: Weights, down: Weights) -> tuple[Weights, Weights]:
    """Afterwards, `row_scales` have a value for every row, and both projections have a bias if one has."""
    projections = up.activation.projections
    if not is_packed(down.kind):
        if not down.data.is_meta:
            arrange(up.data, projections)
            arrange(down.data, 1)
    else:
        up, down = _repack(up, projections), _repack(down, 1)
    if down.kind in EXCESS and up.plain and down.plain:
        # The down projection's factor moves to the up rows, through which its input passes linearly.
        assert up.row_scales is not None
        assert down.row_scales is not None
        if not up.data.is_meta:
            up.row_scales[:, 1:] *= down.row_scales
        return replace(up, row_scales=None, factors=up.row_scales), replace(down, row_scales=None)
    bias = up.bias if down.bias is None else down.bias
    return _by_row(up, bias), _by_row(down, bias)


def _by_row(weights: Weights, any_bias: Tensor | None) -> Weights:
    (experts, rows, _), row_scales = weights.shape, weights.row_scales
    if row_scales is not None and not row_scales.is_meta:
        weights = replace(weights, row_scales=row_scales.repeat_interleave(rows // row_scales.shape[1], 1))
    if any_bias is not None and weights.bias is None:
        weights = replace(weights, bias=any_bias.new_zeros(experts, rows))
    return weights


def _repack(weights: Weights, projections: int) -> Weights:
    """The factors of 4-bit weights become their `row_scales`, fp32 [E, projections]."""
    data, (experts, rows, columns) = weights.data, weights.shape
    fp16 = weights.scales is not None and weights.scales.dtype == torch.float16
    packing = Packing(weights.kind, weights.group, zeros=fp16 or weights.zeros is not None, fp16=fp16)
    packed = replace(weights, packing=packing, zeros=None)
    if data.is_meta:  # Compiling reads only the dtypes, and arithmetic on such tensors imports torch's own compiler.
        words, factors = data.view(torch.int32), data.new_empty(experts, projections, dtype=torch.float32)
        if weights.kind == "int4-fp8":
            return replace(packed, data=words, scales=factors)
        return replace(packed, data=words, scales=None if weights.scales is None else words, row_scales=factors)

    def arranged(part: Tensor) -> Tensor:
        """[E, N, any share of K] in the stored order of rows, and in whole blocks of columns."""
        if columns % 128:
            part = pad(part, (0, -columns % 128 * part.shape[2] // columns))
        return torch.unflatten(part, 1, (projections, -1, 8)).transpose(1, 2).flatten(1, 3)

    if weights.kind == "int8-a16":
        assert weights.row_scales is not None
        return replace(packed, data=_pack_int8(arranged(data)), row_scales=weights.row_scales * INT8_FACTOR)
    if weights.kind == "int4-fp8":
        assert weights.scales is not None
        scales = _by_block(arranged(weights.scales.float() * 2**9), packing)
        return replace(packed, data=_pack_for_e4m3(arranged(data)), scales=scales)
    scales, factors = _scales_and_factors(weights, projections)
    scales = (scales / factors * 2.0**100 * 2.0 ** (EXCESS[weights.kind] - 100)).view(experts, rows, -1)
    if weights.kind == "nvfp4":  # Its stored scales have no zero.
        data = (data.view(experts, rows, -1, 8) * (scales != 0)[..., None]).flatten(2)
    data = _pack_codes(arranged(data))
    if packing.zeros:
        scales = _by_block(arranged(_join_zeros(scales, weights.zeros)), packing)
    elif weights.kind == "int4":
        scales = _pack_whole_scales(arranged(scales.bfloat16()), packing)
    else:
        data, scales = place_e2m1(data), _pack_byte_scales(arranged(scales.bfloat16()), packing)
    factors = factors[..., 0] if weights.row_scales is None else factors[..., 0] * weights.row_scales
    return replace(packed, data=data, scales=scales, row_scales=factors)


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


def _pack_for_e4m3(data: Tensor) -> Tensor:
    """A weight is a sign and three bits, which hold its magnitude, or one less if it is negative.

    For p = 0 they lie where byte e has its sign and mantissa. For p = 1 they lie 4 bits further round.
    """
    experts, rows = data.shape[:2]
    codes = torch.stack([data & 15, data >> 4], -1).reshape(experts * rows // 64, 64, -1, 4, 2, 4, 4)  # q, p, c, e last
    first, second = torch.where(codes < 8, 0x87 - codes, codes - 8).permute(4, 0, 2, 1, 5, 3, 6)
    words: Tensor = first | second << 4 | (second >> 4).roll(1, -1)
    return words.reshape(experts, rows // 64, -1, 64, 64).view(torch.int32)


def _pack_int8(data: Tensor) -> Tensor:
    """Half e of pair p is byte 2e + p % 2 of plane p // 2, as the code plus 128."""
    experts, rows = data.shape[:2]
    source = data.view(torch.uint8).reshape(-1, 64, data.shape[2] // 128, 4, 2, 2, 4, 2)  # q, p // 2, p % 2, c, e last
    planes = source.permute(0, 2, 4, 1, 6, 3, 7, 5).contiguous().bitwise_xor_(128)
    return planes.view(experts, rows // 64, -1, 2, 64, 64).view(torch.int32)


def _join_zeros(scales: Tensor, zeros: Tensor | None) -> Tensor:
    """A word for each group: the scale cut off to bf16, and below it the rest as bf16.

    That rest has at most three bits, so its lowest five are free for the zero point.
    """
    high = scales.view(torch.int32) & -0x10000
    rest = (scales - high.view(torch.float32)).view(torch.int32) >> 16 & 0xFFFF
    return high | rest | (8 if zeros is None else zeros.int())


def _pack_whole_scales(scales: Tensor, packing: Packing) -> Tensor:
    """Two groups share an int32, the narrowest load that Triton pipelines: of one row, or of rows r and r + 8."""
    if packing.scale_words:
        return _by_block(scales.contiguous().view(torch.int32), packing)
    experts, rows, _ = scales.shape
    return scales.reshape(experts, rows // 64, 4, 2, 8, -1).permute(0, 1, 5, 2, 4, 3).contiguous().view(torch.int32)


def _pack_byte_scales(scales: Tensor, packing: Packing) -> Tensor:
    """Only 8 bits of each scale vary. A word has two scales' bits in their places, and the next two's rotated by 8."""
    pairs = scales.contiguous().view(torch.int32) & (0x7F807F80 if packing.kind == "mxfp4" else 0x0FF00FF0)
    return _by_block(pairs[..., 0::2] | rotated(pairs[..., 1::2], 8), packing)


def _by_block(words: Tensor, packing: Packing) -> Tensor:
    """From [E, N, scale words] to [E, N/64, K/128, 64 rows, their words]."""
    experts, rows, _ = words.shape
    return words.reshape(experts, rows // 64, 64, -1, packing.scale_words).transpose(2, 3).contiguous()


@triton.constexpr_function
def is_packed(kind: str) -> bool:
    return kind in EXCESS or kind in ("int8-a16", "int4-fp8")


@triton.jit
def scale_offsets(block: tl.tensor, row: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Where the scale words of `row` start, for a block of 64 rows by 128 columns."""
    if PACKING.scale_words == 0:
        offset = block * 32 + row % 64 // 16 * 8 + row % 8
    else:
        offset = (block * 64 + row % 64) * PACKING.scale_words
    return offset


@triton.jit
def load_factors(factors: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """Those that `repack` leaves for the results of gate and of up."""
    return tl.load(factors + 2 * expert), tl.load(factors + 2 * expert + 1)
