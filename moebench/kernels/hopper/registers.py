"""The inline PTX of the Hopper path. interpreter.py has a twin of each instruction."""

import triton
import triton.language as tl


@triton.jit
def tanh(values: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)


@triton.jit
def multiply_pairs(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Each int32 is two bf16 numbers, as in the next two."""
    return tl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.int32, True, 1)


@triton.jit
def fma_pairs(left: tl.tensor, right: tl.tensor, added: tl.tensor) -> tl.tensor:
    operands = left, right, added
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def fma_halves(left: tl.tensor, right: tl.tensor, added: tl.tensor) -> tl.tensor:
    """The same instruction on bf16 tensors. Like the two that emit nothing, it also serves the portable path."""
    operands = left, right, added
    return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.bfloat16, True, 2)


@triton.jit
def both_halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """One half in both. The assembler folds this into the multiplication that uses it."""
    half = (pairs >> 16 * HALF).to(tl.int16)
    return tl.inline_asm_elementwise("mov.b32 $0, {$1, $1};", "=r,h", [half], tl.int32, True, 1)


@triton.jit
def and_or(words: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """One instruction, where the compiler makes two."""
    operands = words, mask, bits
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def rotate_right(words: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise("shf.r.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [words, bits], tl.int32, True, 1)


@triton.jit
def odd_bytes(words: tl.tensor) -> tl.tensor:
    """words >> 8 & 0x00FF00FF in one instruction."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x4341;", "=r,r", [words], tl.int32, True, 1)


@triton.jit
def dot_bytes(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """The sum of the four products of two words' signed bytes."""
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [left, right], tl.int32, True, 1)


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


@triton.jit
def load_word_after(pointers: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """A constant word, in the layout of `loaded`. Without that tie, Triton sends its users through shared memory."""
    return tl.inline_asm_elementwise("ld.global.b32 $0, [$1]; // $2", "=r,l,r", [pointers, loaded], tl.int32, True, 1)


@triton.jit
def in_registers(values: tl.tensor) -> tl.tensor:
    """Emits nothing, but a dot then reads these values from registers, and not from shared memory."""
    return tl.inline_asm_elementwise("", "=r,0", [values], values.dtype, True, 32 // values.dtype.primitive_bitwidth)


@triton.jit
def store_as_held(rows: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    """Writes a dot's result [T, n] from pointers [T, 1] on, where `wanted` is not negative.

    A thread holds columns 8j + 2c + e for one c. They go to 8c + 2j + e within each run of 32, 16 bytes at once and
    with no trip through shared memory. That swap is its own inverse.
    """
    T: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1] // 32
    low, high = values.reshape(T, 16 * RUNS, 2).split()
    half: tl.constexpr = "f16" if rows.dtype.element_ty == tl.float16 else "bf16"
    words = tl.inline_asm_elementwise(f"cvt.rn.{half}x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)
    even, odd = words.reshape(T, RUNS, 4, 4).permute(0, 1, 3, 2).reshape(T, RUNS, 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    places = rows[:, :, None] + 8 * tl.arange(0, 4)[None, None, :] + 32 * tl.arange(0, RUNS)[None, :, None]
    operands = places, wanted[:, :, None], first, second, third, fourth
    text: tl.constexpr = "{.reg .pred p; setp.ge.s32 p, $2, 0; @p st.global.v4.b32 [$1], {$3, $4, $5, $6};} // $0"
    tl.inline_asm_elementwise(text, "=r,l,r,r,r,r,r", operands, tl.int32, False, 1)


@triton.jit
def stagger_warp_groups() -> None:
    """Holds back all but the first four warps for 60 clock cycles. It changes no value, and so needs no twin.

    The aim is that one warp group multiplies while the other scales its product. The delay was chosen by timing.
    """
    if tl.extra.cuda.num_warps() > 4:
        text: tl.constexpr = (
            "{.reg .pred p; .reg .u32 t, u; mov.u32 t, %tid.x; setp.lt.u32 p, t, 128; @p bra.uni DONE; "
            "mov.u32 t, %clock; AGAIN: mov.u32 u, %clock; sub.u32 u, u, t; setp.lt.u32 p, u, 60; @p bra.uni AGAIN; "
            "DONE:} // $0"
        )
        tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1)
