"""The `triton` backend: moebench's own kernels."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from moebench.backends.base import Builder, Choice, Layer, Setting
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
        if experts.extras:
            raise NotImplementedError(f"the Triton kernels do not run {' or '.join(experts.extras)}")
        return TritonLayer(FusedMoE(kernel_weights(experts.w1), kernel_weights(experts.w2), setting.top_k, target))

    return build


def kernel_weights(matrix: Matrix) -> "Weights":
    from moebench.kernels import Weights

    format = matrix.format
    if format.name in ("bf16", "fp16"):
        kind = "dense"
    elif format.name == "fp8-block":
        kind = "fp8-block"
    elif format.element == "int4":
        kind = "int4"
    else:
        raise NotImplementedError(f"the Triton kernels do not run {format.name}")
    if format.block and any(size % step for size, step in zip(matrix.shape[1:], format.block, strict=True)):
        raise NotImplementedError(f"the Triton kernels need whole blocks of {format.block[0]} by {format.block[1]}")
    scales, zeros = (None if part is None else part.contiguous() for part in (matrix.scales, matrix.zeros))
    group = format.block[1] if format.block else 128
    return Weights(kind, matrix.shape, matrix.data.contiguous(), scales, zeros, group)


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
