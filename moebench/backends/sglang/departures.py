"""Where SGLang, by design, computes something else than the format says.

It follows from the format and the runner. No value is ever read from the converted layer, so a conversion that gets
one wrong is still `wrong`.
"""

import torch
from sglang.kernels.ops.quantization.fp8_kernel import is_fp8_fnuz
from sglang.srt.layers import deep_gemm_wrapper

from moebench.backends.base import Declaration, fp8_range
from moebench.backends.engines import departures
from moebench.formats.facts import Format
from moebench.formats.weights import Experts

FP4_WEIGHTS_ONLY = ("triton", "triton_kernel", "humming", "flashinfer_mxfp4")


def declaration(experts: Experts, runner: str) -> Declaration | None:
    format = experts.format
    if (format.name, runner) == ("fp8-block", "deep_gemm") and deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0:
        return departures.POWERS_OF_TWO
    text, rule = _activations(format, runner)
    changes = []
    if departures.gate_and_up_differ(experts):
        if format.scaling == "tensor":
            changes.append(departures.ONE_FP8_SCALE)
        elif runner in ("marlin", "flashinfer_cutlass"):
            changes.append(departures.GATES_SCALE)
    if rule and departures.input_scales_differ(experts):
        changes.append(departures.LARGEST_INPUT_SCALE)
    return departures.declared(text, rule, changes)


def _activations(format: Format, runner: str) -> tuple[str | None, str | None]:
    """What is unusual about them, if anything, and the rule that they really follow."""
    if runner == "flashinfer_mxfp4" and torch.cuda.get_device_capability()[0] >= 10:
        return "activations are quantized to MXFP8", "mxfp8-rceil"
    if format.activations and (runner == "marlin" or (format.element == "e2m1" and runner in FP4_WEIGHTS_ONLY)):
        return departures.SIXTEEN_BITS, None
    if format.element == "int4" and format.activations and runner == "cutlass":
        return "a batch's activations share one scale", "fp8-tensor"
    if runner == "aiter" and is_fp8_fnuz() and (declared := fp8_range(format, 240)):
        return declared.text, declared.activations
    return None, format.activations
