"""The ways in which engines, by design, compute something else than a format says."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch

from moebench.backends.base import Declaration
from moebench.formats import codecs, elements
from moebench.formats.weights import Experts, Matrix, chunks

SIXTEEN_BITS = "activations stay in 16 bits"
POWER_OF_TWO_RULE = "fp8-group128-e8m0"  # of no format: it comes with DeepGEMM


class Change(NamedTuple):
    text: str
    apply: Callable[[Experts], Experts]


def declared(text: str | None, rule: str | None, changes: Iterable[Change]) -> Declaration | None:
    """`text` says what is unusual about the activations, if anything, and `rule` is the one that they follow."""
    changes = list(changes)
    if not text and not changes:
        return None
    return Declaration(
        "; ".join(filter(None, [text, *(change.text for change in changes)])),
        rule,
        lambda given: reduce(lambda so_far, change: change.apply(so_far), changes, given),
    )


def gate_and_up_differ(experts: Experts) -> bool:
    """In their global scales."""
    scales = experts.w1.global_scales
    return scales is not None and not torch.equal(scales[:, 0], scales[:, -1])


def input_scales_differ(experts: Experts) -> bool:
    """Between experts."""
    return any(scales is not None and scales.min() < scales.max() for scales in (experts.a1_scales, experts.a2_scales))


def _with_gates_scale(experts: Experts) -> Experts:
    assert experts.w1.global_scales is not None
    return replace(experts, w1=replace(experts.w1, global_scales=experts.w1.global_scales[:, :1].repeat(1, 2)))


def _with_largest_input_scales(experts: Experts) -> Experts:
    assert experts.a1_scales is not None and experts.a2_scales is not None
    a1, a2 = (scales.max().repeat(len(scales)) for scales in (experts.a1_scales, experts.a2_scales))
    return replace(experts, a1_scales=a1, a2_scales=a2)


def _with_one_fp8_scale(experts: Experts) -> Experts:
    """In their steps, fp16 and then a reciprocal: a last bit that flips one code flips an eighth of the weights."""
    w1 = experts.w1
    assert w1.global_scales is not None
    larger = w1.global_scales.amax(1, keepdim=True)
    data = torch.empty_like(w1.data)
    for run in chunks(w1.shape):
        decoded = w1.data[run].half().unflatten(1, (2, -1)) * w1.global_scales[run, :, None, None].half()
        scaled = decoded.flatten(1, 2).float() * larger[run, None].reciprocal()
        data[run] = elements.store("e4m3", elements.nearest("e4m3", scaled))
    return replace(experts, w1=replace(w1, data=data, global_scales=larger.repeat(1, 2)))


def requantized(experts: Experts) -> Experts:
    """FP8 blocks encoded again, with each scale rounded up to a power of two."""

    def rounded(matrix: Matrix) -> Matrix:
        result = matrix.clone()
        assert result.scales is not None
        for expert in range(matrix.shape[0]):
            blocks = matrix.dequantize(expert).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
            scales = (blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-4) / codecs.E4M3_MAX).log2().ceil().exp2()
            result.data[expert] = (blocks / scales).reshape(matrix.shape[1:]).to(matrix.data.dtype)
            result.scales[expert] = scales[:, 0, :, 0]
        return result

    return replace(experts, w1=rounded(experts.w1), w2=rounded(experts.w2))


ONE_FP8_SCALE = Change("gate and up are requantized to the larger scale", _with_one_fp8_scale)
GATES_SCALE = Change("up takes gate's global scale", _with_gates_scale)
LARGEST_INPUT_SCALE = Change("all experts take the largest activation scale", _with_largest_input_scales)
POWERS_OF_TWO = Declaration("weight and activation scales are powers of two", POWER_OF_TWO_RULE, requantized)
