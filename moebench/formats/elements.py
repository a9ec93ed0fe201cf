"""Element types and their packing. No tables and no host constants, so all of it can be captured in a CUDA graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from moebench.formats.facts import BITS


class Float(NamedTuple):
    mantissa: int  # bits
    bias: int
    largest: float


FLOATS = {
    "e4m3": Float(3, 7, 448.0),
    "e4m3fnuz": Float(3, 8, 240.0),  # for rounding only: no weights are stored in it
    "e3m2": Float(2, 3, 28.0),
    "e2m3": Float(3, 1, 7.5),
    "e2m1": Float(1, 1, 6.0),
}
_HALF_MANTISSA, _HALF_BIAS = 10, 15


def nearest(element: str, values: Tensor) -> Tensor:
    """fp32 values rounded to the type, ties to even, saturating."""
    if element == "int8":
        return values.round().clamp_(-128, 127)
    mantissa, bias, largest = FLOATS[element]
    values = values.clamp(-largest, largest)  # a cast alone gives NaN on some devices
    if element == "e4m3":
        return values.to(torch.float8_e4m3fn).float()
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = binade.clamp_min_(2.0 ** (1 - bias)).mul_(2.0**-mantissa)
    return values.div_(step).round_().mul_(step)


def store(element: str, values: Tensor) -> Tensor:
    """Values of the type, as packed data."""
    if BITS[element] == 8:
        return values.to(torch.int8 if element == "int8" else torch.float8_e4m3fn)
    # Rescaled to fp16's bias, a small float is the top of an fp16's magnitude bits, subnormals included.
    mantissa, bias, _ = FLOATS[element]
    half = (values * 2.0 ** (bias - _HALF_BIAS)).half().view(torch.int16)
    sign = 1 << (BITS[element] - 1)
    return pack(((half >> (_HALF_MANTISSA - mantissa)) & (sign - 1) | (half >> 15) & sign).byte(), BITS[element])


def fetch(element: str, data: Tensor) -> Tensor:
    """Packed data as fp32. INT4 gives its nibbles, 0 to 15."""
    if BITS[element] >= 8:
        return data.float()
    codes = unpack(data, BITS[element])
    if element == "int4":
        return codes.float()
    mantissa, bias, _ = FLOATS[element]
    codes, sign = codes.short(), 1 << (BITS[element] - 1)
    half = (codes & (sign - 1)) << (_HALF_MANTISSA - mantissa) | (codes & sign) << (16 - BITS[element])
    return half.view(torch.float16).float().mul_(2.0 ** (_HALF_BIAS - bias))


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes of 4 or 6 bits as a little-endian bit stream along the last axis."""
    if bits == 4:
        return codes[..., 0::2] | codes[..., 1::2] << 4
    a, b, c, d = codes.unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)


def unpack(data: Tensor, bits: int) -> Tensor:
    if bits == 4:
        return torch.stack([data & 15, data >> 4], -1).flatten(-2)
    low, middle, high = data.unflatten(-1, (-1, 3)).unbind(-1)
    return torch.stack([low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2], -1).flatten(-2) & 63


def power_of_two(e8m0: Tensor) -> Tensor:
    """E8M0 bytes as fp32. Byte 0 is the subnormal 2^-127, and byte 255 is NaN."""
    return (e8m0.int() << 23).clamp_min_(1 << 22).view(torch.float32).masked_fill_(e8m0 == 255, torch.nan)
