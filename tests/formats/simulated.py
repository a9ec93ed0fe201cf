"""Kernels simulated in torch: right ones that round to 16 bits in different places, and the means to plant faults."""

import torch

from moebench.formats.codecs import round_activations
from moebench.formats.weights import activate

# What each rounds to the layer's dtype, besides its result.
PLACEMENTS = {
    "fused": ("inner",),
    "staged": ("gate_up", "inner", "outputs"),
    "emulated": ("operands", "gate_up", "silu", "inner", "outputs"),
}


def simulate(experts, x, topk_weights, topk_ids, placement, quantize_a1=None, quantize_a2=None):
    """Experts without biases. The quantizers take fp32 rows and their expert's calibrated scale."""

    def rounded(stage, values):
        return values.to(x.dtype).float() if stage in PLACEMENTS[placement] else values

    def right(values, scale):
        return round_activations(experts.format.activations, values, scale)

    def project(matrix, scales, quantize, rows):
        """Every expert on every token: [E, M, K] to [E, M, N]."""
        scale = None if scales is None else scales.repeat_interleave(len(x))
        inputs = (quantize or right)(rows.flatten(0, 1), scale).view(rows.shape)
        return rounded("operands", inputs) @ rounded("operands", matrix.dequantize()).mT

    rows = x.float().repeat(experts.w1.shape[0], 1, 1)
    gate_up = rounded("gate_up", project(experts.w1, experts.a1_scales, quantize_a1, rows))
    inner = rounded("inner", activate(experts.activation, gate_up, lambda gate: rounded("silu", gate)))
    outputs = project(experts.w2, experts.a2_scales, quantize_a2, inner)
    chosen = outputs[topk_ids.long(), torch.arange(len(x))[:, None]]
    return rounded("outputs", chosen * topk_weights[..., None]).sum(1).to(x.dtype)
