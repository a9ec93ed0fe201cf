import pytest
import torch
from engine.models import PROMPTS, VOCABULARY, answered, exact_decoder, parts_of
from scipy.stats import chisquare

from moebench.engine import load
from moebench.engine.drafters import Ngram, Verified
from moebench.engine.ops import Ops
from moebench.engine.scheduler import Request, Scheduler

METHODS = ("eagle3", "mtp", "draft", "ngram")


@pytest.fixture(scope="module")
def plain(zoo):
    return {heat: answered(exact_decoder(zoo["qwen3_moe"][0], batch=1), heat) for heat in (0.0, 1.0)}


@pytest.mark.parametrize("method", METHODS)
def test_speculation_changes_no_token(zoo, plain, method):
    """Sampling draws its noise by seed and position, so even a sampled reply is the plain one."""
    folder, accepted = zoo["qwen3_moe"][0], 0
    for temperature, expected in plain.items():
        speculative = answered(exact_decoder(folder, **zoo.speculation(method)), temperature)
        assert [request.reply for request in speculative] == [request.reply for request in expected]
        accepted += sum(request.accepted for request in speculative)
    assert 0 < accepted < 30  # of 54 tokens, so drafts were both kept and rejected


def test_a_model_accepts_all_of_its_own_drafts(zoo, monkeypatch):
    folder = zoo["qwen3_moe"][0]
    monkeypatch.setattr(load, "_weights", lambda *_, **__: parts_of(folder).weights)  # in float32, as the target's are
    decoder = exact_decoder(folder, speculate="draft", draft_model=folder)
    assert answered(decoder, prompts=PROMPTS[:1], tokens=21)[0].accepted == 15


@pytest.mark.parametrize("head", ["specforge", "speculators", "mtp"])
def test_a_head_drafts_as_one_without_a_cache(zoo, head):
    """Synthetic acceptance makes the steps keep from none to all of their drafts."""
    folder, oracle = zoo.mtp if head == "mtp" else zoo.eagle3(head == "speculators")
    for acceptance in (1.5, 3.5):
        options = {"speculate": "mtp" if head == "mtp" else "eagle3", "draft_model": folder, "acceptance": acceptance}
        decoder = exact_decoder(zoo["qwen3_moe"][0], **options)
        for slot in (0, 1):
            decoder.begin(slot, PROMPTS[2 * slot], 1.0, slot)()
        for _ in range(4):
            for text, newest in zip(decoder.text.tolist(), decoder.newest.tolist(), strict=True):
                assert text[newest + 1 : newest + 4] == oracle(text[: newest + 1], 3)
            decoder.step([0, 1])()


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),  # the longest match, not the latest
        ([1, 5, 6, 7, 1, 8, 9, 4, 1], [8, 9, 4]),  # the latest of equals
        ([3, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], [3, 3, 3]),
    ],
)
def test_ngram_continues_the_best_match(text, drafts):
    stale = torch.tensor([text + text])  # what lies past the newest token must not count
    seen = Verified(None, False, None, [], None, stale, torch.tensor([[len(text) - 1]]))
    assert Ngram().draft(seen, 3).tolist() == [drafts]


def test_synthetic_acceptance_has_its_length(zoo):
    decoder = exact_decoder(zoo["qwen3_moe"][0], speculate="ngram", acceptance=2.4)
    decoder.begin(0, [5], 0.0, 0)()
    lengths = [len(decoder.step([0])()[0]) for _ in range(10)]
    assert (sum(lengths), set(lengths)) == (24, {2, 3})


def fit(tokens, probabilities):
    """The p-value of a chi-squared test, with rare outcomes pooled."""
    counts, expected = tokens.bincount(minlength=len(probabilities)), len(tokens) * probabilities.double()
    common = expected >= 5
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    return chisquare(counts, expected * len(tokens) / expected.sum()).pvalue


def test_at_temperature_1_verification_gives_the_targets_distribution(zoo):
    """Two tokens after a fixed one, drafted by the target itself, so that a bias towards drafts would be largest."""
    (folder, oracle), samples, text = zoo["qwen3_moe"], 2000, PROMPTS[0]
    decoder = exact_decoder(folder, batch=samples, speculate="draft", draft_model=folder, draft_tokens=2)
    first = decoder.begin(0, text, 0.0, 0)()[0]
    # A prefill for each sample would take most of the time, so all slots get a copy of one.
    stacks = decoder.model.stack, decoder._speculation.drafter._model.stack
    caches = [attention._cache for stack in stacks for _, attention, _, _ in stack._layers]
    for state in (decoder.text, decoder.newest, *(part for cache in caches for part in (cache.keys, cache.values))):
        state[1:] = state[0]
    decoder._temperatures.fill_(1.0)
    decoder._seeds.copy_(torch.arange(samples))
    kept = torch.tensor([len(tokens) - 1 for tokens in decoder.step(range(samples))()])
    decoder.step(range(samples))()

    endings = torch.tensor([[*text, *first, token] for token in range(VOCABULARY)])
    second, third = oracle(endings).logits[:, -2:].softmax(2).unbind(1)
    pairs = decoder.text[:, len(text) + 1] * VOCABULARY + decoder.text[:, len(text) + 2]
    assert set(kept.tolist()) == {0, 1, 2}
    assert fit(pairs, (second[0, :, None] * third).flatten()) > 0.01
    assert fit(pairs, (second[0, :, None] * (third**1.3 / (third**1.3).sum(1, True))).flatten()) < 1e-4  # it has power


def test_the_noise_of_one_seed_is_fresh_at_each_position():
    logits = torch.linspace(0, 12, 16)
    positions = torch.arange(20_000)[None]
    tokens = Ops().sample(logits.expand(20_000, -1), torch.tensor([2.0]), torch.tensor([7]), positions)[1][0]
    each = (logits / 2).softmax(0)
    assert fit(tokens[::2] * 16 + tokens[1::2], torch.outer(each, each).flatten()) > 0.01


def test_a_stop_token_ends_the_reply_within_a_step(zoo):
    folder = zoo["qwen3_moe"][0]
    scheduler = Scheduler(exact_decoder(folder, speculate="draft", draft_model=folder))
    (reply,) = scheduler.complete(Request(PROMPTS[0], 8))
    stopped = Request(PROMPTS[0], 8, stop_tokens={reply[2]})
    assert (scheduler.complete(stopped), stopped.finish) == ([reply[: reply.index(reply[2]) + 1]], "stop")
