"""How stored weights become one tile of a dot. A new element type adds a branch to `element_tile`."""

import triton
import triton.language as tl

from ..hopper.registers import fma_halves, in_registers
from .elements import power_of_two, widen


@triton.jit
def element_tile(
    data: tl.tensor, row: tl.tensor, start: tl.tensor, N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr,
    DEPTH: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Unscaled [R, DEPTH] from column `start` of the int64 rows [R, 1], counted through all experts. Finite past K.

    A 4-bit code lies in the lowest values of bf16, where int4 reads 2^133 and e2m1 2^126 times too small.
    """
    if data.dtype.element_ty == tl.int32:
        tile = _nibbles(data, row, start, N, K, ELEMENT, DEPTH, PTX)
    elif data.dtype.element_ty != tl.uint8:
        tile = load_columns(data + row * K, start, K, DEPTH)
    elif ELEMENT == "e4m3":
        tile = widen(load_columns(data + row * K, start, K, DEPTH), ELEMENT)
    else:
        tile = widen(_sixes(data, row, start, K, DEPTH), ELEMENT)
    return tile


@triton.jit
def scaled_tile(
    tile: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    place: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    ARITHMETIC: tl.constexpr,
) -> tl.tensor:
    """[R, DEPTH] of type ARITHMETIC. `place` [R, runs] says where the scale and zero point of each run of columns lie.

    Only the last step rounds, so bf16 gives the same weights as fp32 does once it is rounded, and two an instruction.
    """
    runs = tile.to(ARITHMETIC).reshape(place.shape[0], place.shape[1], tile.shape[1] // place.shape[1])
    scale = tl.load(scales + place)[:, :, None]
    if SCALE == "e8m0":
        scale = power_of_two(scale)
    elif SCALE == "e4m3":
        scale = widen(scale, SCALE)
    scale = scale.to(tl.float32)
    if ELEMENT == "int4":  # No float holds 2^133, so the scale takes the rest.
        zero = 8.0 if zeros is None else tl.load(zeros + place).to(tl.float32)[:, :, None]
        runs, scale = _fma(runs, 2.0**126, zero * (-1 / 128)), scale * 128
    elif ELEMENT == "e2m1":
        runs = _fma(runs, 2.0**126, None)
    rest = None
    if runs.dtype == tl.bfloat16 and SCALE is None and scales.dtype.element_ty != tl.bfloat16:
        rest = _fma(runs, scale - scale.to(tl.bfloat16), None)  # exact for the three bits that fp16 has more
    runs = _fma(runs, scale, rest)
    if ELEMENT == "e2m1" and runs.dtype == tl.float32:  # bf16 holds these, and rounding takes AMD four instructions.
        runs = runs.to(tl.bfloat16, fp_downcast_rounding="rtz")
    return runs.reshape(tile.shape[0], tile.shape[1])


@triton.jit
def _fma(runs: tl.tensor, factor: tl.tensor, added: tl.tensor) -> tl.tensor:
    """In the type of `runs`. `added` may be None."""
    if runs.dtype == tl.bfloat16:
        runs = fma_halves(runs, tl.cast(factor, tl.bfloat16), tl.cast(0.0 if added is None else added, tl.bfloat16))
    else:
        runs = runs * factor if added is None else runs * factor + added
    return runs


@triton.jit
def groups_of_runs(
    start: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, PREFETCH: tl.constexpr
) -> tl.tensor:
    """[1, runs]: the group of each run of a step's columns. Runs are as long as they can be within one group.

    PREFETCH shows Triton which groups are neighbours. It then loads their scales ahead, through shared memory.
    """
    RUN: tl.constexpr = (GROUP | DEPTH) & -(GROUP | DEPTH)  # the largest power of two that divides both
    run = tl.arange(0, DEPTH // RUN)[None, :]
    if PREFETCH and RUN == GROUP and K % DEPTH == 0:
        groups = start // DEPTH * (DEPTH // RUN) + run
    else:
        groups = tl.minimum(start + run * RUN, K - 1) // GROUP
    return groups


@triton.jit
def load_columns(rows: tl.tensor, start: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """[R, DEPTH] from pointers to the rows [R, 1], with zeros past column K."""
    column = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + column) if K % DEPTH == 0 else tl.load(rows + column, column < K, 0.0)


@triton.jit
def _nibbles(
    data: tl.tensor, row: tl.tensor, start: tl.tensor, N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr,
    DEPTH: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the words of layout.py."""
    R: tl.constexpr = row.shape[0]
    BLOCKS: tl.constexpr = (K + 127) // 128
    HELD: tl.constexpr = (DEPTH + 127) // 128  # blocks
    word = tl.arange(0, 16 * HELD)[None, :]
    block = start // 128 if HELD == 1 else tl.minimum(start // 128 + word // 16, BLOCKS - 1)
    words = tl.load(data + (row // N * (BLOCKS * N) + row % N) * 16 + (block * (N * 16) + word % 16))
    words = words.to(tl.uint32, bitcast=True)
    CODE: tl.constexpr = 0x000F000F if ELEMENT == "int4" else 0x81C081C0
    if ELEMENT == "int4":
        p0, p1, p2, p3 = words & CODE, words >> 4 & CODE, words >> 8 & CODE, words >> 12 & CODE
    else:
        p0, p1, p2 = words << 6 & CODE, words << 2 & CODE, (words >> 4 | words << 28) & CODE
        p3 = words >> 8 & 0x00400040 | words & 0x81808180
    if DEPTH >= 128:
        pairs = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    else:  # Such a step uses only part of what it loaded.
        p0, p1 = tl.where(start & 64 == 0, p0, p2), tl.where(start & 64 == 0, p1, p3)
        pairs = tl.join(p0, p1) if DEPTH == 64 else tl.where(start & 32 == 0, p0, p1)
    if PTX:  # or the compiler computes some halves apart, and then joins them
        pairs = in_registers(pairs)
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    return halves.reshape(R, HELD, 16, DEPTH // HELD // 32, 2).permute(0, 1, 3, 2, 4).reshape(R, DEPTH)


@triton.jit
def _sixes(data: tl.tensor, row: tl.tensor, start: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Three words hold four runs of 24 bits, and each run four codes."""
    triple = tl.minimum(start // 16 + tl.arange(0, DEPTH // 16)[None, :], K // 16 - 1)
    words = data.to(tl.pointer_type(tl.uint32)) + (row * (K // 16) + triple) * 3
    low, middle, high = tl.load(words), tl.load(words + 1), tl.load(words + 2)
    runs = _interleave_four(low, low >> 24 | middle << 8, middle >> 16 | high << 16, high >> 8)
    return _interleave_four(runs, runs >> 6, runs >> 12, runs >> 18) & 63


@triton.jit
def _interleave_four(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
