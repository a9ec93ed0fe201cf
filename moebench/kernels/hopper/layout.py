"""The order in which int4 weights are stored for Hopper. Other formats stay as they come.

A matrix [E, N, K] becomes int32 [E, N/64, K/128, 64 rows, 16 words]. Word 4c + q of a row holds columns
32q + 8p + 2c + e (p < 4, e < 2), with nibble p of half e. Those are the columns that lane c of a quad feeds to the
tensor core, so one 16-byte load unpacks with no shuffle. Gate and up rows alternate in runs of 8, which puts both
inputs of SwiGLU in one thread.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..weights import Weights


def repack(weights: Weights, gated: bool) -> Weights:
    if weights.kind != "int4":
        return weights
    assert weights.scales is not None
    data, scales = weights.data, weights.scales
    if data.is_meta:  # Compiling reads only the dtypes, and arithmetic on such tensors imports torch's own compiler.
        return replace(weights, data=data.view(torch.int32), scales=data.view(torch.int32))
    if gated:
        data, scales = (part.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1, 3) for part in (data, scales))
    return replace(weights, data=_pack_codes(data), scales=_pack_scales(scales))


def _pack_codes(data: Tensor) -> Tensor:
    experts, rows, _ = data.shape
    source = data.reshape(experts * rows // 64, 64, -1, 4, 2, 2, 4)  # block, row, group, q, p // 2, p % 2, c
    even, odd = source.permute(5, 0, 2, 1, 6, 3, 4)  # each is block, group, row, c, q, p // 2
    halves = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -2)
    return halves.reshape(experts, rows // 64, -1, 64, 64).view(torch.int32)


def _pack_scales(scales: Tensor) -> Tensor:
    """Rows r and r + 8 share an int32, the narrowest load that Triton pipelines."""
    experts, rows, _ = scales.shape
    return scales.reshape(experts, rows // 64, 4, 2, 8, -1).permute(0, 1, 5, 2, 4, 3).contiguous().view(torch.int32)


@triton.jit
def scale_offsets(block: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where the scale word of `row` lies, for a block of 64 rows by 128 columns."""
    return block * 32 + row % 64 // 16 * 8 + row % 8
