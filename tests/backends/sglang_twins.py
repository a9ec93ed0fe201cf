"""Torch twins of the CUDA kernels that SGLang's MoE layer calls. Those that it took from vLLM have vLLM's twins."""

import sys
from types import SimpleNamespace

import torch
from backends import vllm_twins as twins

F = torch.nn.functional
GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh")}


def compiled(name, *template_arguments, **sources):
    """In place of `load_jit`."""
    return SimpleNamespace(**JIT_MODULES[name.removesuffix("_256")])


def _activate(rows, out, name):
    gate, up = rows.float().chunk(2, -1)
    out.copy_(GATES[name](gate) * up)


def _activate_clamped(rows, out, limit):
    gate, up = rows.float().chunk(2, -1)
    out.copy_(F.silu(gate.clamp_max(limit)) * up.clamp(-limit, limit))


def _align(ids, experts, block, sorted_pairs, block_experts, padded_count, *scratch):
    """Ids of -1 get blocks too, which come first."""
    twins._align(ids + 1, experts, block, sorted_pairs, block_experts, padded_count)
    block_experts -= 1


def _align_one_token(ids, sorted_pairs, block_experts, padded_count, block):
    _align(ids, int(ids.max()) + 2, block, sorted_pairs, block_experts, padded_count)


def _sum(parts, out, factor=1.0):
    out.copy_(factor * parts.float().sum(1))


def _quantize_tensor(x, out, scale, is_static):
    twins._quantize_fp8(out, x, scale if is_static else scale.copy_(x.float().abs().max() / 448))


def _quantize_groups(x, out, scales, *layout):
    twins._quantize_groups(x, out, scales, x.shape[1] // scales.shape[1])


def _marlin_gemm(*positional):
    from sglang.srt.layers.quantization.marlin_utils import get_scale_perms

    call = {name.removesuffix("_or_none"): value for name, value in sys._getframe(1).f_locals.items()}
    renamed = {"input": "a", "output": "c", "b_qweight": "b_q_weight", "b_qzeros": "b_zeros"}
    call |= {name: call[own] for name, own in renamed.items()} | {"output": positional[1]}
    call["num_tokens_past_padded"] = call["num_tokens_post_padded"][:1]
    if call.get("zero_inactive_output"):
        call["output"].zero_()
    call["global_scale"] = None if call["global_scale"] is None else call["global_scale"].float()
    call["b_qzeros"] = call["b_qzeros"] if call["has_zp"] else None
    twins._marlin_gemm(get_scale_perms(), **call)


class _ScalarType:
    def __init__(self, size_bits, bias=0, floating=False):
        self.size_bits, self.bias, self.id, self.is_floating_point = size_bits, bias, id(self), lambda: floating


EXTENSION = {
    "moe_align_block_size": _align,
    "moe_sum_reduce": _sum,
    "sgl_per_token_quant_fp8": _quantize_groups,
    "ScalarType": _ScalarType,
    "scalar_types": SimpleNamespace(
        uint4=_ScalarType(4),
        uint8=_ScalarType(8),
        uint4b8=_ScalarType(4, 8),
        uint8b128=_ScalarType(8, 128),
        float4_e2m1f=_ScalarType(4, floating=True),
        float8_e4m3fn=_ScalarType(8, floating=True),
    ),
}
JIT_MODULES = {
    "activation": {
        "run_activation": _activate,
        "run_activation_filtered": lambda rows, out, ids, step, name: _activate(rows, out, name),
        "run_activation_sorted_filtered": lambda rows, out, *layout: _activate(rows, out, layout[-1]),
    },
    "per_tensor_quant_fp8": {
        "per_tensor_quant_fp8": lambda x, out, scale: _quantize_tensor(
            x, out, scale, sys._getframe(1).f_locals["is_static"]
        )
    },
    "per_token_quant_fp8": {"per_token_quant_fp8": _quantize_groups},
    "per_token_group_quant": {"per_token_group_quant": _quantize_groups},
    "moe_align_single_token": {"run": _align_one_token},
    "moe_align_single_cta": {"moe_align_block_size": _align},
    "dpsk_v4_silu_and_mul_clamp": {"run": _activate_clamped},
    "moe_topk_sum": {"run": _sum},
    "gptq_marlin_repack": {"gptq_marlin_repack": lambda words, order, out, *sizes: out.copy_(words.reshape(out.shape))},
    "awq_marlin_repack": {
        "awq_marlin_repack": lambda out, words, size_k, *rest: out.copy_(twins._repack_awq(words, size_k))
    },
    "moe_wna16_marlin": {"moe_wna16_marlin_gemm": _marlin_gemm},
}
