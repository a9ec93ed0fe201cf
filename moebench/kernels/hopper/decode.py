"""From the 4-bit words of layout.py to bf16, two weights an instruction."""

import triton
import triton.language as tl

from .layout import scale_offsets
from .registers import and_or, both_halves, fma_pairs, load_word_after, multiply_pairs, rotate_right


@triton.jit
def load_tile(
    weights: tl.tensor, scales: tl.tensor, block: tl.tensor, R: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr,
    CRAMPED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """bf16 [R, 128], from that block of 64 rows and those below it.

    CRAMPED keeps nvfp4's second scale word out of shared memory; it is then read from the cache line that the first
    one brought in.
    """
    row = tl.arange(0, R)
    below = row // 64 * (K // 128)
    words = weights + block * 1024 + ((below * 1024 + row % 64 * 16)[:, None] + tl.arange(0, 16)[None, :])
    scales += scale_offsets(block, 0, KIND)
    # Triton sends the weights through shared memory if a load has fewer elements than there are threads.
    SPARE: tl.constexpr = 32 * tl.extra.cuda.num_warps() > R
    if KIND == "int4":
        upper = tl.arange(0, R // 16)[:, None, None] * 16 + tl.arange(0, 8)[None, :, None]  # of two that share a word
        scales += scale_offsets(upper // 64 * (K // 128), upper, KIND) + tl.zeros([4 if SPARE else 2], tl.int32)
        shared = tl.load(scales)
        if SPARE:
            shared, _ = shared.reshape(R // 16, 8, 2, 2).split()
        shared, _ = shared.split()
        scale = tl.join(both_halves(shared, 0), both_halves(shared, 1)).permute(0, 2, 1).reshape(R, 1)
        p0, p1, p2, p3 = _int4_pairs(tl.load(words), scale)
    else:
        scales += scale_offsets(below, row, KIND)
        if SPARE:
            first, second = tl.load(scales[:, None] + tl.arange(0, 2)[None, :] * (1 if KIND == "nvfp4" else 0)).split()
        else:
            first = tl.load(scales)
            second = first
            if KIND == "nvfp4":
                second = load_word_after(scales + 1, first) if CRAMPED else tl.load(scales + 1)
        p0, p1, p2, p3 = e2m1_pairs(
            tl.load(words), first[:, None].broadcast_to(R, 4), second[:, None].broadcast_to(R, 4), KIND
        )
    pairs = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    return values.reshape(R, 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(R, 128)


@triton.jit
def _int4_pairs(words: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """bf16 reads its low 8 bits as a whole number times 2^-133, so one FMA gives (code - 8) * scale, rounded once."""
    sixteenth = multiply_pairs(scale, 0x3D803D80)  # for the upper nibble
    offset = multiply_pairs(scale, -0x7FF77FF8)  # by 0x8008, which is -8 * 2^-133
    return (
        fma_pairs(words & 0x000F000F, scale, offset),
        fma_pairs(words & 0x00F000F0, sixteenth, offset),
        fma_pairs(words >> 8 & 0x000F000F, scale, offset),
        fma_pairs(words >> 8 & 0x00F000F0, sixteenth, offset),
    )


@triton.jit
def e2m1_pairs(words: tl.tensor, first: tl.tensor, second: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The four scaled pairs of words [R, 4n], from each run of four words' two scale words [R, n].

    With its exponent in bf16's lowest two bits of exponent, a code reads as 2^-126 of its value, 0.5 included.
    """
    CODE: tl.constexpr = -0x7E3F7E40  # 0x81C081C0
    if KIND == "mxfp4":
        a, b = first & 0x7F807F80, rotate_right(first, 8) & 0x7F807F80
        early = _by_word(both_halves(a, 0), both_halves(a, 1), both_halves(b, 0), both_halves(b, 1))
        late = early
    else:
        a, b = and_or(first, 0x0FF00FF0, 0x70007000), and_or(rotate_right(first, 8), 0x0FF00FF0, 0x70007000)
        c, d = and_or(second, 0x0FF00FF0, 0x70007000), and_or(rotate_right(second, 8), 0x0FF00FF0, 0x70007000)
        early = _by_word(both_halves(a, 0), both_halves(b, 0), both_halves(c, 0), both_halves(d, 0))
        late = _by_word(both_halves(a, 1), both_halves(b, 1), both_halves(c, 1), both_halves(d, 1))
    return (
        multiply_pairs(words << 6 & CODE, early),
        multiply_pairs(words << 2 & CODE, early),
        multiply_pairs(rotate_right(words, 4) & CODE, late),
        multiply_pairs(and_or(words >> 8, 0x00400040, words & (CODE ^ 0x00400040)), late),
    )


@triton.jit
def _by_word(q0: tl.tensor, q1: tl.tensor, q2: tl.tensor, q3: tl.tensor) -> tl.tensor:
    """Joins, since choosing by tl.arange here makes Triton send the weights through shared memory."""
    return tl.join(tl.join(q0, q2), tl.join(q1, q3)).reshape(q0.shape[0], 4 * q0.shape[1])
