"""The `humming` backend: Humming's MoE GEMMs for quantized weights, with the tiles of its own heuristics."""

import json
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from moebench.backends.base import Builder, Setting
from moebench.backends.libraries.gemms import GemmLayer
from moebench.backends.libraries.package import Package, nvidia_architecture, read_sources
from moebench.formats import elements
from moebench.formats.facts import RULES, Format
from moebench.formats.weights import Experts, Matrix

if TYPE_CHECKING:
    from moebench.kernels.quantize import Rows

_DTYPES = {
    **{"int4": "uint4", "int8": "uint8", "e2m1": "float4e2m1"},
    **{"e2m3": "float6e2m3", "e3m2": "float6e3m2", "e4m3": "float8e4m3"},
}
_SCALE_DTYPES = {"mx": "float8e8m0", "nvfp4": "float8e4m3"}
_RULES = (None, "fp8-token", "fp8-group128", "int8-token")
_GEMM_TYPES = {"indexed": "indexed", "grouped": "grouped_contiguous"}
ROW_PADDING, COLUMN_PADDING = 256, 128  # as vLLM pads for it
SCALE_ALIGNMENT = 4  # of the rows, when input scales are column-major


@dataclass(frozen=True)
class Plan:
    layout: str
    pdl: bool  # its launches start while the one before ends; otherwise that is left to its heuristics

    def __str__(self) -> str:
        return self.layout + ", with PDL" * self.pdl


def load(variant: str | None) -> Builder:
    package = Package("humming")
    architecture = nvidia_architecture(package)
    package.load("humming.layer", "humming.tune")
    include = package.folder / "include"
    kernels = include / "humming" / "kernel"
    # The last one repacks the weights.
    read_sources([*kernels.glob("humming*.cuh"), kernels / "common.cuh", kernels / "process.cuh"], [include])
    return partial(HummingLayer, package, architecture, variant)


