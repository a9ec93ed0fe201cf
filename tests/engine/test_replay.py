"""The path that a GPU takes, on a CPU: padded prompts, steps that are recorded once, and a step queued ahead."""

from functools import partial

import pytest
import torch
from engine.models import CONTEXT, PROMPTS, answered, exact_decoder, parts_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moebench.backends.torch_grouped import GroupedLayer
from moebench.engine.experts import CheckedBuilder
from moebench.engine.ops import Ops
from moebench.engine.scheduler import Request, Scheduler
from moebench.worker.check import WrongResult
from moebench.worker.replay import Replay

aten = torch.ops.aten


class Recorded(Replay, TorchDispatchMode):
    """Like a CUDA graph: Python runs once, and a replay repeats its operators on the very same tensors."""

    def __init__(self, calls):
        TorchDispatchMode.__init__(self)
        self._operations = []
        with self:
            self.outputs = calls()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first call imports it

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator in (aten.index.Tensor, aten.index_put_.default):
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if waits or operator is aten.lift_fresh.default:
            raise RuntimeError(f"{operator} needs the host")
        call = partial(operator, *arguments, **options or {})
        result = call()
        if not operator.is_view:
            self._operations.append((call, tree_leaves(result)))
        return result

    def run(self):
        for call, places in self._operations:
            for place, value in zip(places, tree_leaves(call()), strict=True):
                place.copy_(value)


class WholeCache(Ops):
    def reach(self, rows, cache):
        return cache.keys.shape[2]


def as_on_a_gpu(folder, **options):
    decoder = exact_decoder(folder, WholeCache(), **options)
    decoder.prepare(Recorded)
    decoder.is_asynchronous = True
    decoder._prefill = decoder._step = None  # so that only replays can answer
    return decoder


@pytest.mark.parametrize(
    ("method", "acceptance"), [(None, None), ("eagle3", 2.5), *((name, None) for name in ("mtp", "draft", "ngram"))]
)
def test_replays_give_the_eager_replies(zoo, method, acceptance):
    folder, options = zoo["qwen3_moe"][0], zoo.speculation(method) | {"acceptance": acceptance}
    prompts = [(PROMPTS[2] * 4)[:40], PROMPTS[1], PROMPTS[0] * 3]  # one for each size. The first fills the context
    eager, replayed = (
        [(request.reply, request.accepted) for request in answered(make(folder, **options), 1.0, prompts, CONTEXT - 40)]
        for make in (exact_decoder, as_on_a_gpu)
    )
    assert replayed == eager


def test_the_recorder_refuses_a_wait(zoo):
    with pytest.raises(RuntimeError, match="needs the host"):
        exact_decoder(zoo["qwen3_moe"][0]).prepare(Recorded)


def test_a_step_is_queued_ahead_but_never_in_vain(zoo):
    decoder, events = as_on_a_gpu(zoo["qwen3_moe"][0]), []
    step = decoder.step
    decoder.step = lambda slots: events.append("step") or step(slots)
    Scheduler(decoder).complete(Request(PROMPTS[0], 4, deliver=lambda tokens, finish: events.append("token")))
    assert events == ["token", "step", "step", "token", "step", "token", "token"]


def test_an_abandoned_request_leaves_its_slot_clean(zoo):
    folder = zoo["qwen3_moe"][0]
    left, following = Request(PROMPTS[2], 30), Request(PROMPTS[0], 8)
    left.deliver = lambda tokens, finish: setattr(left, "abandoned", len(left.reply) > 2)
    Scheduler(as_on_a_gpu(folder, batch=1)).complete(left, following)
    assert (left.finish, len(left.reply)) == ("abort", 4)
    assert [following.reply] == Scheduler(exact_decoder(folder)).complete(Request(PROMPTS[0], 8))


def test_a_kernel_that_is_only_wrong_in_a_replay_is_caught(zoo):
    class ReadsIdsOnTheHost(GroupedLayer):
        def __call__(self, x, weights, ids):
            fixed = torch.stack([torch.full((), id, dtype=ids.dtype) for row in ids.tolist() for id in row])
            return super().__call__(x, weights, fixed.view_as(ids))

    parts = parts_of(zoo["qwen3_moe"][0])
    arguments = parts.weights.experts(parts.architecture, "model", 0), parts.architecture
    CheckedBuilder(ReadsIdsOnTheHost, 4, [4], None)(*arguments)
    CheckedBuilder(GroupedLayer, 4, [4], Recorded)(*arguments)
    with pytest.raises(WrongResult, match="at tokens=4"):
        CheckedBuilder(ReadsIdsOnTheHost, 4, [4], Recorded)(*arguments)
