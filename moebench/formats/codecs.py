"""Encoders and decoders. Each works on the last two axes, [..., N, K]."""

import torch
from torch import Tensor

from moebench.formats.facts import Format

E4M3_MAX = 448.0


def encode(format: Format, values: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """fp32 values to (data, scales, zeros)."""
    if format.block is None:
        return values.to(getattr(torch, format.dtype)), None, None
    blocks = _blocks(values, format.block)
    if format.element == "e4m3":
        scales = (blocks.abs().amax((-3, -1), keepdim=True) / E4M3_MAX).clamp_min(1e-12)
        data = (blocks / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
        return data.reshape(values.shape), scales[..., 0, :, 0], None
    if format.asymmetric:
        low, high = blocks.amin(-1, keepdim=True).clamp_max(0), blocks.amax(-1, keepdim=True).clamp_min(0)
        scales = ((high - low) / 15).clamp_min(1e-12).bfloat16()
        zeros = (-low / scales).round().clamp(0, 15)
    else:
        scales, zeros = (blocks.abs().amax(-1, keepdim=True) / 7.5).clamp_min(1e-12).bfloat16(), None
    codes = ((blocks / scales).round() + (8 if zeros is None else zeros)).clamp(0, 15).byte().reshape(values.shape)
    data = codes[..., 0::2] | codes[..., 1::2] << 4
    return data, scales[..., 0, :, 0], None if zeros is None else zeros[..., 0, :, 0].byte()


def decode(format: Format, data: Tensor, scales: Tensor | None, zeros: Tensor | None) -> Tensor:
    if format.block is None or scales is None:
        return data.float()
    values = data.float() if format.element == "e4m3" else torch.stack([data & 15, data >> 4], -1).flatten(-2).float()
    blocks = _blocks(values, format.block)
    if format.element == "int4":
        blocks = blocks - (8 if zeros is None else zeros[..., None, :, None])
    return (blocks * scales[..., None, :, None]).reshape(values.shape)


def round_activations(rule: str | None, values: Tensor) -> Tensor:
    """Quantizes fp32 [tokens, K] by the rule and decodes it again."""
    if rule is None:
        return values
    groups = values.unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / E4M3_MAX
    return ((groups / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def _blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    """[..., N, K] as [..., N/rows, rows, K/columns, columns]."""
    return values.unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