def configs_of(format: Format, projections: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the weights and of the input, as Humming's layer takes them."""
    weights: dict[str, Any] = {"dtype": _DTYPES[format.element]}
    if format.block:
        weights["group_size"] = format.block[1]
    if format.scaling == "block":
        weights["group_size_n"] = 128
    if format.scaling in _SCALE_DTYPES:
        weights["scale_dtype"] = _SCALE_DTYPES[format.scaling]
    if format.scaling == "nvfp4":  # gate and up have a global scale each, which only a scale per row can hold
        weights["scale_2_type"] = "tensor" if projections == 1 else "channel"
    if format.asymmetric:
        weights["has_zero_point"] = True
    if format.activations is None:
        return weights, {}
    rule = RULES[format.activations]
    return weights, {"dtype": "int8" if rule.element == "int8" else "float8e4m3", "group_size": rule.group or 0}


def tensors_of(matrix: Matrix, bias: Tensor | None) -> dict[str, Tensor]:
    """By the names of its layer's parameters."""
    format, data, scales, by_row = matrix.format, matrix.data.contiguous(), matrix.scales, matrix.global_scales
    if format.element == "int8":  # it stores every integer with an offset
        data = data.view(torch.uint8) ^ 0x80
    if by_row is not None and (format.scaling == "tensor" or by_row.shape[1] > 1):
        by_row = by_row.repeat_interleave(matrix.shape[1] // by_row.shape[1], 1)
    if format.scaling == "tensor":
        scales, by_row = by_row, None
    assert scales is not None
    found = {
        "weight": data.view(torch.int32),
        "weight_scale": scales.view(torch.float8_e8m0fnu) if format.scaling == "mx" else scales,
        "weight_scale_2": by_row,
        "bias": bias,
    }
    if matrix.zeros is not None:  # eight rows share a word
        found["zero_point"] = elements.pack(matrix.zeros.mT.contiguous(), 4).view(torch.int32).mT
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _projection(matrix: Matrix, bias: Tensor | None) -> Any:
    from humming.layer import HummingLayer as Projection

    count, rows, columns = matrix.shape
    projections = 1 if matrix.global_scales is None else matrix.global_scales.shape[1]
    with matrix.data.device:
        layer = Projection(
            rows,
            columns,
            *configs_of(matrix.format, projections),
            pad_n_to_multiple=ROW_PADDING,
            pad_k_to_multiple=COLUMN_PADDING,
            num_experts=count,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors, parameters = tensors_of(matrix, bias), dict(layer.named_parameters())
    if tensors.keys() != parameters.keys():
        raise TypeError(f"its layer has the parameters {sorted(parameters)}, and not {sorted(tensors)}")
    for name, parameter in parameters.items():
        parameter.data.copy_(tensors[name].reshape(parameter.shape))
    if not layer.input_schema.is_compatible_with(layer.weight_schema, torch.bfloat16):
        raise NotImplementedError(f"Humming has no kernel for {matrix.format.name} on this GPU")
    layer.transform()
    return layer


@cache
def _settings(layer_config: Any, plan: Plan, pairs: int, major: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """The tiles, and the arguments that ask for them."""
    from humming.tune import get_heuristics_config

    compute = {"gemm_type": _GEMM_TYPES[plan.layout], "use_m_major_input_scale": major}
    tuning = dict(get_heuristics_config(layer_config, pairs, **compute)) | ({"use_pdl": True} if plan.pdl else {})
    return tuning, {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}


class HummingLayer(GemmLayer[Plan]):
    def __init__(self, package: Package, architecture: int, layout: str | None, experts: Experts, setting: Setting):
        format = experts.format
        if format.bits == 16:
            raise NotImplementedError(f"Humming takes quantized weights, such as int4-g128, and not {format.name}")
        if format.activations not in _RULES:
            raise NotImplementedError(
                f"the humming backend cannot quantize activations as {format.name} does; its -a16 format can run"
            )
        if any(size % 64 for size in experts.w2.shape[1:]):
            raise NotImplementedError("the humming backend needs hidden and intermediate to be multiples of 64")
        super().__init__(package, architecture, layout, experts, setting)
        setting.enter_phase("convert")
        with package.known_interface():
            self._gate_up = _projection(experts.w1, experts.w1_bias)
            self._down = _projection(experts.w2, experts.w2_bias)

    def plans(self, tokens: int) -> list[Plan]:
        layouts = [self.layout] if self.layout else ["indexed", *["grouped"] * (tokens > 128)]
        overlaps = [True] * (self.rows.overlap and tokens <= 1024) + [False] * (tokens <= 128)
        return [Plan(layout, pdl) for layout in layouts for pdl in overlaps or [False]]

    def config(self, plan: Plan, tokens: int) -> dict[str, Any]:
        gate_up, down = (self._settings(layer, plan, tokens)[0] for layer in (self._gate_up, self._down))
        return {"layout": plan.layout, **gate_up, "down": down}

    def run(self, plan: Plan, x: Tensor, gates: Tensor, ids: Tensor) -> Tensor:
        layers, count, rows = (self._gate_up, self._down), ids.numel(), None
        if plan.layout == "indexed":  # each GEMM gathers its own rows, from pairs that are padded to its tile
            tiles = [self._settings(layer, plan, len(x))[0]["block_shape"][0] for layer in layers]
            orders = {
                t: self.rows.sort(ids, "row_pairs", "tile_experts", "total", tile=t) for t in dict.fromkeys(tiles)
            }
            tables = [
                {
                    "sorted_ids": own.row_pairs,
                    "expert_ids": own.tile_experts,
                    "num_tokens_padded": own.total,
                    "top_k": k,
                }
                for own, k in zip((orders[tile] for tile in tiles), (self.top_k, 1), strict=True)
            ]
        else:
            order, count = self.rows.sort(ids, "starts"), count + -count % SCALE_ALIGNMENT
            rows, tables = order.rows, [{"expert_layout": order.starts}] * 2
        major = count if self._has_major_scales(plan) else 0

        def gemm(at: int, inputs: "Rows") -> Tensor:
            out = x.new_empty(count, layers[at].shape_n)
            layers[at](
                inputs.values,
                outputs=out,
                input_scale=inputs.scales[0] if major and inputs.scales is not None else inputs.scales,
                valid_shape_m=self._local_pairs(len(x)),
                **self._settings(layers[at], plan, len(x))[1],
                **tables[at],
            )
            return out

        gate_up = gemm(0, self.rows.inputs(x, rows, 0 if rows is None else count, major))
        return self.rows.total(gemm(1, self.rows.inner(gate_up, None, major)), gates, ids, rows)

    def _has_major_scales(self, plan: Plan) -> bool:
        return plan.layout == "grouped" and bool(self.rows.rule and self.rows.rule.group)

    def _local_pairs(self, tokens: int) -> int:
        return -(-tokens * self.top_k // self.ranks)

    def _settings(self, layer: Any, plan: Plan, tokens: int) -> tuple[dict[str, Any], dict[str, str]]:
        return _settings(layer.humming_config, plan, self._local_pairs(tokens), self._has_major_scales(plan))
