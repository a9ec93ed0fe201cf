from enum import Enum

import torch
from torch.nn import functional

from .autotuner import AutoTuner
from .jit.core import build_and_load

ActivationType = Enum("ActivationType", "Relu Swiglu Geglu SwigluBias Relu2 SwigluStep GegluTanh Situ")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def interleave_moe_weights_for_sm90_mixed_gemm(weights, kind):
    assert kind == "fp4"
    return weights.flip(2)


def interleave_moe_scales_for_sm90_mixed_gemm(scales):
    return scales.mT.contiguous()


def _e2m1(codes):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    return E2M1[nibbles & 7] * (1 - 2 * (nibbles >> 3))


def _e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _by_groups(values):
    groups = values.unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
    return (_e4m3(groups / scales) * scales).flatten(-2)


def _nvfp4(values):
    groups = values.unflatten(-1, (-1, 16))
    scales = _e4m3(groups.abs().amax(-1, keepdim=True) / 6)
    distance = ((groups / scales.clamp_min(1e-30)).abs()[..., None] - E2M1).abs() + 1e-6 * (torch.arange(8) % 2)
    return (E2M1[distance.argmin(-1)] * groups.sign() * scales).flatten(-2)


def _operands(at, values, weights, scales, use_deepseek_fp8_block_scale, use_w4_group_scaling):
    if use_deepseek_fp8_block_scale:
        return _by_groups(values), weights.float() * scales[at].repeat_interleave(128, 1).repeat_interleave(128, 2)
    if use_w4_group_scaling:
        return values, _e2m1(weights.flip(2)) * 2.0 ** (scales[at].mT.float() - 127).repeat_interleave(32, 2)
    if weights.dtype == torch.int64:
        inverse, blocks, factors = scales[3 * at : 3 * at + 3]
        blocks = blocks.view(torch.uint8).flip(1).view(torch.float8_e4m3fn).float().repeat_interleave(16, 2)
        return _nvfp4(values * inverse), _e2m1(weights.view(torch.uint8)) * blocks * factors[:, None, None]
    if scales:
        assert [scale.ndim for scale in scales] == [1, 0, 1, 0]
        return _e4m3(values * scales[1]) if at else values, weights.float() * scales[2 * at][:, None, None]
    return values, weights.float()


def _activated(kind, rows, swiglu_alpha=1, swiglu_beta=0, swiglu_limit=None, situ_beta=None, situ_linear_beta=None):
    (up, gate), limit = rows.chunk(2, -1), swiglu_limit
    capped = None if limit is None else gate.clamp_max(limit)
    return {
        "Relu": rows.relu,
        "Relu2": lambda: rows.relu().square(),
        "Swiglu": lambda: functional.silu(gate) * up,
        "Geglu": lambda: functional.gelu(gate) * up,
        "GegluTanh": lambda: functional.gelu(gate, approximate="tanh") * up,
        "SwigluBias": lambda: capped * (swiglu_alpha * capped).sigmoid() * (up.clamp(-limit, limit) + swiglu_beta),
        "SwigluStep": lambda: functional.silu(gate).clamp_max(limit) * up.clamp(-limit, limit),
        "Situ": lambda: (
            situ_beta * (gate / situ_beta).tanh() * gate.sigmoid() * situ_linear_beta * (up / situ_linear_beta).tanh()
        ),
    }[kind.name]()


def cutlass_fused_moe(
    input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
    quant_scales, fc1_expert_biases, fc2_expert_biases, ep_size, output, use_deepseek_fp8_block_scale,
    use_w4_group_scaling, activation_type, **constants,
):  # fmt: skip
    build_and_load()
    for gemm in ("gemm1", "gemm2"):
        AutoTuner.get().choose_one(f"trtllm::fused_moe::{gemm}", len(input))
    count = len(fc1_expert_weights)
    assert (input.dtype == torch.float8_e4m3fn) == (len(quant_scales) == 4) and output.dtype == output_dtype
    assert token_selected_experts.max() < count * ep_size
    here = (token_selected_experts >= 0) & (token_selected_experts < count)
    ids = token_selected_experts.clamp(0, count - 1)

    def project(at, values, weights, bias):
        assert weights.is_contiguous()
        values, dense = _operands(at, values, weights, quant_scales, use_deepseek_fp8_block_scale, use_w4_group_scaling)
        return ((dense[ids] @ values[..., None])[..., 0] + (0 if bias is None else bias[ids])).to(output_dtype).float()

    rows = project(0, input.float()[:, None], fc1_expert_weights, fc1_expert_biases)
    inner = _activated(activation_type, rows, **{name: own[ids, None] for name, own in constants.items()})
    parts = project(1, inner, fc2_expert_weights, fc2_expert_biases)
    return [output.copy_((parts * (token_final_scales * here)[..., None]).sum(1))]
