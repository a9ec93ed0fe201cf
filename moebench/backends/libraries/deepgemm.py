"""The `deepgemm` backend: DeepGEMM's grouped GEMMs, on rows that are sorted by expert and padded to its tiles."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moebench.backends.base import Builder, Setting
from moebench.backends.libraries.gemms import GemmLayer
from moebench.backends.libraries.package import Package, nvidia_architecture, read_sources
from moebench.formats.weights import Experts, Matrix

if TYPE_CHECKING:
    from moebench.kernels.quantize import Rows

_TABLES = {"contiguous": "row_experts", "psum": "ends", "masked": "sizes"}  # that tell each layout its experts' rows
_HEADERS = {(9, "bf16"): "sm90_bf16_gemm", (9, "fp8-block"): "sm90_fp8_gemm_1d2d", (10, "bf16"): "sm100_bf16_gemm"}
MOST_MASKED_TOKENS = 128  # that layout keeps room for every token in every expert


@dataclass(frozen=True)
class Plan:
    layout: str
    alignment: int  # of an expert's first row, which is also the height of a tile

    def __str__(self) -> str:
        return f"{self.layout}, aligned to {self.alignment}"


def load(variant: str | None) -> Builder:
    package = Package("deepgemm")
    architecture = nvidia_architecture(package)
    if architecture // 10 not in (9, 10):
        raise NotImplementedError(f"DeepGEMM needs compute capability 9 or 10, and this GPU has {architecture / 10}")
    package.load()
    return partial(DeepGemmLayer, package, architecture, variant)


class DeepGemmLayer(GemmLayer[Plan]):
    def __init__(self, package: Package, architecture: int, layout: str | None, experts: Experts, setting: Setting):
        import deep_gemm

        if (header := _HEADERS.get((architecture // 10, experts.format.name))) is None:
            raise NotImplementedError(
                f"the deepgemm backend runs bf16, and fp8-block on Hopper, but not {experts.format.name}"
            )
        if experts.has_biases:
            raise NotImplementedError("DeepGEMM's grouped GEMMs take no biases")
        if any(size % 64 for size in experts.w2.shape[1:]):
            raise NotImplementedError("DeepGEMM needs hidden and intermediate to be multiples of 64")
        super().__init__(package, architecture, layout, experts, setting)
        self._library, self._kind = deep_gemm, "fp8" if self.rows.rule else "bf16"
        self._w1, self._w2 = (matrix.map(Tensor.contiguous) for matrix in (experts.w1, experts.w2))
        include = package.folder / "include"
        read_sources([include / "deep_gemm" / "impls" / f"{header}.cuh"], [include])

    def plans(self, tokens: int) -> list[Plan]:
        expected = self._expected_rows(tokens)
        alignments = [64] * (expected < 256) + [128] * (expected > 32)
        layouts = [self.layout] if self.layout else ["contiguous", "psum", *["masked"] * (tokens <= MOST_MASKED_TOKENS)]
        plans = [Plan(layout, alignment) for layout in layouts if layout != "masked" for alignment in alignments]
        # There DeepGEMM picks the tile itself, and an expert's room must hold whole tiles.
        return plans + [Plan("masked", alignments[-1])] * ("masked" in layouts)

    def run(self, plan: Plan, x: Tensor, gates: Tensor, ids: Tensor) -> Tensor:
        self._library.set_pdl(True)
        self._library.set_mk_alignment_for_contiguous_layout(plan.alignment)
        capacity = -(-len(x) // plan.alignment) * plan.alignment if plan.layout == "masked" else 0
        order = self.rows.sort(ids, _TABLES[plan.layout], tile=plan.alignment, capacity=capacity)
        gemm = partial(self._gemm, plan, getattr(order, _TABLES[plan.layout]), x)
        major = capacity or order.size  # given scales that are column-major, DeepGEMM spares a launch
        gate_up = gemm(self.rows.inputs(x, order.rows, order.size, major), self._w1)
        return self.rows.total(gemm(self.rows.inner(gate_up, order.rows, major), self._w2), gates, ids, order.rows)

    def _expected_rows(self, tokens: int) -> int:
        return -(-tokens * self.top_k // (self.rows.experts * self.ranks))

    def _gemm(self, plan: Plan, table: Tensor, x: Tensor, inputs: "Rows", weights: Matrix) -> Tensor:
        out, expected = x.new_empty(len(inputs.values), weights.shape[1]), self._expected_rows(len(x))
        masked = plan.layout == "masked"
        values, results = (t.unflatten(0, (self.rows.experts, -1)) if masked else t for t in (inputs.values, out))
        operands: tuple[Any, Any] = values, weights.data
        if inputs.scales is not None:
            operands = (values, inputs.scales.mT if masked else inputs.scales[0].T), (weights.data, weights.scales)
        gemm = getattr(self._library, f"m_grouped_{self._kind}_gemm_nt_{'masked' if masked else 'contiguous'}")
        if plan.layout == "psum":
            gemm = partial(gemm, use_psum_layout=True, expected_m_for_psum_layout=expected)
        gemm(*operands, results, table, *[expected] * masked)
        return out
