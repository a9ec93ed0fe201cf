"""Encoders and decoders of weights, [..., N, K], and of activations, [tokens, K]. None waits for the device."""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from moebench.formats import elements
from moebench.formats.elements import FLOATS
from moebench.formats.facts import FnuzRule, Format, rule_named

E4M3_MAX = FLOATS["e4m3"].largest
NVFP4_MAX = FLOATS["e2m1"].largest * E4M3_MAX
SMALLEST_FP8_SCALE = 1 / (E4M3_MAX * 512)  # vLLM's bound on a dynamic scale


class Packed(NamedTuple):
    """The tensors of a `Matrix`, which documents them."""

    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    groups: Tensor | None = None


def encode(format: Format, values: Tensor, projections: int = 1) -> Packed:
    """Quantizes fp32 weights whose rows are that many projections, each with a global scale of its own."""
    element = format.element
    if format.scaling is None:
        return Packed(values.to(getattr(torch, format.dtype)))
    if format.scaling == "mx":
        assert format.block
        rounded, e8m0 = quantize_mx(element, "even", values.unflatten(-1, (-1, format.block[1])))
        return Packed(elements.store(element, rounded.flatten(-2)), e8m0.squeeze(-1))
    if format.has_global_scales:
        return _encode_under_global_scale(format, values, projections)
    blocks = _blocks(values, format.block or (1, values.shape[-1]))
    if element == "int4":
        return _encode_int4(blocks, format.asymmetric)
    scales = _storable(blocks.abs().amax((-3, -1), keepdim=True) / (127.5 if element == "int8" else E4M3_MAX))
    data = elements.store(element, elements.nearest(element, blocks / scales)).reshape(values.shape)
    return Packed(data, scales[..., 0, :, 0].to(torch.bfloat16 if format.scaling == "group" else torch.float32))


