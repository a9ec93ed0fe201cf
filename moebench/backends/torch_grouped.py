"""The `torch` backend: pairs sorted by expert, then two grouped matmuls. No call waits for a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from moebench.backends.base import Builder, Choice, Layer, Setting
from moebench.formats.codecs import round_activations
from moebench.formats.weights import Experts, Matrix, activate, chunks

ALIGNMENT = 8  # grouped_mm wants rows of whole 16-byte units
MOST_GROUPS = 1023  # its CUDA kernel prepares all groups in one thread block


def load(variant: str | None) -> Builder:
    return GroupedLayer


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, experts: int) -> bool:
    """Whether grouped_mm leaves its offsets on the device. Its fallback reads them, which ends a capture."""
    if device.type == "cpu":
        return True
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16 or experts > MOST_GROUPS:
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """[P, K] sorted by expert, times [E, N, K]. Expert e's rows stop at `ends[e]`; later rows give garbage."""
    if padding := weights.shape[2] - rows.shape[1]:
        rows = torch.nn.functional.pad(rows, (0, padding))
    return torch.nn.functional.grouped_mm(rows, weights.mT, offs=ends)


def tiled_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """As `grouped_matmul`, by bmm on equal tiles of one expert each, whose number does not depend on the routing."""
    pairs, experts = len(rows), len(weights)
    height = -(-pairs // experts)
    tiles = min(pairs, pairs // height + experts)
    ends = ends.long()
    starts = torch.nn.functional.pad(ends[:-1], (1, 0))
    tile_counts = (ends - starts + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    shifts = (tile_ends - tile_counts) * height - starts  # from an expert's sorted rows to its slots in the tiles

    def count_to(stop: int) -> Tensor:
        return torch.arange(stop, device=rows.device)

    tile_experts = torch.searchsorted(tile_ends, count_to(tiles), right=True).clamp_max(experts - 1)
    sources = (count_to(tiles * height).view(tiles, height) - shifts[tile_experts, None]).clamp(0, pairs - 1)
    products = rows.new_empty(tiles, height, weights.shape[1])
    for run in chunks((tiles, weights.shape[1], weights.shape[2])):
        torch.bmm(rows[sources[run]], weights[tile_experts[run]].mT, out=products[run])
    row_experts = torch.searchsorted(ends, count_to(pairs), right=True).clamp_max(experts - 1)
    return products.flatten(0, 1)[(count_to(pairs) + shifts[row_experts]).clamp(0, tiles * height - 1)]


class GroupedLayer(Layer):
    def __init__(self, experts: Experts, setting: Setting) -> None:
        setting.enter_phase("convert")
        self.format = experts.format
        self.count, self.rows, self.hidden = experts.w1.shape
        # Rounding before a quantizer flips its codes, so emulation stays in fp32 where that costs no kernel.
        in_fp32 = self.format.activations is not None and experts.device.type == "cpu"
        self.dtype: torch.dtype = torch.float32 if in_fp32 else getattr(torch, self.format.dtype)
        self.grouped = has_grouped_kernel(experts.device, self.dtype, self.count)
        self.matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_matmul if self.grouped else tiled_matmul
        self.w1, self.w2 = self._dense(experts.w1), self._dense(experts.w2)
        self.w1_bias, self.w2_bias = experts.w1_bias, experts.w2_bias
        self.a1_scales, self.a2_scales = experts.a1_scales, experts.a2_scales
        self.activation = experts.activation
        self.weight_on_input = experts.weight_on_input
        self.expert_ids = torch.arange(self.count, dtype=torch.int32, device=experts.device)

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, topk_weights, topk_ids = arguments
        if not topk_ids.numel():
            return torch.zeros_like(x)
        ids, pairs = topk_ids.masked_fill(topk_ids < 0, self.count).flatten().sort()
        ends = torch.searchsorted(ids, self.expert_ids, right=True, out_int32=True)
        unrouted, ids = (ids >= self.count)[:, None], ids.clamp_max(self.count - 1)
        tokens, weights = pairs // topk_ids.shape[1], topk_weights.flatten()[pairs, None]

        if self.weight_on_input:
            inputs = self._quantized((x[tokens] * weights.to(x.dtype)).masked_fill_(unrouted, 0), self.a1_scales, ids)
        elif self.a1_scales is not None:
            inputs = self._quantized(x[tokens], self.a1_scales, ids)
        else:
            inputs = self._quantized(x, None, ids)[tokens]
        gate_up = self.matmul(inputs, self.w1, ends)[:, : self.rows].float()
        if self.w1_bias is not None:
            gate_up = gate_up + self.w1_bias[ids]
        inner = activate(self.activation, gate_up).masked_fill_(unrouted, 0)
        outputs = self.matmul(self._quantized(inner, self.a2_scales, ids), self.w2, ends)[:, : self.hidden].float()
        if self.w2_bias is not None:
            outputs = outputs + self.w2_bias[ids]
        if not self.weight_on_input:
            outputs = outputs * weights
        by_token = outputs.new_empty(outputs.shape).index_copy_(0, pairs, outputs.masked_fill_(unrouted, 0))
        return by_token.view(*topk_ids.shape, -1).sum(1).to(x.dtype)

    def choice(self, tokens: int) -> Choice:
        return Choice("grouped_mm" if self.grouped else "bmm", notes=("emulated",) if self.format.bits < 16 else ())

    def _dense(self, matrix: Matrix) -> Tensor:
        dense = matrix.data if matrix.format.bits == 16 else matrix.to_dense(self.dtype)
        _, rows, columns = matrix.shape
        if self.grouped and (rows % ALIGNMENT or columns % ALIGNMENT):
            return torch.nn.functional.pad(dense, (0, -columns % ALIGNMENT, 0, -rows % ALIGNMENT))
        return dense

    def _quantized(self, values: Tensor, scales: Tensor | None, ids: Tensor) -> Tensor:
        if self.format.activations is not None:
            values = round_activations(self.format.activations, values.float(), None if scales is None else scales[ids])
        return values.to(self.dtype)
