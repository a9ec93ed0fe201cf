"""The error limits must pass right kernels and fail faulty ones."""

import os
from dataclasses import replace
from functools import cache
from itertools import chain

import pytest
import torch
from formats.draws import draw, relative_error, rounded_references
from formats.simulated import PLACEMENTS, simulate

from moebench.formats.codecs import round_activations
from moebench.formats.facts import NAMES, error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import FORMULAS, Activation, variant_named
from moebench.formats.weights import Matrix
from moebench.worker.reference import reference

W4A8 = ("int4-g128-fp8", "mxfp4-mxfp8")
SEEDS = int(os.environ.get("MOEBENCH_TEST_SEEDS", 4))


@cache
def layer(name, seed=0):
    return seeded_experts(format_named(name), 4, 256, 128, seed, "cpu")


@pytest.fixture(autouse=True)
def decode_once(monkeypatch):
    """Every reference and simulation would decode the same weights again."""
    decode, decoded = Matrix.decode, {}

    def remembered(matrix, experts):
        if id(matrix) not in decoded:
            decoded[id(matrix)] = matrix, decode(matrix, slice(None))
        return decoded[id(matrix)][1][experts]

    monkeypatch.setattr(Matrix, "decode", remembered)


def references(experts, inputs):
    yield reference(experts, *inputs, experts.format.activations)
    yield from rounded_references(experts, *inputs, experts.format.activations)


def passes(out, experts, accepted):
    return any(relative_error(out, other) <= error_limit(experts.format.activations) for other in accepted)


@cache
def trial(name, seed):
    """Inputs and all their references, which a format's faults share."""
    inputs = draw(layer(name, seed), 64, 2, seed)
    return inputs, list(references(layer(name, seed), inputs))


