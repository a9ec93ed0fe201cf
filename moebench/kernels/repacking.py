"""What the layouts of both paths share."""

import torch
from torch import Tensor

COPIED_BYTES = 2**28  # that repacking handles at a time, since a layer may fill most of the card
# Where the four bits of each e2m1 code lie, from its mantissa to its sign, for the low half of each pair. The high
# half is 16 bits further round. Three pairs reach bf16's bits 6, 7, 8 and 15 in one rotation.
E2M1_PLACES = (0, 1, 2, 9, 4, 5, 6, 13, 10, 11, 12, 19, 14, 7, 8, 15)


def place_e2m1(words: Tensor) -> Tensor:
    """From words in which half e of pair p is the nibble at bit 16e + 4p."""
    placed = torch.zeros_like(words)
    for bit, place in enumerate(E2M1_PLACES):
        placed |= rotated(words >> bit & 0x10001, place)
    return placed


def rotated(words: Tensor, left: int) -> Tensor:
    """For words whose top bit is clear."""
    return words << left | words >> 32 - left if left else words
