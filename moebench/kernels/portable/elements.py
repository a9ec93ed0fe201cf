"""The small float types, named eXmY by their bits of exponent and mantissa, in arithmetic that every GPU has."""

import triton
import triton.language as tl


@triton.constexpr_function
def bits_of(element: str) -> int:
    return 1 + int(element[1]) + int(element[3])


@triton.constexpr_function
def mantissa_of(element: str) -> int:
    return int(element[3])


@triton.constexpr_function
def bias_of(element: str) -> int:
    return (1 << (int(element[1]) - 1)) - 1


@triton.constexpr_function
def largest_of(element: str) -> float:
    return {"e4m3": 448.0, "e3m2": 28.0, "e2m3": 7.5, "e2m1": 6.0}[element]


@triton.jit
def widen(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """fp16 values. A code moved under the bits of fp16 is off only by the two biases, subnormals included."""
    SIGN: tl.constexpr = 1 << (bits_of(ELEMENT) - 1)
    codes = codes.to(tl.uint16)
    half = (codes & SIGN) << (16 - bits_of(ELEMENT)) | (codes & (SIGN - 1)) << (10 - mantissa_of(ELEMENT))
    return half.to(tl.float16, bitcast=True) * (1 << (15 - bias_of(ELEMENT)))


@triton.jit
def nearest(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """fp32 values rounded to the type or to int8, ties to even, saturating.

    Adding a number whose last bit is worth one step of the type does the rounding.
    """
    if ELEMENT == "int8":
        values = tl.clamp(values, -128.0, 127.0)
        large = 1.5 * 2**23
    else:
        values = tl.clamp(values, -largest_of(ELEMENT), largest_of(ELEMENT), tl.PropagateNan.ALL)
        # Steps stop shrinking at the smallest normal number.
        power = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (128 - bias_of(ELEMENT)) << 23)
        large = (power + ((23 - mantissa_of(ELEMENT)) << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return values + large - large


@triton.jit
def power_of_two(e8m0: tl.tensor) -> tl.tensor:
    """fp32 2^(byte - 127). Byte 0 is a subnormal."""
    return tl.maximum(e8m0.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
