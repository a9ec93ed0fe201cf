"""Teaches Triton's interpreter bf16, exact FP8 rounding and our inline PTX, so that the kernels run on a CPU.

It runs one program at a time, so it cannot show a race.
"""

import ctypes
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl


@cache
def install() -> None:
    # Imported here because the interpreter needs numpy, which a GPU run does not.
    import numpy as np
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # numpy lacks these types, so the interpreter keeps their bits in unsigned integers.
    narrow = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
    plain_cast, plain_patch = InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def widen(data: Any, name: str) -> Any:
        if name in narrow:
            return torch.from_numpy(data.copy()).view(narrow[name][0]).float().numpy()
        return data.astype(np.float32)

    def shrink(values: Any, name: str) -> Any:
        real, bits = narrow[name]
        if name == "fp8e4nv":  # the GPU saturates
            values = values.clip(-448, 448)
        return torch.from_numpy(values).to(real).view(bits).numpy()

    def cast(builder: Any, source: Any, to: Any, rounding: Any = None) -> Any:
        if to.scalar.name in narrow:
            return TensorHandle(shrink(widen(source.data, source.dtype.scalar.name), to.scalar.name), to.scalar)
        if source.dtype.scalar.name in narrow:
            source = TensorHandle(widen(source.data, source.dtype.scalar.name), tl.float32)
        return plain_cast(builder, source, to)

    def dot(builder: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        if total.data.dtype == np.int32:
            return TensorHandle(left.data.astype(np.int32) @ right.data.astype(np.int32) + total.data, tl.int32)
        product = widen(left.data, left.dtype.scalar.name) @ widen(right.data, right.dtype.scalar.name)
        return TensorHandle(product + total.data, tl.float32)

    def fma(builder: Any, left: Any, right: Any, total: Any) -> Any:
        return TensorHandle((left.data.astype(np.float64) * right.data + total.data).astype(np.float32), tl.float32)

    def on_halves(operation: Any, *words: Any) -> Any:
        halves = (widen(np.ascontiguousarray(word).view(np.uint16), "bf16") for word in words)
        return shrink(operation(*halves), "bf16").view(np.int32)

    def dot_bytes(left: Any, right: Any) -> Any:
        left, right = (np.ascontiguousarray(words[..., None]).view(np.int8) for words in (left, right))
        return (left.astype(np.int32) * right).sum(-1, dtype=np.int32)

    def store_words(addresses: Any, wanted: Any, *words: Any) -> Any:
        for address, run in zip(addresses[wanted >= 0], np.stack(words, -1)[wanted >= 0], strict=True):
            ctypes.memmove(int(address), run.ctypes.data, run.nbytes)
        return np.zeros(addresses.shape, np.int32)

    instructions: dict[str, Any] = {  # by whole name, or by its first part
        "{": store_words,
        "cvt.rn.bf16x2.f32": lambda *pair: shrink(np.stack(pair, -1), "bf16").view(np.int32)[..., 0],
        "cvt.rn.f16x2.f32": lambda *pair: np.stack(pair, -1).astype(np.float16).view(np.int32)[..., 0],
        "fma": lambda *words: on_halves(lambda left, right, added: left * right + added, *words),
        "mov": lambda halves: halves.repeat(2, -1).view(np.int32),
        "mul": lambda *words: on_halves(np.multiply, *words),
        "cvt": lambda pairs: widen(pairs.copy().view(np.uint8), "fp8e4nv").astype(np.float16).view(np.int32),
        "dp4a": dot_bytes,
        "fence": lambda: np.zeros(1, np.int32),
        "griddepcontrol": lambda *tie: np.zeros(1, np.int32),
        "ld": np.vectorize(lambda address, *tie: ctypes.c_int32.from_address(int(address)).value, [np.int32]),
        "lop3": lambda value, mask, bits: value & mask | bits,
        "prmt": lambda words: words >> 8 & 0x00FF00FF,
        "shf": lambda words, bits: (words.view(np.uint32) >> bits | words << 32 - bits).astype(np.int32),
        "tanh": np.tanh,
    }

    in_vain: list[object] = [None]

    def look_at_flags(flags: Any, look: object) -> Any:
        """Nothing else runs meanwhile, so a program that looks again would wait for ever."""
        if look == in_vain[0]:
            raise RuntimeError("a program waits for a flag that was never raised")
        in_vain[0] = None if (flags == 1).all() else look
        return (flags == 1).astype(np.int32)

    def inline_asm(builder: Any, text: str, constraints: str, operands: list[Any], *options: Any) -> Any:
        if not text:  # it only steers the compiler
            return SimpleNamespace(get_result=lambda index: operands[0])
        if operands and operands[0].dtype.scalar.name == "bf16":  # `fma_halves`, whose product must not be rounded
            left, right, added = (widen(operand.data, "bf16").astype(np.float64) for operand in operands)
            halves = TensorHandle(shrink(left * right + added, "bf16"), tl.bfloat16)
            return SimpleNamespace(get_result=lambda index: halves)
        instruction = instructions.get(text.split()[0]) or instructions[text.split(".")[0]]
        data = instruction(*(operand.data for operand in operands))
        if text.startswith("ld.acquire"):
            data = look_at_flags(data, (builder.grid_idx, operands[0].data.tobytes()))
        result = TensorHandle(data, tl.float32 if data.dtype == np.float32 else tl.int32)
        return SimpleNamespace(get_result=lambda index: result)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        """Triton 3.6 reads a loop bound with int() of a 1-D array, which numpy 2.4 refuses."""
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.create_fma = fma
    InterpreterBuilder.create_inline_asm = inline_asm
    tl.extra.cuda.num_warps = lambda: 4
    hasten()


@cache
def hasten() -> None:
    """Spares the interpreter work that changes no result. This process can no longer compile a kernel."""
    from triton.runtime import interpreter

    plain_patch, builder = interpreter._patch_lang, interpreter.interpreter_builder

    def patch_once(function: Any) -> Any:
        """Triton patches the language anew for each call of a device function."""
        plain_patch(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
        return interpreter._patch_lang(function)

    plain_dtype, dtypes = interpreter._get_np_dtype, dict[str, Any]()

    def numpy_dtype(kind: Any) -> Any:
        """Triton builds its table of types for each look-up."""
        if (name := kind.scalar.name) not in dtypes:
            dtypes[name] = plain_dtype(kind)
        return dtypes[name]

    interpreter._patch_lang, interpreter._get_np_dtype = patch_once, numpy_dtype
    # It repeats all integer arithmetic in 64 bits, for an assertion that it only makes in debug mode.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
