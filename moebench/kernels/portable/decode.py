"""How stored weights become one tile of a dot. A new element type adds a branch to `element_tile`."""

import triton
import triton.language as tl

from .elements import bits_of, power_of_two, widen


@triton.jit
def element_tile(
    data: tl.tensor, row: tl.tensor, start: tl.tensor, K: tl.constexpr, ELEMENT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Unscaled [R, DEPTH] from column `start` of the int64 rows [R, 1], counted through all experts. Finite past K."""
    if data.dtype.element_ty != tl.uint8:
        tile = load_columns(data + row * K, start, K, DEPTH)
    elif ELEMENT == "int4":
        tile = _nibbles(data, row, start, K, DEPTH)
    elif bits_of(ELEMENT) == 4:
        tile = widen(_nibbles(data, row, start, K, DEPTH), ELEMENT)
    elif bits_of(ELEMENT) == 6:
        tile = widen(_sixes(data, row, start, K, DEPTH), ELEMENT)
    else:
        tile = widen(load_columns(data + row * K, start, K, DEPTH), ELEMENT)
    return tile


@triton.jit
def scaled_tile(
    tile: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    place: tl.tensor,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """fp32 [R, DEPTH]. `place` [R, runs] says where the scale and zero point of each run of columns lie."""
    runs = tile.to(tl.float32).reshape(place.shape[0], place.shape[1], tile.shape[1] // place.shape[1])
    if zeros is not None:
        runs -= tl.load(zeros + place).to(tl.float32)[:, :, None]
    elif ELEMENT == "int4":
        runs -= 8.0
    scale = tl.load(scales + place)
    if SCALE == "e8m0":
        scale = power_of_two(scale)
    elif SCALE == "e4m3":
        scale = widen(scale, SCALE)
    return (runs * scale.to(tl.float32)[:, :, None]).reshape(tile.shape[0], tile.shape[1])


@triton.jit
def groups_of_runs(start: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """[1, runs]: the group of each run of a step's columns. Runs are as long as they can be within one group."""
    RUN: tl.constexpr = (GROUP | DEPTH) & -(GROUP | DEPTH)  # the largest power of two that divides both
    return tl.minimum(start + tl.arange(0, DEPTH // RUN)[None, :] * RUN, K - 1) // GROUP


@triton.jit
def load_columns(rows: tl.tensor, start: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """[R, DEPTH] from pointers to the rows [R, 1], with zeros past column K."""
    column = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + column) if K % DEPTH == 0 else tl.load(rows + column, column < K, 0.0)


@triton.jit
def _nibbles(data: tl.tensor, row: tl.tensor, start: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    packed = load_columns(data + row * (K // 2), start // 2, K // 2, DEPTH // 2)
    return tl.interleave(packed & 15, packed >> 4)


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
