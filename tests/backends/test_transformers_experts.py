from importlib.util import find_spec

import pytest
from formats.draws import VARIANTS, draw, relative_error

from moebench.backends import locate, transformers_experts
from moebench.backends.base import Draw, Setting
from moebench.formats.facts import error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import FORMULAS, variant_named
from moebench.worker.reference import reference


@pytest.fixture
def build(need):
    need(find_spec("transformers"), "transformers")
    assert locate("transformers")[0].module == transformers_experts.__name__
    return lambda experts, ep=1: transformers_experts.load(None)(experts.clone(), Setting(2, 16, ep=ep))


@pytest.mark.parametrize("variant", ["plain", "gpt-oss"])
@pytest.mark.parametrize(("name", "hidden", "kernel"), [("bf16", 64, "grouped_mm"), ("fp16", 61, "batched_mm")])
@pytest.mark.parametrize(("tokens", "ep"), [(9, 1), (9, 2), (0, 1)])
def test_it_matches_the_reference(build, variant, name, hidden, kernel, tokens, ep):
    experts = seeded_experts(format_named(name), 4, hidden, 32, 0, "cpu", **VARIANTS[variant])
    x, weights, ids = draw(experts, tokens, 2)
    ids[::2, 1] = ids[3:4] = -1
    layer = build(experts, ep)
    out = layer(*layer.arguments(Draw(x, weights, ids, ids)))
    assert (out.shape, out.dtype, out.requires_grad) == (x.shape, x.dtype, False)
    assert relative_error(out, reference(experts, x, weights, ids, None)) <= error_limit(None)
    assert layer.choice(tokens).kernel == kernel


@pytest.mark.parametrize("name", FORMULAS)
def test_each_activation_is_the_one_that_transformers_computes(build, name):
    """With constants that are not the library's defaults."""
    variant = variant_named(name, {"swiglu_limit": 2.0, "swiglu_alpha": 1.2, "situ_beta": 3.0, "situ_linear_beta": 5.0})
    experts = seeded_experts(format_named("fp16"), 4, 64, 32, 0, "cpu", variant)
    x, weights, ids = draw(experts, 9, 2)
    layer = build(experts)
    out = layer(*layer.arguments(Draw(x, weights, ids, ids)))
    assert relative_error(out, reference(experts, x, weights, ids, None)) < 0.002


@pytest.mark.parametrize(
    ("name", "variant", "reason"), [("int8", "plain", "not int8"), ("bf16", "llama4", "input-side")]
)
def test_it_skips_what_it_cannot_run(build, name, variant, reason):
    with pytest.raises(NotImplementedError, match=reason):
        build(seeded_experts(format_named(name), 2, 32, 32, 0, "cpu", **VARIANTS[variant]))


def test_it_is_skipped_when_not_installed(monkeypatch):
    monkeypatch.setattr(transformers_experts, "find_spec", lambda name: None)
    with pytest.raises(NotImplementedError, match="not installed"):
        transformers_experts.load(None)
