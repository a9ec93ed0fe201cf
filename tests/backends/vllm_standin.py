"""Lets real vLLM source run on a CPU while it believes in an H200.

Its Triton kernels run in the interpreter and its compiled operators have torch twins. All else is vLLM's own code.
"""

import os
import sys
from functools import cache
from types import ModuleType

import numpy as np
import torch

EXTENSIONS = ("_C_stable_libtorch", "_moe_C_stable_libtorch", "_qutlass_C", "vllm_flash_attn._vllm_fa3_C")
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def install(folders, cache_folder):
    sys.path[:0] = folders
    # Without a visible device, vLLM keeps Triton on although it finds no driver.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR", HF_HUB_OFFLINE="1")
    os.environ.update(VLLM_CACHE_ROOT=cache_folder, VLLM_CONFIG_ROOT=cache_folder)
    torch.set_num_threads(1)
    _teach_interpreter_small_floats()
    for name in EXTENSIONS:
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    _claim_h200()
    _replace_operators()


def _claim_h200():
    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    def answer(value):
        return classmethod(lambda *arguments, **keywords: value)

    class H200(CudaPlatformBase):
        device_type, dispatch_key = "cpu", "CPU"
        get_device_capability = answer(DeviceCapability(9, 0))
        get_device_name = answer("NVIDIA H200")
        get_device_total_memory = answer(139 * 2**30)
        num_compute_units = answer(132)
        device_count = answer(1)
        is_pin_memory_available = is_integrated_gpu = is_arch_support_pdl = answer(False)

    vllm.platforms._current_platform = H200()
    torch.accelerator.empty_cache = lambda: None

    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = "the only stream"
    GroupCoordinator.device = property(lambda group: torch.device("cpu"), lambda group, device: None)


