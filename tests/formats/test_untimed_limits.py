"""The limits of the untimed draws must leave room for right kernels, and still fail wrong ones, in every format."""

from dataclasses import replace

import pytest
from formats.simulated import PLACEMENTS, simulate

from moebench.backends.base import Layer
from moebench.formats.facts import NAMES
from moebench.specs import TrialSpec
from moebench.worker.check import WrongResult
from moebench.worker.experts import experts_of
from moebench.worker.untimed import UntimedDraws, second_layer_weights


@pytest.mark.parametrize("variant", ["swiglu", "llama4"])
def test_no_batch_gives_the_first_matmul_nothing_but_zeros(variant):
    spec = TrialSpec(hidden=128, intermediate=128, experts=4, top_k=1, format="bf16", tokens=1, variant=variant)
    for call in UntimedDraws(experts_of(spec, "cpu"), Layer, spec).calls(1):
        assert (call.draw.x * (call.draw.topk_weights if variant == "llama4" else 1)).any(), call.what


@pytest.mark.parametrize("name", [*NAMES, "fp8-tensor-dynamic"])
def test_right_kernels_pass_and_a_lost_token_fails(name):
    spec = TrialSpec(hidden=128, intermediate=128, experts=4, top_k=2, format=name, tokens=16)
    first = experts_of(spec, "cpu")
    for call in UntimedDraws(first, Layer, spec).calls(spec.tokens):
        experts = second_layer_weights(first) if call.on_second_layer else first
        for placement in PLACEMENTS:
            output = simulate(experts, call.draw.x, call.draw.topk_weights, call.draw.topk_ids, placement)
            replace(call, limit=0.75 * call.limit).check(output)
        if not (first.format.calibrated and "small" in call.what):  # a static scale rounds those to zero
            output[call.expected.norm(dim=1).argmax()] = 0
            with pytest.raises(WrongResult, match="is all zeros"):
                call.check(output)
