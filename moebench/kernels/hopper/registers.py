"""Work done in registers with inline PTX: unpacking int4 and FP8, and SwiGLU."""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """silu(g) = g/2 * (1 + tanh(g/2)): one special-function instruction, where exp and divide take ten."""
    half = 0.5 * gate
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
    return (half + half * tanh) * up


@triton.jit
def int4_scales(scale_words: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.where(row & 8 == 0, scale_words << 16, scale_words & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def unpack_int4(words: tl.tensor, scale_words: tl.tensor, row: tl.tensor, SCALED: tl.constexpr) -> tl.tensor:
    """int32 [R, 16] to bf16 [R, 128]. With SCALED off, the scale is left to the caller."""
    R: tl.constexpr = words.shape[0]
    scales = (((scale_words >> (row & 8) * 2) & 0xFFFF) * 0x10001)[:, None]
    p0 = _int4_pair(words, scales, 0, SCALED)
    p1 = _int4_pair(words, scales, 1, SCALED)
    p2 = _int4_pair(words, scales, 2, SCALED)
    p3 = _int4_pair(words, scales, 3, SCALED)
    pairs = tl.join(tl.join(p0, p2), tl.join(p1, p3))
    values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    return values.reshape(R, 4, 4, 4, 2).permute(0, 2, 3, 1, 4).reshape(R, 128)


@triton.jit
def _int4_pair(words: tl.tensor, scales: tl.tensor, P: tl.constexpr, SCALED: tl.constexpr) -> tl.tensor:
    """A nibble under the exponent of 128 reads as 128 + code; adding -136 (0xC308) leaves code - 8 exactly."""
    pair = tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [words >> 4 * P, 0x000F000F, 0x43004300], tl.int32, True, 1
    )
    pair = tl.inline_asm_elementwise("add.rn.bf16x2 $0, $1, $2;", "=r,r,r", [pair, -0x3CF73CF8], tl.int32, True, 1)
    if SCALED:
        pair = tl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [pair, scales], tl.int32, True, 1)
    return pair


@triton.jit
def widen_e4m3(words: tl.tensor) -> tl.tensor:
    """The two e4m3 numbers in the low half of each int32, as fp32."""
    pair = tl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [words.to(tl.int16)], tl.int32, True, 1)
    low, high = pair.to(tl.int16).to(tl.float16, bitcast=True), (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def wait_for_dot(product: tl.tensor) -> tl.tensor:
    """Emits nothing, but a use inside the loop makes Triton wait for the dot before the next step.

    Triton 3.6 otherwise leaves a dot that is fed from registers running, and some calls come out wrong.
    """
    return tl.inline_asm_elementwise("", "=f,0", [product], tl.float32, True, 1)


@triton.jit
def pin(values: tl.tensor) -> tl.tensor:
    """Emits nothing, but keeps the compiler from putting off the work on `values` past the next dot, which spills."""
    return tl.inline_asm_elementwise("", "=f,0", [values], tl.float32, False, 1)


@triton.jit
def load_word(pointers: tl.tensor, CONSTANT: tl.constexpr) -> tl.tensor:
    """Unlike tl.load, this takes the layout of its user, which saves a trip through shared memory."""
    return tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [pointers], tl.int32, CONSTANT, 1)
