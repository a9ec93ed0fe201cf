"""One case inside a worker, without the process around it."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moebench.backends import torch_grouped
from moebench.formats.facts import NAMES
from moebench.specs import TrialSpec
from moebench.worker import check
from moebench.worker.check import Checker, WrongResult
from moebench.worker.group import LoadedWeights
from moebench.worker.inputs import fingerprint, routed_load, seeded_draws
from moebench.worker.launches import summarize
from moebench.worker.poison import PoisonedMemory
from moebench.worker.routing import route
from moebench.worker.timing import Clock
from moebench.worker.trial import Trial

SPEC = TrialSpec(hidden=384, intermediate=128, experts=4, top_k=2, format="bf16", tokens=3, draws=4)


def group_of(spec):
    return LoadedWeights(torch_grouped.load(None), spec, 2, "cpu", lambda phase: None, second_layer=True)


def routed(routing, tokens, experts, top_k, seed=0):
    return route(routing, 3, tokens, experts, top_k, torch.Generator().manual_seed(seed))


@given(
    st.sampled_from(["uniform", "balanced", "zipf-1.2", "zipf-9", "last"]),
    st.integers(0, 40),
    st.integers(1, 20),
    st.integers(1, 20),
)
def test_ids_are_seeded_in_range_and_distinct(routing, tokens, experts, top_k):
    top_k = min(top_k, experts)
    ids = routed(routing, tokens, experts, top_k)
    assert (ids.shape, ids.dtype) == ((3, tokens, top_k), torch.int32)
    assert torch.equal(ids, routed(routing, tokens, experts, top_k))
    assert all(len(set(row)) == top_k and set(row) <= set(range(experts)) for row in ids.flatten(0, 1).tolist())


def test_each_routing_has_its_load():
    def loads(routing):
        return routed(routing, 20_000, 16, 1)[0].flatten().bincount(minlength=16).sort(descending=True).values / 20_000

    assert loads("balanced").unique().tolist() == [1 / 16]
    assert loads("uniform").tolist() == pytest.approx([1 / 16] * 16, abs=0.006)
    zipf = torch.arange(1, 17.0) ** -1.2
    assert loads("zipf-1.2").tolist() == pytest.approx((zipf / zipf.sum()).tolist(), abs=0.01)


def test_only_local_experts_count_as_work():
    draws = seeded_draws(replace(SPEC, ep=4, routing="balanced", tokens=16), "cpu")
    assert routed_load(draws, 4) == (4, 8)
    assert torch.equal(draws.topk_ids < 0, draws.global_ids >= 4)


def test_a_kernels_default_dtype_does_not_change_the_inputs():
    def inputs():
        spec = replace(SPEC, format="nvfp4", routing="zipf-1.2")
        return fingerprint([*seeded_draws(spec, "cpu").tensors(), *group_of(spec).tensors])

    usual = inputs()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert inputs() == usual
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "changes",
    [
        *({"format": name, "tokens": 1, "draws": 8} for name in (*NAMES, "fp8-tensor-dynamic")),
        {"variant": "gpt-oss"},
        {"variant": "llama4", "top_k": 1},
        {"padding": 1.0},
    ],
    ids=str,
)
def test_a_right_kernel_passes_every_step(changes):
    spec = replace(SPEC, **changes)
    trial = Trial(group_of(spec), spec, Clock(), 0)
    trial.first_call()
    trial.check_eagerly(None)
    trial.capture()
    assert trial.sample() > 0
    trial.check_untimed()
    trial.check_again()
    assert trial.tally()["checked_calls"] == 4 * spec.draws


def test_a_finished_case_frees_its_memory_without_a_collection():
    trial = Trial(group_of(SPEC), SPEC, Clock(), 0)
    trial.first_call()
    trial.rehearse(None)
    trial.capture()
    gc.disable()
    try:
        alive = weakref.ref(trial)
        del trial
        assert alive() is None
    finally:
        gc.enable()


def test_later_processes_check_against_the_sketch_and_fall_back_when_in_doubt(tmp_path, monkeypatch):
    experts, draws, references = group_of(SPEC).experts, seeded_draws(SPEC, "cpu"), []
    real = check.block_reference
    monkeypatch.setattr(check, "block_reference", lambda *arguments: references.append(1) or real(*arguments))
    first, later = Checker(experts, draws, None), Checker(experts, draws, None)
    first.share(tmp_path, "inputs")
    later.share(tmp_path, "inputs")
    right = first.expected.bfloat16()

    later.check(list(right))
    assert (len(references), later.largest_error) == (1, None)

    right[2, 1, 100] += 0.2 * right[2].float().norm(dim=1).max()
    with pytest.raises(WrongResult, match=r"tokens 1 of 3, in 1 of 4 calls; columns 100 of 384"):
        later.check(list(right))
    assert len(references) == 2


@pytest.mark.parametrize(
    ("order", "measured"),
    [(("base", "pr"), {"base"}), (("third", "pr", "base"), {"third", "pr", "base"}), (("base", "base"), {"base"})],
)
def test_a_side_leaves_out_its_error_only_if_the_base_has_measured_it(tmp_path, order, measured):
    experts, draws, errors = group_of(SPEC).experts, seeded_draws(SPEC, "cpu"), {}
    outputs = list(Checker(experts, draws, None).expected.bfloat16())
    for side in order:
        checker = Checker(experts, draws, None)
        checker.share(tmp_path, "inputs", "same bits", is_base=side == "base")
        checker.check(outputs)
        errors[side] = checker.largest_error
    assert {side for side, error in errors.items() if error} == measured


def test_fresh_memory_is_nan_during_the_check():
    x = torch.zeros(5, 3, dtype=torch.bfloat16)
    with PoisonedMemory():
        fresh = [torch.empty(7), torch.empty_like(x.T), x.new_empty(()), torch.empty(4, dtype=torch.float8_e4m3fn)]
        zeros = torch.zeros(3)
    assert all(tensor.float().isnan().all() for tensor in fresh)
    assert not zeros.any()


def test_overlapping_launches_add_up_to_the_call():
    spans = [(0, 10_000, "up"), (1_000, 14_000, "down"), (20_000, 30_000, "up"), (21_000, 36_000, "down")]
    assert summarize(spans, 2, skip_nested=False) == [
        {"name": "up", "count": 1, "time_us": 10},
        {"name": "down", "count": 1, "time_us": 5},
    ]
