"""The answer that every kernel is held to: fp32, one expert at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from moebench.formats.codecs import round_activations
from moebench.formats.weights import Experts


def reference(experts: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, activations: str | None) -> Tensor:
    """fp32 [M, H], from the same quantized weights, with activations quantized by the given rule."""
    top_k = topk_ids.shape[1]
    ids, pairs = topk_ids.flatten().sort(stable=True)
    # One read of the routing, so that the loop never waits for the device.
    starts = torch.searchsorted(ids, torch.arange(experts.w1.shape[0] + 1, device=ids.device)).tolist()
    tokens, weights = pairs // top_k, topk_weights.flatten()[pairs, None]
    inputs = round_activations(activations, x.float())
    out = torch.zeros_like(inputs)
    for expert, (start, stop) in enumerate(pairwise(starts)):
        if start < stop:
            gate, up = (inputs[tokens[start:stop]] @ experts.w1.dequantize(expert).T).chunk(2, 1)
            inner = round_activations(activations, torch.nn.functional.silu(gate) * up)
            out.index_add_(0, tokens[start:stop], inner @ experts.w2.dequantize(expert).T * weights[start:stop])
    return out
