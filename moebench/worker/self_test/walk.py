"""Loads that each wait for the one before. Their time is the memory's latency, which shows a cache as no rate does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

STRIDE = 15 * 32  # words: an odd number of 128-byte lines, so that the loads spread over a cache's sets


def walk(words: Tensor) -> Tensor:
    """The last of every STRIDE-th word, as `words[::STRIDE][-1:]` is."""
    last = torch.empty(1, dtype=words.dtype, device=words.device)
    _walk[(1,)](words, last, triton.cdiv(len(words), STRIDE), 0, STRIDE, num_warps=1)
    return last


@triton.jit(do_not_specialize=["zero"])
def _walk(words: tl.tensor, last: tl.tensor, steps: int, zero: int, STRIDE: tl.constexpr) -> None:
    word = tl.load(words)
    for step in range(1, steps):
        word = tl.load(words + step * STRIDE + (word & zero))  # the compiler cannot know that this adds nothing
    tl.store(last, word)
