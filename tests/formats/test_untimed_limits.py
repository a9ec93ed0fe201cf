"""The limits of the untimed draws must leave room for right kernels, and still fail wrong ones, in every format."""

from dataclasses import replace

import pytest
from formats.simulated import PLACEMENTS, simulate

from moebench.backends.base import Layer
from moebench.formats.facts import NAMES
from moebench.formats.variants import Activation
from moebench.specs import TrialSpec
from moebench.worker.check import WrongResult
from moebench.worker.experts import experts_of
from moebench.worker.untimed import UntimedDraws, second_layer_weights


def test_no_batch_has_nothing_but_zeros():
    spec = TrialSpec(hidden=128, intermediate=128, experts=4, top_k=1, format="bf16", tokens=1)
    for call in UntimedDraws(experts_of(spec, "cpu"), Layer, spec).calls(1):
        assert (call.draw.x * call.draw.topk_weights).any(), call.what


@pytest.mark.parametrize(
    "function",
    [lambda gate, up: gate.exp() * up, lambda gate, up: gate * up / (gate * up).square().mean(-1, True).sqrt()],
    ids=["grows fast", "has no value at zero"],
)
def test_a_users_activation_gets_no_draw_that_it_cannot_take(function):
    spec = TrialSpec(hidden=128, intermediate=128, experts=4, top_k=2, format="bf16", tokens=16)
    experts = replace(experts_of(spec, "cpu"), activation=Activation("own.py:own", function=function))
    for call in UntimedDraws(experts, Layer, spec).calls(spec.tokens):
        if not call.on_second_layer:
            call.check(simulate(experts, call.draw.x, call.draw.topk_weights, call.draw.topk_ids, "fused"))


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