def decode(format: Format, packed: Packed) -> Tensor:
    values = elements.fetch(format.element, packed.data)
    scales, zeros = packed.scales, packed.zeros
    if scales is not None:
        scales = elements.power_of_two(scales) if format.scaling == "mx" else scales.float()
    if packed.global_scales is not None:
        by_row = _for_each_row(packed.global_scales, values.shape[-2])
        scales = by_row if scales is None else scales * by_row
    if scales is None:
        return values
    block = format.block or (1, values.shape[-1])
    if packed.groups is not None:
        group_of = packed.groups.long().repeat_interleave(values.shape[-2] // packed.groups.shape[-2], -2)
        block, scales, zeros = (
            (1, 1),
            scales.gather(-1, group_of),
            None if zeros is None else zeros.gather(-1, group_of),
        )
    blocks = _blocks(values, block)
    if format.element == "int4":
        blocks.sub_(8 if zeros is None else zeros[..., None, :, None])
    return blocks.mul_(scales[..., None, :, None]).reshape(values.shape)


def round_activations(rule: str | None, values: Tensor, scale: Tensor | None = None) -> Tensor:
    """Quantizes fp32 [tokens, K] by the rule and decodes it again. Calibrated rules take `scale`, 0-D or [tokens]."""
    if rule is None or not values.numel():
        return values
    rounded, scales = quantize_activations(rule, values, scale)
    return rounded.mul_(scales).flatten(-2)


def quantize_activations(rule: str, values: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The elements, fp32 [tokens, groups, columns], and the fp32 factors that decode them by broadcasting."""
    facts = rule_named(rule)
    element, scaling = facts.element, facts.scaling
    fp8_max = facts.largest if isinstance(facts, FnuzRule) else E4M3_MAX
    groups = values.unflatten(-1, (-1, facts.group or values.shape[-1]))
    if facts.calibrated:
        if scale is None:
            raise ValueError(f"the rule '{rule}' needs a calibrated scale, such as Experts.a1_scales.")
        scales = scale[..., None, None]
        if scaling == "nvfp4":
            rounded, block_scales = quantize_nvfp4(groups, scales)
            return rounded, block_scales * scales
    elif scaling in ("tensor", "token", "group"):
        largest = groups.abs().amax() if scaling == "tensor" else groups.abs().amax(-1, keepdim=True)
        # On a GPU, torch divides by a number through its reciprocal. That last bit decides the many exact ties.
        if element == "int8":
            scales = largest.clamp_min(1e-10) / largest.new_full((), facts.integer_steps)
        else:
            scales = (largest / largest.new_full((), fp8_max)).clamp_min(1 / (fp8_max * 512))
    else:
        rounded, e8m0 = quantize_mx(element, scaling, groups)
        return rounded, elements.power_of_two(e8m0)
    if isinstance(facts, FnuzRule):
        scales = 2 * scales if facts.calibrated else scales  # a stored scale is e4m3's
        return elements.nearest(element, (groups / scales).clamp_(-fp8_max, fp8_max)), scales
    return elements.nearest(element, groups / scales), scales


def quantize_nvfp4(blocks: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Elements and block scales, both fp32, with value = element * block scale * global scale."""
    wanted = blocks.abs().amax(-1, keepdim=True) * (1 / FLOATS["e2m1"].largest) * global_scale.reciprocal()
    scales = elements.nearest("e4m3", wanted)
    inverse = (scales * global_scale).reciprocal().masked_fill_(scales == 0, 0)
    return elements.nearest("e2m1", blocks * inverse), scales


def quantize_mx(element: str, scaling: str, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 elements and E8M0 bytes. The exponent comes from the bits, because log2 rounds at the thresholds."""
    mantissa, _, largest = FLOATS[element]
    # The scale doubles when adding this to the block maximum's 23 fraction bits carries into its exponent.
    carry = {
        "floor": 0,
        "even": 1 << (22 - mantissa),
        "ct": 1 << 21,
        "rceil": 0x7FFFFF & ~struct.unpack("i", struct.pack("f", largest))[0],
    }[scaling]
    exponents = (blocks.abs().amax(-1, keepdim=True).view(torch.int32) + carry) >> 23
    e8m0 = (exponents - int(math.log2(largest))).clamp_(0, 254).byte()
    return elements.nearest(element, blocks / elements.power_of_two(e8m0)), e8m0


def global_scale_for(format: Format, largest: Tensor) -> Tensor:
    """The per-tensor scale, of weights or activations, that fits values up to `largest`."""
    return _storable(largest / (NVFP4_MAX if format.scaling == "nvfp4" else E4M3_MAX))


def _encode_under_global_scale(format: Format, values: Tensor, projections: int) -> Packed:
    global_scales = global_scale_for(format, values.unflatten(-2, (projections, -1)).abs().amax((-2, -1)))
    by_row = _for_each_row(global_scales, values.shape[-2])
    if format.block is None:
        return Packed(elements.store("e4m3", elements.nearest("e4m3", values / by_row)), global_scales=global_scales)
    rounded, scales = quantize_nvfp4(values.unflatten(-1, (-1, format.block[1])), by_row[..., None])
    data = elements.store("e2m1", rounded.flatten(-2))
    return Packed(data, elements.store("e4m3", scales.squeeze(-1)), global_scales=global_scales)


def _encode_int4(blocks: Tensor, asymmetric: bool) -> Packed:
    if asymmetric:
        low, high = blocks.amin(-1, keepdim=True).clamp_max(0), blocks.amax(-1, keepdim=True).clamp_min(0)
        # GPTQ stores zero - 1, so a zero point of 0 is avoided: the positive side gets at most 14 steps.
        scales = _storable(torch.maximum((high - low) / 15, high / 14))
        zeros = (-low / scales).round().clamp(1, 15)
    else:
        scales, zeros = _storable(blocks.abs().amax(-1, keepdim=True) / 7.5), None
    codes = (blocks / scales).round_().add_(8 if zeros is None else zeros).clamp_(0, 15).byte()
    data = elements.pack(codes.flatten(-2).squeeze(-2), 4)
    return Packed(data, scales[..., 0, :, 0].bfloat16(), None if zeros is None else zeros[..., 0, :, 0].byte())


def _storable(scales: Tensor) -> Tensor:
    """Positive fp32 scales that bf16 holds exactly, since compressed-tensors writes them so."""
    return scales.clamp_min(1e-12).bfloat16().float()


def _for_each_row(global_scales: Tensor, rows: int) -> Tensor:
    """[..., projections] as [..., rows, 1]."""
    return torch.repeat_interleave(global_scales, rows // global_scales.shape[-1], -1).unsqueeze(-1)


def _blocks(values: Tensor, block: tuple[int, int]) -> Tensor:
    """[..., N, K] as [..., N/rows, rows, K/columns, columns]."""
    return torch.unflatten(values.unflatten(-1, (-1, block[1])), -3, (-1, block[0]))
