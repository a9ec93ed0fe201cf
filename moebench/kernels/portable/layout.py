"""How the portable path stores 4-bit weights, so that one mask turns two codes into bf16.

A matrix [E, N, K] becomes int32 [E, K/128, N, 16 words], with K padded by zeros. A step of a tile is then one run of
memory. Word j of a row holds columns 32p + 2j + e (p < 4, e < 2), as half e of pair p. Every GPU's dot gives a thread
neighbouring columns, and the same ones of each 32, so no code has to move between threads. Scales stay as they are.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..repacking import COPIED_BYTES, place_e2m1
from ..weights import Weights


def repack(weights: Weights) -> Weights:
    if weights.element not in ("int4", "e2m1"):
        return weights
    experts, rows, columns = weights.shape
    words = weights.data.new_empty(experts, -(-columns // 128), rows, 16, dtype=torch.int32)
    if not words.is_meta:
        count = max(1, COPIED_BYTES // words[0].nbytes)
        for source, target in zip(weights.data.split(count), words.split(count), strict=True):
            target.copy_(_words(source) if weights.element == "int4" else place_e2m1(_words(source)))
    return replace(weights, data=words)


def _words(data: Tensor) -> Tensor:
    """Half e of pair p is the nibble at bit 16e + 4p."""
    padded = pad(data, (0, -data.shape[2] % 64)).unflatten(2, (-1, 2, 2, 16))  # block, p // 2, p % 2, j last
    even, odd = padded.permute(4, 0, 2, 1, 5, 3)  # each is expert, block, row, j, p // 2
    return torch.stack([even & 15 | odd << 4, even >> 4 | odd & 0xF0], -2).flatten(3).view(torch.int32)
