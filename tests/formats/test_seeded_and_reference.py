import math
from dataclasses import replace

import pytest
import torch
from formats.draws import VARIANTS, draw, relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from moebench.formats import weights
from moebench.formats.calibration import converted
from moebench.formats.codecs import NVFP4_MAX
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import Variant
from moebench.worker.reference import reference


def seeded(name, count=4, seed=0, **variant):
    return seeded_experts(format_named(name), count, 64, 32, seed, "cpu", **variant)


def same(first, second):
    pairs = zip(first.tensors().values(), second.tensors().values(), strict=True)
    return all(torch.equal(one.float(), other.float()) for one, other in pairs)


def test_a_seed_fixes_every_tensor_and_a_clone_shares_none():
    experts = seeded("nvfp4", variant=Variant(biases=True))
    clone = experts.clone()
    assert same(experts, seeded("nvfp4", variant=Variant(biases=True)))
    assert same(experts, clone)
    assert not same(experts, seeded("nvfp4", seed=1, variant=Variant(biases=True)))
    addresses = [tensor.data_ptr() for one in (experts, clone) for tensor in one.tensors().values()]
    assert len(set(addresses)) == len(addresses) == 20


@pytest.mark.parametrize("variant", VARIANTS)
def test_calibration_fits_the_activations(variant):
    experts = seeded("nvfp4", **VARIANTS[variant])
    x = draw(experts, 256, 2)[0].float()
    gate_up = x @ experts.w1.dequantize().mT + (0 if experts.w1_bias is None else experts.w1_bias[:, None])
    for values, scales in ((x, experts.a1_scales), (experts.activate(gate_up), experts.a2_scales)):
        used = values.abs() / (scales[:, None, None] * NVFP4_MAX)
        assert (used > 1).float().mean() < 0.002
        assert used.amax((1, 2)).min() > 1 / 16
        assert len(scales.unique()) == len(scales)


def test_seeded_weights_reach_the_clamp():
    experts = seeded("bf16", **VARIANTS["gpt-oss"])
    inputs = draw(experts, 32, 2)
    unclamped = reference(replace(experts, activation=replace(experts.activation, limit=1e9)), *inputs, None)
    assert relative_error(unclamped, reference(experts, *inputs, None)) > 0.1


def test_llama4_weights_the_input():
    experts = seeded("bf16", **VARIANTS["llama4"])
    x, topk_weights, ids = draw(experts, 5, 1)
    plain = reference(seeded("bf16"), x * topk_weights.bfloat16(), torch.ones_like(topk_weights), ids, None)
    assert torch.equal(reference(experts, x, topk_weights, ids, None), plain)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-tensor-dynamic"])
def test_the_reference_does_not_depend_on_how_experts_are_chunked(name, monkeypatch):
    experts = seeded(name, count=7, variant=Variant(biases=True))
    inputs = draw(experts, 3, 2)
    whole = reference(experts, *inputs, experts.format.activations)
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 2 * 64 * 64)
    torch.testing.assert_close(reference(experts, *inputs, experts.format.activations), whole)
    assert seeded(name, count=7).w1.dequantize().flatten(1).std(1).min() > 0.01


def test_another_format_keeps_packed_weights_that_suit_it():
    experts = seeded("nvfp4")
    weights_only = converted(experts, format_named("nvfp4-a16"))
    assert weights_only.w1.data is experts.w1.data
    assert weights_only.a1_scales is None
    assert same(converted(weights_only, experts.format), experts)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_an_expert_costs_two_matmuls_and_nothing_else():
    def operators(count):
        with Operators() as seen:
            experts = seeded("nvfp4", count)
            ids = torch.arange(count)[:, None]
            reference(experts, torch.ones(count, 64), torch.ones(count, 1), ids, "nvfp4")
        return len(seen.names)

    assert operators(24) - operators(8) == 2 * 16


@pytest.mark.parametrize("count", [4, 7, 9])
def test_the_largest_activation_scales_are_half_an_octave_out_of_step(count):
    experts = seeded_experts(format_named("nvfp4"), count, 128, 128, 0, "cpu")
    rounding = 2 * math.log2(1 + 2**-8)  # both are stored in bf16
    assert math.log2(experts.a2_scales.max() / experts.a1_scales.max()) % 1 == pytest.approx(0.5, abs=rounding)
