"""The `triton` backend: moebench's own kernels."""

from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moebench.backends.base import Builder, Choice, Layer, Setting
from moebench.formats.facts import RULES
from moebench.formats.weights import Experts, Matrix

if TYPE_CHECKING:
    from moebench.kernels import FusedMoE, Weights


def load(variant: str | None) -> Builder:
    if find_spec("triton") is None:
        raise NotImplementedError("triton is not installed")
    from moebench.kernels import FusedMoE, find_target, start_triton

    target = find_target()
    start_triton()

    def build(experts: Experts, setting: Setting) -> Layer:
        return TritonLayer(FusedMoE(*kernel_projections(experts), setting.top_k, target))

    return build


def kernel_projections(experts: Experts) -> tuple["Weights", "Weights"]:
    """Gate and up, and down, with all extras."""
    limit = experts.swiglu_limit

    def projection(matrix: Matrix, input_scales: Tensor | None, bias: Tensor | None) -> "Weights":
        return replace(
            kernel_weights(matrix),
            input_scales=_contiguous(input_scales),
            bias=_contiguous(bias),
            clamped_swiglu=None if limit is None else (float(limit), float(experts.swiglu_alpha)),
            weight_on_input=experts.weight_on_input,
        )

    return (
        projection(experts.w1, experts.a1_scales, experts.w1_bias),
        projection(experts.w2, experts.a2_scales, experts.w2_bias),
    )


def kernel_weights(matrix: Matrix) -> "Weights":
    from moebench.kernels import Quantizer, Weights

    format, matrix = matrix.format, matrix.map(Tensor.contiguous)
    if format.block and any(size % step for size, step in zip(matrix.shape[1:], format.block, strict=True)):
        raise NotImplementedError(f"the Triton kernels need whole blocks of {format.block[0]} by {format.block[1]}")
    scales, row_scales = matrix.scales, matrix.global_scales
    if scales is not None and format.scaling == "channel":
        row_scales, scales = scales.squeeze(2), None
    return Weights(
        format.element,
        matrix.shape,
        matrix.data,
        scales,
        matrix.zeros,
        group=format.block[1] if format.block else 128,
        row_scales=row_scales,
        groups=matrix.groups,
        quantizer=Quantizer(**asdict(RULES[format.activations])) if format.activations else None,
    )


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class TritonLayer(Layer):
    def __init__(self, kernels: "FusedMoE") -> None:
        self.kernels = kernels

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.kernels(*arguments)

    def choice(self, tokens: int) -> Choice:
        plan: Any = self.kernels.plan(tokens)
        return Choice(
            kernel=f"{self.kernels.path}-{type(plan).__name__.lower()}",
            config=asdict(plan),
            notes=("emulated",) if self.kernels.emulated else (),
        )
