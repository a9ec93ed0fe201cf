"""`scope: block` inside a worker: planted routing, right and wrong blocks, and what is counted."""

import re
import sys
from dataclasses import astuple, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from blocks import outcome, small
from hypothesis import given, settings
from hypothesis import strategies as st

from moebench.backends import torch_grouped, transformers_experts, user
from moebench.backends.base import Setting
from moebench.backends.block import TorchBlock
from moebench.runner.kernel import sizing
from moebench.worker.experts import experts_of
from moebench.worker.fresh import FreshTokens
from moebench.worker.inputs import seeded_draws

DOCS, PAGES = Path(__file__).parents[2] / "docs", ("your-kernel.md", "block.md")
DEEPSEEK, QWEN, LATENT = "deepseek-v3", "qwen3.5-35b-a3b", "nemotron-3-super"
OF_TRANSFORMERS = {
    "tiny": "Qwen3MoeSparseMoeBlock",
    QWEN: "Qwen3_5MoeSparseMoeBlock",
    DEEPSEEK: "DeepseekV3MoE",
    LATENT: "NemotronHMoE",
    "gpt-oss-20b": "GptOssMLP",
    "deepseek-v4-flash": "DeepseekV4SparseMoeBlock",
    "minimax-m2.5": "MiniMaxM2SparseMoeBlock",
    "minimax-m3": "MiniMaxM3VLSparseMoeBlock",
}
# As in DeepSeek-V2.
BY_BEST_EXPERT = {"top_k": 3, "expert_groups": 3, "top_groups": 2, "renormalize": False, "shared_intermediate": 32}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def builder(kernel):
    with mock.patch.dict(sys.modules, planted=SimpleNamespace(Kernel=kernel)):
        return user.load("planted:Kernel")


def kernel_with(change=lambda block: block, **config):
    """A user's whole block, in 16 bits throughout, that takes the block to be a little different."""

    class Kernel:
        def __init__(self, experts):
            self.block = change(replace(experts.block, config=replace(experts.block.config, **config)))
            self.routed, self.activate = torch_grouped.GroupedLayer(experts, Setting(1, 1)), experts.activate

        def forward_block(self, x):
            routed = self.routed(self.block.experts_input(x), *self.route(x))
            return self.block.output(x, routed, self.activate)

        def route(self, x):
            return self.block.route(x)

    return Kernel


def without(*names):
    return kernel_with(lambda block: replace(block, **dict.fromkeys(names)))


class WeighsWithTheBias(kernel_with()):
    def route(self, x):
        _, ids = self.block.route(x)
        weights = ((x @ self.block.router.T).sigmoid() + self.block.score_bias).gather(1, ids.long())
        return self.block.config.routed_scale * weights / weights.sum(1, keepdim=True), ids


class RemembersByTheLogits(kernel_with()):
    """Which timed tokens share with the checked ones."""

    def forward_block(self, x):
        key = str((x.double() @ self.block.router.double().T).float().round(decimals=2).tolist())
        return vars(self).setdefault("answers", {}).setdefault(key, super().forward_block(x)).clone()


class KeepsTheFirstSharedExpert(kernel_with()):
    def __init__(self, experts):
        super().__init__(experts)
        type(self).first = getattr(self, "first", self.block.shared_w2)
        self.block = replace(self.block, shared_w2=self.first)