def _teach_interpreter_small_floats():
    """It keeps bf16 and FP8 as integer bits, and would compute with those."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    small = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}

    def wide(handle):
        if handle.dtype.scalar not in small:
            return handle
        values = torch.from_numpy(np.array(handle.data)).view(small[handle.dtype.scalar][0])
        return TensorHandle(values.float().numpy(), tl.float32)

    def narrow(handle, dtype):
        if dtype not in small:
            return handle
        real, bits = small[dtype]
        return TensorHandle(torch.from_numpy(handle.data.astype(np.float32)).to(real).view(bits).numpy(), dtype)

    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
    InterpreterBuilder.cast_impl = lambda self, a, to: (
        narrow(wide(a), to.scalar) if to.scalar in small else cast(self, wide(a), to)
    )
    InterpreterBuilder.binary_op = lambda self, a, b, op: narrow(binary(self, wide(a), wide(b), op), a.dtype.scalar)
    InterpreterBuilder.get_bf16 = lambda self, value: narrow(self.get_fp32(value), tl.bfloat16)
    InterpreterBuilder.create_dot = lambda self, a, b, total, *rest: TensorHandle(
        np.matmul(wide(a).data, wide(b).data, dtype=np.float32) + total.data, tl.float32
    )

    def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # Triton 3.6's fails on numpy 2.4

    interpreter._patch_lang_tensor = patch_tensor


def _replace_operators():
    import vllm._custom_ops  # noqa: F401 - first, or it would register fakes for the twins

    for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{question}", lambda capability: True)
    torch.ops._C.silu_and_mul = lambda out, gate_up: out.copy_(_swiglu(gate_up))
    torch.ops._C.per_token_group_fp8_quant = _quantize_groups
    torch.ops._C.silu_and_mul_per_block_quant = lambda out, gate_up, scales, group, *rest: _quantize_groups(
        _swiglu(gate_up), out, scales, group
    )
    # The real one shuffles for the tensor cores. The GEMM below takes GPTQ's order.
    torch.ops._C.gptq_marlin_repack = lambda words, *rest: words.reshape(_marlin_rows(rest), -1)
    torch.ops._C.awq_marlin_repack = _repack_awq
    torch.ops._moe_C.moe_sum = _sum
    torch.ops._moe_C.moe_align_block_size = _align
    torch.ops._moe_C.moe_wna16_gemm = _int4_gemm
    # Its parameters differ between versions, so they are read by name from vLLM's wrapper.
    torch.ops._moe_C.moe_wna16_marlin_gemm = lambda *positional: _marlin_gemm(**sys._getframe(1).f_locals)


def _marlin_rows(arguments):
    size_k = next(argument for argument in arguments if isinstance(argument, int))
    return size_k // 16


def _repack_awq(words, size_k, *rest):
    codes = _nibbles(words, 1).long().view(size_k, -1, 8)[..., torch.tensor(AWQ_ORDER).argsort()]
    shifted = codes.view(size_k // 8, 8, -1) << torch.arange(0, 32, 4)[:, None]
    return shifted.sum(1).int().view(size_k // 16, -1)


def _swiglu(gate_up):
    gate, up = gate_up.float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _quantize_groups(x, out, scales, group, eps=1e-10, low=-448, high=448, powers_of_two=False, *layout):
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp_min(eps) / high
    scales.copy_(scale.log2().ceil().exp2() if powers_of_two else scale)
    out.copy_((groups / scales[..., None]).clamp(low, high).flatten(-2))


def _sum(parts, out, ids=None, expert_map=None):
    if ids is not None:
        here = ids >= 0 if expert_map is None else (ids >= 0) & (expert_map[ids] >= 0)
        parts = torch.where(here[..., None], parts, 0)
    out.copy_(parts.float().sum(1))


def _align(ids, experts, block, sorted_pairs, block_experts, padded_count, expert_map=None, scatter=None):
    assert scatter is None
    ids = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    sorted_pairs.fill_(len(ids))
    block_experts.fill_(-1)
    at = 0
    for expert in range(experts):
        pairs = (ids == expert).nonzero().flatten()
        blocks = -(-len(pairs) // block)
        sorted_pairs[at * block :][: len(pairs)] = pairs
        block_experts[at : at + blocks] = expert
        at += blocks
    padded_count.fill_(at * block)


def _grouped_gemm(x, out, weight_of, routing_weights, sorted_pairs, block_experts, padded_count, block, top_k):
    rows = out.view(-1, out.shape[-1])
    for at in range(int(padded_count) // block):
        pairs = sorted_pairs[at * block :][:block].long()
        pairs = pairs[pairs < len(x) * top_k]
        if block_experts[at] >= 0:
            result = x[pairs // top_k].float() @ weight_of(int(block_experts[at]))
            factor = 1 if routing_weights is None else routing_weights.flatten()[pairs, None]
            rows[pairs] = (result * factor).to(rows.dtype)
    return out


def _nibbles(packed, axis):
    shifts = range(0, 8 * packed.element_size(), 4)
    return torch.stack([packed >> shift & 15 for shift in shifts], axis + 1).flatten(axis, axis + 1).float()


def _int4_gemm(x, out, data, scales, zeros, weights, pairs, block_experts, padded_count, top_k, block, *tiles):
    def weight_of(expert):
        codes = _nibbles(data[expert], 1).unflatten(1, (scales.shape[2], -1))
        zero = 8 if zeros is None else _nibbles(zeros[expert], 0)[..., None]
        return ((codes - zero) * scales[expert, ..., None]).flatten(1).T

    _grouped_gemm(x, out.zero_(), weight_of, weights, pairs, block_experts, padded_count, block, top_k)


def _marlin_gemm(*, input, output, b_qweight, b_scales, b_qzeros, b_q_type, size_k, size_n, top_k, **call):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    def unshuffled(values, order):
        return values.reshape(-1, len(order))[:, torch.tensor(order).argsort()].reshape(-1, size_n)

    @cache
    def weight_of(expert):
        many_groups, one_group = get_scale_perms()
        scales = unshuffled(b_scales[expert].float(), many_groups if b_scales.shape[1] > 1 else one_group)
        words = b_qweight[expert].reshape(-1, size_n)
        if b_q_type.is_floating_point():
            values = words.T.contiguous().view(torch.float8_e4m3fn).T.float()
            scales = scales * 2.0**-120  # the difference of exponent biases, which conversion folds in
        else:
            values = _nibbles(words, 0) - b_q_type.bias
        groups = values.unflatten(0, (len(scales), -1))
        if b_qzeros is not None:
            groups = groups - unshuffled(unshuffled(_nibbles(b_qzeros[expert], 1), AWQ_ORDER), many_groups)[:, None]
        return (groups * scales[:, None]).reshape(size_k, size_n)

    weights = call["topk_weights"] if call["mul_topk_weights"] else None
    routing = (call[name] for name in ("sorted_token_ids", "expert_ids", "num_tokens_past_padded", "moe_block_size"))
    return _grouped_gemm(input, output, weight_of, weights, *routing, top_k)