@pytest.mark.parametrize("name", NAMES)
def test_right_kernels_pass_at_any_token_count(name):
    # Only quantized activations can fall on either side of a rounding step, which takes more draws to meet.
    for seed in range(SEEDS if format_named(name).activations else SEEDS // 2):
        experts = layer(name, seed)
        limit, inputs = error_limit(experts.format.activations), draw(experts, 16, 2, seed)
        expected = reference(experts, *inputs, experts.format.activations)
        for placement in PLACEMENTS:
            out = simulate(experts, *inputs, placement)
            assert passes(out, experts, chain([expected], references(experts, inputs))), (seed, placement)
            errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
            for token in (errors > limit).nonzero():
                alone = references(experts, [tensor[token] for tensor in inputs])
                assert passes(out[token], experts, alone), (seed, placement, token)


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-channel", "fp8-block", "int8", "nvfp4", "mxfp4", "mxfp8", *W4A8])
def test_many_tokens_pass_against_the_plain_reference(name):
    experts = layer(name)
    rule, inputs = experts.format.activations, draw(experts, 256, 2)
    out = simulate(experts, *inputs, "emulated")
    assert relative_error(out, reference(experts, *inputs, rule)) < error_limit(rule)


def test_one_token_does_not_which_is_why_roundings_are_matched():
    experts = layer("mxfp4")
    inputs = draw(experts, 64, 2)
    expected = reference(experts, *inputs, "mxfp4-even")
    errors = (simulate(experts, *inputs, "staged") - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() > error_limit("mxfp4-even")


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("variant", [name for name in FORMULAS if name != "swiglu"])
def test_another_activation_or_a_missing_bound_fails(name, variant):
    experts = seeded_experts(format_named(name), 2, 128, 128, 0, "cpu", variant_named(variant))
    own, inputs = experts.activation, draw(experts, 32, 2)
    accepted = list(references(experts, inputs))
    assert all(passes(simulate(experts, *inputs, placement), experts, accepted) for placement in PLACEMENTS)
    other = Activation("swiglu" if own.gated else "relu" if variant == "relu2" else "relu2")
    unbounded = [replace(own, **{bound: 1e4}) for bound in ("limit", "beta", "linear_beta") if getattr(own, bound)]
    for faulty in (other, *unbounded):
        assert not passes(simulate(replace(experts, activation=faulty), *inputs, "staged"), experts, accepted), faulty


def unquantized(values, scale):
    return values


def scales(change):
    """A fault that uses other activation scales."""
    return lambda experts: (replace(experts, **change(experts.a1_scales, experts.a2_scales)), {})


def quantizers(a1=None, a2=None):
    return lambda experts: (experts, {"quantize_a1": a1, "quantize_a2": a2})


def misplaced(part, axis):
    """A fault that reads w1's tensor one place further along the axis."""

    def plant(experts):
        tensor = getattr(experts.w1, part)
        return replace(experts, w1=replace(experts.w1, **{part: tensor.float().roll(1, axis).to(tensor.dtype)})), {}

    return plant


def larger_up(experts):
    return experts, {
        "quantize_a2": lambda values, scale: round_activations(experts.format.activations, 1.1 * values, scale)
    }


def twice_with_scale_one(values, scale):
    return round_activations("nvfp4", round_activations("nvfp4", values, scale), torch.ones_like(scale))


def by_floor(name):
    return lambda values, scale: round_activations(f"{name}-floor", values)


FAULTS = [
    ("nvfp4", "a1 twice, the second time with scale 1", quantizers(a1=twice_with_scale_one)),
    *(
        (name, "a2 not quantized", quantizers(a2=unquantized))
        for name in ("nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp6-e3m2")
    ),
    *(
        (name, "neither quantized", quantizers(unquantized, unquantized))
        for name in ("nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp8", "fp8-tensor", "fp8-channel", "fp8-block", *W4A8)
    ),
    *(
        (name, fault, scales(change))
        for name in ("nvfp4", "fp8-tensor")
        for fault, change in {
            "a1's scale for a2": lambda a1, a2: {"a2_scales": a1},
            "a2's scale for a1": lambda a1, a2: {"a1_scales": a2},
            "scales left at 1": lambda a1, a2: {"a1_scales": a1**0, "a2_scales": a2**0},
            "a1's range a quarter": lambda a1, a2: {"a1_scales": a1 / 4},
            "a1's scale inverted": lambda a1, a2: {"a1_scales": 1 / a1},
            "another expert's a1 scale": lambda a1, a2: {"a1_scales": a1.roll(1)},
        }.items()
    ),
    *((name, "the floor rule", quantizers(by_floor(name), by_floor(name))) for name in ("mxfp4", "mxfp8")),
    ("mxfp4-mxfp8", "activations in MXFP4", quantizers(by_floor("mxfp4"), by_floor("mxfp4"))),
    ("mxfp4-mxfp8", "the floor rule", quantizers(by_floor("mxfp8"), by_floor("mxfp8"))),
    *((name, "up 10% too large", larger_up) for name in NAMES),
    *((name, "gate's and up's scales swapped", misplaced("global_scales", 1)) for name in ("nvfp4", "fp8-tensor")),
    *((name, "another expert's global scale", misplaced("global_scales", 0)) for name in ("nvfp4", "fp8-tensor")),
    *(
        (name, f"scales shifted along axis {axis}", misplaced("scales", axis))
        for name in ("fp8-block", "int4-g128", "nvfp4", "mxfp4", "fp8-channel", "int8", *W4A8)
        for axis in range(3 if format_named(name).block else 2)
    ),
]


@pytest.mark.parametrize(
    ("name", "plant"), [pytest.param(name, plant, id=f"{name}: {fault}") for name, fault, plant in FAULTS]
)
def test_faults_fail(name, plant):
    for seed in range(2):
        experts = layer(name, seed)
        (inputs, accepted), (faulty, options) = trial(name, seed), plant(experts)
        assert not passes(simulate(faulty, *inputs, "staged", **options), experts, accepted), seed


@pytest.mark.parametrize("rule", ["nvfp4", "mxfp4-floor", "mxfp4-even", "mxfp6-e2m3-even", "mxfp8-rceil"])
def test_no_output_shows_quantizing_twice_with_one_scale(rule):
    experts = layer("nvfp4")
    once = round_activations(rule, draw(experts, 64, 2)[0].float(), experts.a1_scales[0])
    assert torch.equal(round_activations(rule, once, experts.a1_scales[0]), once)
