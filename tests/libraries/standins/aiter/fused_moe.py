from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from . import ActivationType, QuantType, dtypes
from .jit.core import AITER_CONFIGS

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def ck_moe_stage2():
    pass


def get_2stage_cfgs(token, q_dtype_a):
    first = partial(print, kernelName=Path(AITER_CONFIGS.AITER_CONFIG_FMOE_FILE).read_text())
    ksplit = 4 if token == 1 else 0
    return SimpleNamespace(stage1=first, stage2=partial(ck_moe_stage2), block_m=32.0, ksplit=ksplit, run_1stage=False)


def _dense(weights, scales):
    assert weights.is_shuffled
    codes = weights.view(torch.uint8).flip(1)
    if weights.dtype == dtypes.fp4x2:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        values = E2M1[nibbles & 7] * (1 - 2 * (nibbles >> 3))
        scales = 2.0 ** (scales.view(torch.uint8).flip(1).float().unflatten(0, values.shape[:2]) - 127)
    else:
        assert weights.dtype in (torch.bfloat16, torch.float16, torch.int8, dtypes.fp8)
        values = codes.view(weights.dtype).float()
    if scales is None:
        return values
    scales = scales.view(len(values), scales.shape[1], -1)
    by_row = scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
    return values * by_row.repeat_interleave(values.shape[2] // scales.shape[2], 2)


def _quantized(values, kind, dtype, scale):
    if dtype.itemsize == 2:
        return values
    groups = values.unflatten(-1, (-1, {QuantType.per_1x32: 32, QuantType.per_1x128: 128}.get(kind, values.shape[-1])))
    largest = groups.abs().amax() if kind == QuantType.per_Tensor else groups.abs().amax(-1, keepdim=True)
    if dtype == dtypes.fp4x2:
        scale = (largest.clamp_min(1e-30) / 6).log2().ceil().exp2()
        distance = ((groups / scale).abs()[..., None] - E2M1).abs() + 1e-6 * (torch.arange(8) % 2)  # ties to even
        return (E2M1[distance.argmin(-1)] * groups.sign() * scale).flatten(-2)
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = largest.clamp_min(1e-10) / top if scale is None else scale.view(1)
    codes = (groups / scale).clamp(-top, top)
    return ((codes.round() if dtype == torch.int8 else codes.to(dtype).float()) * scale).flatten(-2)


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, activation, quant_type, w1_scale, w2_scale,
    a1_scale=None, a2_scale=None, bias1=None, bias2=None, beta=None, linear_beta=None,
):  # fmt: skip
    dtype = torch.bfloat16 if activation in (ActivationType.Swiglu, ActivationType.Situv2) else w1.dtype
    if get_2stage_cfgs(len(hidden_states), dtype).ksplit > 1 and dtype == dtypes.fp4x2:
        dtype = torch.bfloat16
    mask = torch.ones(len(w1), dtype=torch.int32) if expert_mask is None else expert_mask
    assert (topk_ids >= 0).all() and mask.sum() == len(w1)
    ids, here = (mask.cumsum(0) - 1)[topk_ids], mask[topk_ids]

    def project(values, weights, scales, input_scale, bias):
        product = _dense(weights, scales)[ids] @ _quantized(values, quant_type, dtype, input_scale)[..., None]
        return product[..., 0] + (0 if bias is None else bias[ids])

    gate, up = project(hidden_states.float()[:, None], w1, w1_scale, a1_scale, bias1).chunk(2, -1)
    inner = {
        "Silu": lambda: gate * gate.sigmoid() * up,
        "Gelu": lambda: torch.nn.functional.gelu(gate) * up,
        "Swiglu": lambda: gate.clamp_max(7) * (1.702 * gate.clamp_max(7)).sigmoid() * (up.clamp(-7, 7) + 1),
        "Situv2": lambda: beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh(),
    }[activation.name]()
    parts = project(inner.to(hidden_states.dtype).float(), w2, w2_scale, a2_scale, bias2)
    return (parts * (topk_weight * here)[..., None]).sum(1).to(hidden_states.dtype)
