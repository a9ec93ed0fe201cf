"""The backends whose library has a whole layer, on emulations of that layer and through the worker's check."""

import pytest
from libraries import probes

from moebench.formats.variants import FORMULAS

pytestmark = pytest.mark.slow
ONE_SCALE = "gate and up are requantized to the larger scale; all experts take the largest activation scale"
FNUZ = "activations are e4m3fnuz, up to 240"
EVERY_STEP = ("capture", "sample", "check_untimed")


def verdict(facts):
    return facts["status"], facts.get("declared") or facts["reason"]


@pytest.mark.parametrize(
    ("keys", "declared"),
    [
        ({"steps": EVERY_STEP, "ep": 2, "padding": 0.7}, None),
        ({"format": "fp16", "tokens": 0}, None),
        ({"format": "fp8-block"}, None),
        ({"format": "fp8-tensor"}, ONE_SCALE),
        ({"format": "mxfp4-a16", "variant": "gpt-oss"}, None),
        *(({"variant": variant}, None) for variant in FORMULAS),
    ],
)
def test_flashinfer_on_hopper(ask, keys, declared):
    assert verdict(ask(probes.checked, "flashinfer", **keys)) == ("ok", declared)


def test_flashinfer_on_blackwell(ask):
    facts = ask(probes.on_blackwell, "flashinfer", format="nvfp4")
    assert verdict(facts) == ("ok", "up takes gate's global scale; all experts take the largest activation scale")
    assert facts["config"] == {"gemm1": 29, "gemm2": 29}
    skipped = ask(probes.on_blackwell, "flashinfer", format="fp8-block")
    assert verdict(skipped) == ("skipped", "on this GPU the flashinfer backend runs bf16, fp16, fp8-tensor, nvfp4")


def test_an_activation_that_an_older_flashinfer_lacks_is_skipped(ask):
    facts = ask(probes.on_flashinfer_with, "Swiglu", variant="situ")
    assert verdict(facts) == ("skipped", "this FlashInfer lacks the activation situ")


@pytest.mark.parametrize(
    ("keys", "declared"),
    [
        ({"steps": EVERY_STEP, "ep": 2, "padding": 0.7}, None),
        ({"format": "fp16", "variant": "geglu"}, None),
        ({"format": "int8"}, None),
        ({"format": "fp8-block", "steps": EVERY_STEP}, FNUZ),
        ({"format": "fp8-channel"}, FNUZ),
        ({"format": "fp8-tensor"}, f"{FNUZ}; {ONE_SCALE}"),
        ({"format": "fp8-tensor-dynamic"}, f"{FNUZ}; {ONE_SCALE.partition(';')[0]}"),
        ({"format": "fp8-block", "fp8": "float8_e4m3fn"}, None),
        ({"format": "fp8-tensor", "fp8": "float8_e4m3fn"}, ONE_SCALE),
        ({"format": "mxfp4"}, "activation scales are rounded up"),
        ({"format": "mxfp4-a16", "variant": "gpt-oss"}, None),
        ({"format": "mxfp4-a16", "variant": "situ"}, None),
        ({"format": "mxfp4-a16", "tokens": 1}, None),
    ],
)
def test_aiter(ask, keys, declared):
    assert verdict(ask(probes.on_aiter, **keys)) == ("ok", declared)


def test_aiter_reads_its_own_tuned_table_and_the_row_names_the_kernels(ask):
    facts = ask(probes.on_aiter)
    assert (facts["kernel"], facts["config"]) == ("tuned_gemm1 and ck_moe_stage2", {"block_m": 32, "ksplit": 0})


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"format": "mxfp4", "tokens": 1}, "keeps activations in 16 bits, as in the format mxfp4-a16"),
        ({"format": "mxfp4-a16"}, "quantizes activations, as in the format mxfp4"),
        ({"format": "nvfp4"}, "and not nvfp4"),
        ({"variant": "relu2"}, "lacks the activation relu2"),
        ({"variant": "gpt-oss"}, "lacks biases with clamped SwiGLU"),
        ({"padding": 0.7}, "needs ep"),
    ],
)
def test_what_aiter_does_not_compute_is_skipped(ask, keys, reason):
    facts = ask(probes.on_aiter, **keys)
    assert facts["status"] == "skipped" and reason in facts["reason"]