WRONG = {
    "no bias on the scores": (small(DEEPSEEK), without("score_bias")),
    "no bias and no groups either": (small("glm-5"), without("score_bias")),
    "no bias on a softmax's scores": (small("tiny", router_bias="scores"), without("score_bias")),
    "no bias on the logits": (small("gpt-oss-20b"), without("logit_bias")),
    "the bias in the weights": (small(DEEPSEEK), WeighsWithTheBias),
    "no groups": (small(DEEPSEEK), kernel_with(top_groups=4)),
    "groups by their best expert": (small(DEEPSEEK), kernel_with(router_bias="none")),
    "no groups in a softmax router": (small("tiny", **BY_BEST_EXPERT), kernel_with(top_groups=3)),
    "no renormalizing of a sigmoid": (small(DEEPSEEK), kernel_with(renormalize=False)),
    "no renormalizing of a softmax": (small("tiny"), kernel_with(renormalize=False)),
    "renormalizing": (small("olmoe-1b-7b"), kernel_with(renormalize=True)),
    "no scale": (small(DEEPSEEK), kernel_with(routed_scale=1)),
    "a sigmoid for a softmax": (small(QWEN), kernel_with(scoring="sigmoid")),
    "a sigmoid for sqrtsoftplus": (small("deepseek-v4-flash"), kernel_with(scoring="sigmoid")),
    "one expert too few": (small(QWEN), kernel_with(lambda block: replace(block, top_k=2))),
    "no shared expert": (small(DEEPSEEK), without("shared_w1")),
    "no shared expert in FP4": (small(QWEN, format="mxfp4"), without("shared_w1")),
    "no gate on the shared expert": (small(QWEN), without("shared_gate")),
    "no latent norm": (small("kimi-k3"), without("latent_norm")),
    "small routed experts beside a shared one": (
        small("olmoe-1b-7b", shared_intermediate=64, routed_scale=0.01),
        kernel_with(routed_scale=0.0105),
    ),
    "timed calls": (small(DEEPSEEK, tokens=1), RemembersByTheLogits),
    "in a second layer": (small(DEEPSEEK), KeepsTheFirstSharedExpert),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_block_is_wrong(fault):
    spec, kernel = WRONG[fault]
    facts = outcome(builder(kernel), spec)
    assert facts["status"] == "wrong"
    assert facts["reason"].startswith(fault if fault in ("timed calls", "in a second layer") else "relative error")


@pytest.mark.parametrize(
    "spec",
    [
        *map(small, (DEEPSEEK, "kimi-k3", "llama-4-scout")),
        small("tiny", **BY_BEST_EXPERT),
        small("tiny", router_bias="scores", experts=64, top_k=6, tokens=64),
        small(LATENT, format="fp8-block"),
        small(QWEN, format="nvfp4", tokens=1),
        small(QWEN, format="fp16", tokens=0),
    ],
)
def test_a_users_right_block_is_ok(spec):
    facts = outcome(builder(kernel_with()), spec)
    assert (facts["status"], facts["reason"], facts["notes"]) == ("ok", None, [])


def test_a_latent_state_may_reach_the_quantizer_unrounded():
    class Fused(kernel_with()):
        def forward_block(self, x):
            return super().forward_block(x.float())

    assert outcome(builder(Fused), small(LATENT, format="mxfp4"))["status"] == "ok"


def test_the_documented_block_is_ok():
    function, kernel = (re.search("```python\n(.*?)```", (DOCS / page).read_text(), re.S)[1] for page in PAGES)
    exec(function + kernel, names := {})
    assert outcome(builder(names["Kernel"]), small(QWEN, ep=2))["status"] == "ok"


def test_a_class_for_blocks_alone_skips_the_experts():
    facts = outcome(builder(kernel_with()), replace(small("tiny"), scope="experts"))
    assert (facts["status"], facts["reason"]) == ("skipped", "Kernel has only forward_block, which needs scope: block")


def test_a_timed_block_never_waits_for_the_device():
    """Tensors on the meta device have no values to wait for."""
    for preset in (DEEPSEEK, QWEN, "kimi-k3", "gpt-oss-20b"):
        spec = small(preset, ep=2)
        experts = experts_of(spec, "cpu")
        routed = mock.Mock(side_effect=lambda x, weights, ids: x, arguments=lambda draw: astuple(draw)[:3])
        layer = TorchBlock(routed, experts.block.map(lambda own: own.to("meta")), experts.activation, spec.experts)
        assert layer(torch.empty(3, spec.width, dtype=torch.bfloat16, device="meta")).shape == (3, spec.width)


def test_a_kernel_for_the_experts_alone_gets_a_block_of_torch_calls():
    facts = outcome(torch_grouped.load(None), small(DEEPSEEK, experts=6, ep=2))
    assert (facts["status"], facts["notes"]) == ("ok", ["all but the routed experts is plain torch calls"])


@pytest.mark.parametrize(
    ("spec", "module"),
    [
        *((small(preset), module) for preset, module in OF_TRANSFORMERS.items()),
        (small(QWEN, renormalize=False), "Qwen2MoeSparseMoeBlock"),
        (small("tiny", **BY_BEST_EXPERT), "DeepseekV2Moe"),
    ],
)
def test_transformers_runs_its_own_block(spec, module):
    facts = outcome(transformers_experts.load(None), spec)
    assert (facts["status"], facts["notes"]) == ("ok", [f"the block is {module}"])


@pytest.mark.parametrize(("spec", "cause"), [(small("kimi-k3"), "no module"), (small("tiny", ep=2), "ep")])
def test_transformers_skips_a_block_that_it_lacks(spec, cause):
    facts = outcome(transformers_experts.load(None), spec)
    assert facts["status"] == "skipped"
    assert cause in facts["reason"]


@settings(max_examples=25)
@given(
    st.sampled_from(
        [*map(small, OF_TRANSFORMERS), small("tiny", **BY_BEST_EXPERT), small("tiny", router_bias="scores")]
    ),
    st.sampled_from(["uniform", "balanced", "zipf-1.2", "last"]),
    st.integers(0, 99),
)
def test_no_rounding_and_no_new_tokens_change_the_planted_choices(spec, routing, seed):
    spec = replace(spec, routing=routing, seed=seed, tokens=300)
    block = experts_of(spec, "cpu").block
    draws, wanted = seeded_draws(spec, "cpu", block=block), seeded_draws(spec, "cpu").global_ids.sort().values
    chosen = draws.global_ids.sort().values
    groups = (wanted // (spec.experts // spec.expert_groups)).diff().count_nonzero(-1) + 1
    allowed = groups <= spec.top_groups
    assert allowed.any()
    assert torch.equal(chosen[allowed], wanted[allowed])

    buffers = [(x, torch.arange(spec.tokens)) for x in draws.x.clone()]
    FreshTokens(draws, buffers, of_block=True).renew()
    fresh = torch.stack([x[order.argsort()] for x, order in buffers])
    assert (fresh - draws.x).norm() > 0.5 * draws.x.norm()
    torch.testing.assert_close(block.route(fresh.double())[0].float(), draws.topk_weights)
    for x in (draws.x, fresh):  # whose logits are rounded to 16 bits
        assert torch.equal(block.route(x)[1].sort().values, chosen)


def test_each_launch_of_a_block_is_a_stage_of_its_own():
    profile = [{"do": "profile", "step": step} for step in ("start", "run", "stop")]
    facts = outcome(torch_grouped.load(None), small(QWEN), ("capture", *profile))
    assert facts["stages_us"] == {launch["name"]: launch["time_us"] for launch in facts["launches"]}
    assert {"aten::topk", "aten::linear"} <= set(facts["stage_order"])


def test_bytes_operations_and_memory_count_the_whole_block():
    spec = small(LATENT, routing="last", shared_gate=True)
    facts = outcome(torch_grouped.load(None), spec, ())
    expert, around = 2 * 128 * 128, 192 * (6 + 2 * 64 + 1 + 2 * 128)  # the router, shared expert, gate, projections
    assert facts["flops"] == 2 * 5 * (3 * expert + around)
    assert facts["bytes_moved"] == 2 * (3 * expert + around + 2 * 5 * 192) + 4 * 6
    assert sizing.layer_bytes(spec) == 2 * (6 * expert + around)


def test_a_class_that_cannot_be_called_is_told_which_method_it_needs():
    facts = outcome(builder(type("Kernel", (), {"__init__": lambda self, experts: None})), small("tiny"))
    assert "Kernel needs a method __call__(x, topk_weights, topk_ids)" in facts["reason"]
