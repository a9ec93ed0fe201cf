"""From the words of layout.py to bf16, two weights an instruction, or to e4m3."""

import triton
import triton.language as tl

from .layout import scale_offsets
from .registers import (
    and_or,
    both_halves,
    fma_pairs,
    in_registers,
    load_word_after,
    multiply_pairs,
    odd_bytes,
    rotate_right,
)


@triton.jit
def load_tile(
    weights: tl.tensor, scales: tl.tensor, block: tl.tensor, R: tl.constexpr, K: tl.constexpr, PACKING: tl.constexpr,
    ahead: tl.tuple, next_block: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """bf16 [R, 128], from that block of 64 rows and those below it.

    `ahead` has this block's scale words from `load_scales_ahead`, or is empty. The second result is the `ahead` of
    `next_block`.
    """
    BLOCKS: tl.constexpr = (K + 127) // 128
    row = tl.arange(0, R)
    below = row // 64 * BLOCKS
    words = _word_pointers(weights, block, below, row, PACKING)
    if PACKING.kind == "int8-a16":
        p0, p1, p2, p3 = int8_pairs(tl.load(words), tl.load(words + 1024))
    elif PACKING.scale_words == 0:
        scale = _load_shared_scales(scales + scale_offsets(block, 0, PACKING), R, BLOCKS, PACKING)
        sixteenth, offset = _sixteenth_and_offset(scale)
        p0, p1, p2, p3 = _symmetric_pairs(tl.load(words), scale, sixteenth, offset)
    else:
        pointers = scales + scale_offsets(block, 0, PACKING) + scale_offsets(below, row, PACKING)
        first = _load_scale_words(pointers, PACKING.scale_words - len(ahead))
        own = [word[:, None].broadcast_to(R, 4) for word in first + ahead]
        if PACKING.kind == "int4":
            p0, p1, p2, p3 = _int4_pairs(tl.load(words), own, PACKING)
        else:
            p0, p1, p2, p3 = e2m1_pairs(tl.load(words), own, PACKING)
        if len(ahead) > 0:
            ahead = load_scales_ahead(scales, next_block, first[0], K, PACKING)
    pairs = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    return values.reshape(R, 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(R, 128), ahead


@triton.jit
def load_scales_ahead(
    scales: tl.tensor, block: tl.tensor, like: tl.tensor, K: tl.constexpr, PACKING: tl.constexpr
) -> tl.tuple:
    """A tensor [R] for each scale word but the first one or two, which `load_tile` loads itself.

    They go straight into registers, in the layout of `like`, and so take no shared memory.
    """
    R: tl.constexpr = like.shape[0]
    FIRST: tl.constexpr = 2 if 32 * tl.extra.cuda.num_warps() > R else 1
    COUNT: tl.constexpr = PACKING.scale_words
    words = ()  # type: tl.tuple
    if COUNT > FIRST:
        row = tl.arange(0, R)
        scales += scale_offsets(block, 0, PACKING)
        scales += scale_offsets(row // 64 * ((K + 127) // 128), row, PACKING)
        for word in tl.static_range(FIRST, COUNT):
            words += (load_word_after(scales + word, like),)
    return words


@triton.jit
def load_e4m3_tile(
    weights: tl.tensor, scales: tl.tensor, block: tl.tensor, R: tl.constexpr, K: tl.constexpr, PACKING: tl.constexpr
) -> tl.tuple:
    """Unscaled e4m3 [R, 128], and the fp32 scales [R] of its rows."""
    row = tl.arange(0, R)
    below = row // 64 * (K // 128)
    words = tl.load(_word_pointers(weights, block, below, row, PACKING))
    stored = words, rotate_right(words, 4)
    first, second = [in_registers((four & -0x78787879) + (four >> 7 & 0x01010101)) for four in stored]  # 0x87878787
    fours = tl.join(first, second)
    even = tl.join(fours.to(tl.int8), (fours >> 16).to(tl.int8))
    odd = tl.join((fours >> 8).to(tl.int8), (fours >> 24).to(tl.int8))
    values = tl.join(even, odd).to(tl.float8e4nv, bitcast=True)
    scale = tl.load(scales + scale_offsets(block, 0, PACKING) + scale_offsets(below, row, PACKING))
    return values.reshape(R, 4, 4, 2, 4).permute(0, 2, 3, 1, 4).reshape(R, 128), scale


@triton.jit
def _word_pointers(
    weights: tl.tensor, block: tl.tensor, below: tl.tensor, row: tl.tensor, PACKING: tl.constexpr
) -> tl.tensor:
    """[R, 16], for rows that lie `below` blocks after that one."""
    SIZE: tl.constexpr = 1024 * PACKING.planes
    return weights + block * SIZE + ((below * SIZE + row % 64 * 16)[:, None] + tl.arange(0, 16)[None, :])


@triton.jit
def _load_shared_scales(scales: tl.tensor, R: tl.constexpr, BLOCKS: tl.constexpr, PACKING: tl.constexpr) -> tl.tensor:
    """[R, 1], with a row's one scale in both halves.

    Triton sends the weights through shared memory if a load has fewer elements than there are threads, so this and
    the next function load some words twice.
    """
    SPARE: tl.constexpr = 32 * tl.extra.cuda.num_warps() > R
    upper = tl.arange(0, R // 16)[:, None, None] * 16 + tl.arange(0, 8)[None, :, None]  # of two that share a word
    scales += scale_offsets(upper // 64 * BLOCKS, upper, PACKING) + tl.zeros([4 if SPARE else 2], tl.int32)
    shared = tl.load(scales)
    if SPARE:
        shared, _ = shared.reshape(R // 16, 8, 2, 2).split()
    shared, _ = shared.split()
    return tl.join(both_halves(shared, 0), both_halves(shared, 1)).permute(0, 2, 1).reshape(R, 1)


@triton.jit
def _load_scale_words(scales: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT tensors [R], from pointers [R] to the first words."""
    R: tl.constexpr = scales.shape[0]
    SPARE: tl.constexpr = 32 * tl.extra.cuda.num_warps() > R
    if COUNT == 4:
        even, odd = tl.load(scales[:, None] + tl.arange(0, 4)[None, :]).reshape(R, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        words = (first, second, third, fourth)  # type: tl.tuple
    else:
        if SPARE:
            first, second = tl.load(scales[:, None] + tl.arange(0, 2)[None, :] * (1 if COUNT > 1 else 0)).split()
            words = (first, second) if COUNT > 1 else (first,)
        else:
            words = (tl.load(scales),)
        for word in tl.static_range(len(words), COUNT):
            words += (tl.load(scales + word),)
    return words


@triton.jit
def int4_scales(scales: tl.tuple, PACKING: tl.constexpr) -> tl.tensor:
    """[R, 4n] for as many words of codes, from each run of four's scale words [R, n]. The high half is the scale."""
    if PACKING.zeros:
        q0, q1, q2, q3 = scales[0], scales[32 // PACKING.group], scales[64 // PACKING.group], scales[-1]
    elif PACKING.group == 64:
        q0, q2 = both_halves(scales[0], 0), both_halves(scales[0], 1)
        q1, q3 = q0, q2
    else:
        q0, q1 = both_halves(scales[0], 0), both_halves(scales[0], 1)
        q2, q3 = both_halves(scales[1], 0), both_halves(scales[1], 1)
    return _by_word(q0, q1, q2, q3)


@triton.jit
def _int4_pairs(words: tl.tensor, scales: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    if PACKING.zeros:
        pairs = _asymmetric_pairs(words, int4_scales(scales, PACKING), PACKING.fp16)
    else:
        derived = [_sixteenth_and_offset(two) for two in scales]  # for two groups an instruction
        sixteenth, offset = [both[0] for both in derived], [both[1] for both in derived]
        pairs = _symmetric_pairs(
            words, int4_scales(scales, PACKING), int4_scales(sixteenth, PACKING), int4_scales(offset, PACKING)
        )
    return pairs


@triton.jit
def _sixteenth_and_offset(scale: tl.tensor) -> tl.tuple:
    """The scale for a byte's upper nibble, and the scale times 0x8008, which is -8 * 2^-133."""
    return multiply_pairs(scale, 0x3D803D80), multiply_pairs(scale, -0x7FF77FF8)


@triton.jit
def _symmetric_pairs(words: tl.tensor, scale: tl.tensor, sixteenth: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """bf16 reads its low 8 bits as a whole number times 2^-133, so one FMA gives (code - 8) * scale, rounded once."""
    return (
        fma_pairs(words & 0x000F000F, scale, offset),
        fma_pairs(words & 0x00F000F0, sixteenth, offset),
        fma_pairs(words >> 8 & 0x000F000F, scale, offset),
        fma_pairs(words >> 8 & 0x00F000F0, sixteenth, offset),
    )


@triton.jit
def _asymmetric_pairs(words: tl.tensor, scales: tl.tensor, FP16: tl.constexpr) -> tl.tuple:
    """bf16 cannot hold a zero point times a scale, so the subtraction comes first. Only the last step rounds."""
    ONE: tl.constexpr = 0x3F803F80
    SIXTEENTH: tl.constexpr = 0x3D803D80
    scale, minus_zero = both_halves(scales, 1), both_halves(and_or(scales, 0x1F, 0x8000), 0)
    steps = (
        fma_pairs(words & 0x000F000F, ONE, minus_zero),
        fma_pairs(words & 0x00F000F0, SIXTEENTH, minus_zero),
        fma_pairs(words >> 8 & 0x000F000F, ONE, minus_zero),
        fma_pairs(words >> 8 & 0x00F000F0, SIXTEENTH, minus_zero),
    )
    if FP16:
        rest = both_halves(scales & 0xFFE0, 0)
        pairs = [fma_pairs(step, scale, multiply_pairs(step, rest)) for step in steps]
    else:
        pairs = [multiply_pairs(step, scale) for step in steps]
    return pairs


@triton.jit
def int8_pairs(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Exactly the codes over INT8_FACTOR: a byte times 2^-133, times 2^127, less 2."""
    stored = first & 0x00FF00FF, odd_bytes(first), second & 0x00FF00FF, odd_bytes(second)
    return [fma_pairs(pair, 0x7F007F00, -0x3FFF4000) for pair in stored]


@triton.jit
def e2m1_pairs(words: tl.tensor, scales: tl.tuple, PACKING: tl.constexpr) -> tl.tuple:
    """The four scaled pairs of words [R, 4n], from each run of four words' scale words [R, n].

    With its exponent in bf16's lowest two bits of exponent, a code reads as 2^-126 of its value, 0.5 included.
    """
    CODE: tl.constexpr = -0x7E3F7E40  # 0x81C081C0
    first, second = scales[0], scales[-1]
    if PACKING.kind == "mxfp4":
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
