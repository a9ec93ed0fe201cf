import pytest
import torch
from formats.draws import VARIANTS, draw, relative_error, rounded_references
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from moebench.backends import torch_grouped
from moebench.backends.base import Setting
from moebench.formats.facts import NAMES, error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import Variant
from moebench.worker.reference import reference


@pytest.fixture(params=["grouped_mm", "bmm"])
def route(request, monkeypatch):
    monkeypatch.setattr(torch_grouped, "has_grouped_kernel", lambda *_: request.param == "grouped_mm")
    return request.param


def build(experts):
    return torch_grouped.load(None)(experts.clone(), Setting(top_k=2, max_tokens=64))


def assert_right(experts, x, weights, ids):
    before = [tensor.clone() for tensor in (x, weights, ids)]
    out = build(experts)(x, weights, ids)
    rule = experts.format.activations
    assert (out.dtype, out.shape) == (x.dtype, x.shape)
    assert relative_error(out, reference(experts, x, weights, ids, rule)) <= error_limit(None)
    assert all(map(torch.equal, before, (x, weights, ids)))


@pytest.mark.parametrize("name", [*NAMES, "fp8-tensor-dynamic"])
def test_every_format_matches_the_reference_and_says_if_it_is_emulated(name):
    experts = seeded_experts(format_named(name), 4, 256, 128, 0, "cpu")
    x, weights, ids = draw(experts, 9, 2)
    ids[::3, 0] = -1
    assert_right(experts, x, weights, ids)
    assert ("emulated" in build(experts).choice(9).notes) == (name not in ("bf16", "fp16"))


@pytest.mark.parametrize("name", ["bf16", "nvfp4"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(name, variant, route):
    experts = seeded_experts(format_named(name), 4, 64, 48, 0, "cpu", **VARIANTS[variant])
    x, weights, ids = draw(experts, 9, 2)
    ids[4] = -1
    assert_right(experts, x, weights, ids)


@pytest.mark.parametrize(
    ("count", "hidden", "intermediate", "tokens", "top_k"),
    [(1, 8, 8, 1, 1), (3, 37, 21, 5, 3), (5, 100, 1, 7, 2), (64, 32, 16, 2, 8), (4, 32, 16, 0, 2)],
)
def test_any_size(count, hidden, intermediate, tokens, top_k, route):
    experts = seeded_experts(format_named("fp16"), count, hidden, intermediate, 0, "cpu")
    assert_right(experts, *draw(experts, tokens, top_k))
    assert build(experts).choice(tokens).kernel == route


@pytest.mark.parametrize("name", ["fp8-tensor", "nvfp4", "mxfp4", "mxfp6-e3m2"])
def test_emulating_in_bf16_as_on_a_gpu_passes_token_by_token(name):
    experts = seeded_experts(format_named(name), 4, 256, 128, 0, "cpu")
    layer, inputs = build(experts), draw(experts, 8, 2)
    layer.dtype, layer.w1, layer.w2 = torch.bfloat16, layer.w1.bfloat16(), layer.w2.bfloat16()
    for token in zip(*(tensor.split(1) for tensor in inputs), strict=True):
        rule = experts.format.activations
        errors = [relative_error(layer(*token), other) for other in rounded_references(experts, *token, rule)]
        assert min(errors) <= error_limit(rule)


def test_tokens_without_an_expert_give_zeros(route):
    experts = seeded_experts(format_named("bf16"), 4, 32, 16, 0, "cpu", variant=Variant(biases=True))
    x, weights, ids = draw(experts, 3, 2)
    assert not build(experts)(x, weights, torch.full_like(ids, -1)).any()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 5))
def test_tiles_cover_any_routing(counts, unrouted):
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    rows, weights = torch.randn(len(ids) + unrouted - bool(len(ids)), 4), torch.randn(len(counts), 3, 4)
    out = torch_grouped.tiled_matmul(rows, weights, torch.tensor(counts).cumsum(0).int())
    torch.testing.assert_close(out[: len(ids)], torch.einsum("pk,pnk->pn", rows[: len(ids)], weights[ids]))


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "int8", "nvfp4", "mxfp4"])
def test_a_call_never_reads_a_value_on_the_host(name, monkeypatch):
    """Fake tensors have no values, so whatever would wait for a GPU raises on them."""
    monkeypatch.setattr(torch_grouped, "has_grouped_kernel", lambda *_: False)
    experts = seeded_experts(format_named(name), 2, 128, 128, 0, "cpu", variant=Variant(biases=True))
    layer, arguments = build(experts), draw(experts, 3, 2)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert layer(*map(mode.from_tensor, arguments)).shape == (3, 128)
