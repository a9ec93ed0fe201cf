"""The answer that every kernel is held to: fp32, a few experts at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from moebench.formats.codecs import round_activations
from moebench.formats.facts import rule_named
from moebench.formats.weights import Experts, Matrix, activate, chunks

# What a right kernel may round to 16 bits before it quantizes the second matmul's input, the likeliest first.
# `operands` are the decoded weights and activations of an emulation, and `silu` is the gate's factor in any activation.
# A rounding flips a few codes in that quantizer.
# Over many tokens this averages out, but one token can land 0.3 from the plain reference, farther than most faults. So
# the check tries each of these, under the same limit, before it calls a result wrong.
ROUNDINGS = tuple(
    (*operands, *stages)
    for operands in ((), ("operands",))
    for stages in (("inner",), ("gate_up", "silu", "inner"), ("gate_up", "inner"), ("gate_up",))
)


def roundings_of(experts: Experts) -> tuple[tuple[str, ...], ...]:
    """A kernel that fuses a latent projection with the quantizer never has the latent state in 16 bits."""
    latent = experts.block is not None and experts.block.latent_in is not None
    return ROUNDINGS + tuple(("fp32 latent", *rounding) for rounding in ((), *ROUNDINGS) if latent)


def block_reference(
    experts: Experts,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activations: str | None,
    rounding: tuple[str, ...] = (),
) -> Tensor:
    """As `reference`, within the experts' block if they have one. The routing is that block's own, for these tokens."""
    if experts.block is None:
        return reference(experts, x, topk_weights, topk_ids, activations, rounding)
    inputs = experts.block.experts_input(x.float()).to(torch.float32 if "fp32 latent" in rounding else x.dtype)
    routed = reference(experts, inputs, topk_weights, topk_ids, activations, rounding)
    return experts.block.output(x.float(), routed, experts.activate)


def reference(
    experts: Experts,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activations: str | None,
    rounding: tuple[str, ...] = (),
) -> Tensor:
    """fp32 [M, H], from the same quantized weights, with activations quantized by the given rule."""
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    ids, pairs = topk_ids.flatten().long().sort(stable=True)
    routed = (ids >= 0) & (ids < experts.w1.shape[0])
    ids, pairs = ids[routed], pairs[routed]
    if not len(ids):
        return out
    # The routing is read here, so that the loops never wait for the device.
    active, counts = ids.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    tokens, weights = pairs // topk_ids.shape[1], topk_weights.flatten()[pairs, None]

    def rounded(stage: str, values: Tensor) -> Tensor:
        return values.to(getattr(torch, experts.format.dtype)).float() if stage in rounding else values

    # A calibrated scale or an input-side weight gives each of a token's experts an input of its own.
    per_expert = activations is not None and rule_named(activations).calibrated
    source, source_row = (x[tokens] * weights.to(x.dtype), None) if experts.weight_on_input else (x, tokens)
    source = source.float() if per_expert else round_activations(activations, source.float())

    inner = out.new_empty(len(ids), experts.w2.shape[2])
    for rows, matrices, run in _decoded(experts.w1, active, sizes):
        inputs = source[rows] if source_row is None else source[source_row[rows]]
        if per_expert:
            inputs = round_activations(activations, inputs, _select(experts.a1_scales, ids[rows]))
        inputs, matrices = rounded("operands", inputs), rounded("operands", matrices)
        gate_up = rounded("gate_up", _project(inputs, matrices, run, _select(experts.w1_bias, ids[rows])))
        inner[rows] = activate(experts.activation, gate_up, partial(rounded, "silu"))
    inner = round_activations(activations, rounded("inner", inner), _select(experts.a2_scales, ids))
    for rows, matrices, run in _decoded(experts.w2, active, sizes):
        outputs = _project(inner[rows], matrices, run, _select(experts.w2_bias, ids[rows]))
        out.index_add_(0, tokens[rows], outputs if experts.weight_on_input else outputs.mul_(weights[rows]))
    return out


def _decoded(matrix: Matrix, active: Tensor, sizes: list[int]) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """For each run of active experts: its rows among the sorted pairs, its fp32 weights, and each expert's rows."""
    starts = [0, *accumulate(sizes)]
    for run in chunks((len(sizes), *matrix.shape[1:])):
        yield slice(starts[run.start], starts[run.stop]), matrix.decode(active[run]), sizes[run]


def _project(inputs: Tensor, matrices: Tensor, sizes: list[int], bias: Tensor | None) -> Tensor:
    outputs = inputs.new_empty(len(inputs), matrices.shape[1])
    for rows, matrix, into in zip(inputs.split(sizes), matrices.mT, outputs.split(sizes), strict=True):
        torch.mm(rows, matrix, out=into)
    return outputs if bias is None else outputs.add_(bias)


def _select(by_expert: Tensor | None, ids: Tensor) -> Tensor | None:
    return None if by_expert is None else by_expert[ids]
