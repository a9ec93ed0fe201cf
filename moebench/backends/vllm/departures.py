"""Where vLLM, by design, computes something else than the format says.

Only what its kernels and methods state goes in here: a dtype, or how many scales they keep. No value is ever read
from the converted layer, so a conversion that gets one wrong is still `wrong`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from moebench.backends.base import Declaration, fp8_range
from moebench.backends.engines import departures
from moebench.backends.engines.departures import POWER_OF_TWO_RULE, Change
from moebench.backends.vllm.selection import backend_name
from moebench.formats import codecs, elements
from moebench.formats.facts import Format, format_named
from moebench.formats.weights import Experts, Matrix, chunks


def declaration(experts: Experts, method: Any) -> Declaration | None:
    """For the converted `method` that was loaded with these experts."""
    text, rule = _activations(experts.format, method)
    if rule == POWER_OF_TWO_RULE and backend_name(method) == "deepgemm":
        return departures.POWERS_OF_TWO
    return departures.declared(text, rule, _changes(experts, method, rule))


def skips_quantizer(format: Format, method: Any) -> bool:
    """Whether a kernel that was chosen to quantize these activations was then set up not to. That is a fault."""
    chosen_to = format.activations is not None and backend_name(method) in ("triton", "emulation")
    return chosen_to and method.moe_quant_config.quant_dtype is None


def _activations(format: Format, method: Any) -> tuple[str | None, str | None]:
    """What is unusual about them, if anything, and the rule that they really follow."""
    dtype = getattr(method.moe_quant_config, "quant_dtype", None)
    if format.element == "e2m1" and dtype == "mxfp8":  # FlashInfer has such kernels for gpt-oss
        return "activations are quantized to MXFP8", "mxfp8-rceil"
    if backend_name(method) == "deepgemm_mxfp4":
        return "activations are quantized to FP8", POWER_OF_TWO_RULE if is_deep_gemm_e8m0_used() else "fp8-group128"
    if format.activations is None or skips_quantizer(format, method):
        return None, format.activations
    if dtype is None or method.moe_kernel.fused_experts.quant_dtype is None:
        return departures.SIXTEEN_BITS, None
    # With DeepGEMM installed, vLLM's shared quantizer rounds scales up, whichever kernel follows it.
    quantizes_itself = method.moe_kernel.fused_experts.expects_unquantized_inputs
    # vLLM's own quantizer ends e4m3fnuz at 224, which gives the very values of e4m3. AITER's uses the whole range.
    by_aiter = quantizes_itself and backend_name(method) == "aiter" and current_platform.is_fp8_fnuz()
    if by_aiter and (declared := fp8_range(format, 240)):
        return declared.text, declared.activations
    if format.name == "fp8-block" and not quantizes_itself and is_deep_gemm_e8m0_used():
        return "activation scales are powers of two", POWER_OF_TWO_RULE
    return None, format.activations


def _changes(experts: Experts, method: Any, rule: str | None) -> Iterator[Change]:
    """Those that make a difference for these experts."""
    format, config, count = experts.format, method.moe_quant_config, experts.w1.shape[0]
    if format.element == "int4" and rule and type(method.moe_kernel.fused_experts).__name__ == "CutlassExpertsW4A8Fp8":
        yield Change("group scales, and their products with the weights, are rounded to FP8", _with_fp8_products)
    if departures.gate_and_up_differ(experts):
        if format.scaling == "tensor":
            yield departures.ONE_FP8_SCALE
        elif config.g1_alphas is not None and config.g1_alphas.numel() == count:
            yield departures.GATES_SCALE
    if rule and departures.input_scales_differ(experts):
        kept = config.a1_gscale if format.scaling == "nvfp4" else config.a1_scale
        if getattr(method, "use_global_sf", False) or (kept is not None and kept.numel() == 1):
            yield departures.LARGEST_INPUT_SCALE


def _with_fp8_products(experts: Experts) -> Experts:
    """CUTLASS looks up each code times its group's scale in a table of e4m3. Row scales keep them in range."""

    def rounded(matrix: Matrix) -> Matrix:
        assert matrix.scales is not None
        scales = matrix.scales.float()
        by_row = (scales.abs().amax(2, keepdim=True) / codecs.E4M3_MAX).clamp_min(codecs.SMALLEST_FP8_SCALE)
        scales = elements.nearest("e4m3", scales * by_row.reciprocal())  # as vLLM does, which decides the ties
        small = replace(matrix, scales=elements.nearest("e4m3", scales / 8))
        runs = [elements.store("e4m3", elements.nearest("e4m3", small.decode(run))) for run in chunks(matrix.shape)]
        return Matrix(format_named("fp8-channel"), matrix.shape, torch.cat(runs), 8 * by_row)

    return replace(experts, w1=rounded(experts.w1), w2=rounded(experts.w2))
