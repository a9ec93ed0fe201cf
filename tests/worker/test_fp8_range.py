"""A kernel that declares its FP8 range, emulated with torch's own e4m3fnuz."""

import pytest
import torch
from blocks import outcome
from worker.test_wrong_kernels import builder

from moebench.formats.codecs import round_activations
from moebench.specs import TrialSpec

RULES = {"fp8-tensor": "fp8-static", "fp8-channel": "fp8-token", "fp8-block": "fp8-group128"}


def through_fnuz(values, rule, largest, stored_scale):
    groups = values.unflatten(-1, (-1, 128 if rule == "fp8-group128" else values.shape[-1]))
    scale = 2 * stored_scale[..., None, None] if rule == "fp8-static" else groups.abs().amax(-1, True) / largest
    scale = scale.clamp_min(1e-12)
    return ((groups / scale).clamp(-largest, largest).to(torch.float8_e4m3fnuz).float() * scale).flatten(-2)


def facts_of(format, largest, **declared):
    class Kernel:
        def __init__(self, experts):
            self.experts, self.w1, self.w2 = experts, experts.w1.dequantize(), experts.w2.dequantize()
            vars(self).update(declared)

        def __call__(self, x, weights, ids):
            def project(values, matrices, scales):
                values = through_fnuz(values, RULES[format], largest, None if scales is None else scales[ids])
                return (matrices[ids] @ values[..., None])[..., 0]

            gate_up = project(x.float()[:, None].expand(*ids.shape, -1), self.w1, self.experts.a1_scales)
            return (project(self.experts.activate(gate_up), self.w2, self.experts.a2_scales) * weights[..., None]).sum(
                1
            )

    spec = TrialSpec(hidden=256, intermediate=128, experts=4, top_k=2, format=format, tokens=4, draws=2)
    return outcome(builder(Kernel), spec)


@pytest.mark.parametrize("largest", [240, 224])
@pytest.mark.parametrize("rule", RULES.values())
def test_the_rounding_is_that_of_torchs_type(rule, largest):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(64, 256, generator=generator) * torch.logspace(-6, 1, 256)  # from subnormal to saturated
    scale = torch.full((64,), 0.01)
    expected = through_fnuz(values, rule, largest, scale)
    assert torch.equal(round_activations(f"{rule}-fnuz{largest}", values.clone(), scale), expected)
    assert torch.equal(round_activations(rule, values.clone(), scale), expected) == (largest == 224)


@pytest.mark.parametrize("largest", [240, 224])
@pytest.mark.parametrize("format", RULES)
def test_a_kernel_that_declares_its_range_is_ok(format, largest):
    facts = facts_of(format, largest, fp8_max=largest)
    assert (facts["status"], facts["declared"]) == ("ok", f"activations are e4m3fnuz, up to {largest}")
    assert facts["error"] < 0.003


@pytest.mark.parametrize(("largest", "declared"), [(240, {}), (240, {"fp8_max": 224}), (224, {"fp8_max": 240.0})])
def test_another_range_than_the_declared_one_is_wrong(largest, declared):
    assert facts_of("fp8-block", largest, **declared)["status"] == "wrong"


@pytest.mark.parametrize("value", [256, "240", None])
def test_an_unknown_range_names_the_known_ones(value):
    facts = facts_of("fp8-block", 240, fp8_max=value)
    assert (facts["status"], "240 or 224" in facts["reason"]) == ("crashed", True)
