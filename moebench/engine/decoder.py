"""Prefill and the decoding step, as functions of buffers that never move.

Each slot's text, length and sampling settings live on the device, and a step advances them there. So a step needs
nothing from the host, can be captured whole, drafting included, and can be queued before the last one has ended.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moebench.engine.drafters import Drafter, Verified
from moebench.engine.model import TABLE_ROWS, Model, Parts
from moebench.engine.ops import Rows
from moebench.worker.replay import Calls, Replay

# A prompt is padded to the next of these and replayed. Longer ones keep the GPU busy while the host launches.
PROMPT_SIZES = (*range(16, 128, 16), *range(128, 513, 64))
# Waits, and gives each request's new tokens: none if its logits were not finite.
Pending = Callable[[], list[list[int]]]


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    tokens: int
    acceptance: float | None = None  # a synthetic acceptance length, in place of verification's verdict


def capacity_for(context: int, drafts: int) -> int:
    """The last step verifies drafts past the end of the context, and then drafts again."""
    return -(-(context + 2 * drafts + 2) // 16) * 16


class Decoder:
    def __init__(self, model: Model, parts: Parts, context: int, speculation: Speculation | None) -> None:
        self.model, self.slots, self.context = model, parts.slots, context
        self.drafts = speculation.tokens if speculation else 0
        self._ops, self._speculation, self._device = parts.ops, speculation, parts.weights.device
        self.is_asynchronous = self._device == "cuda"

        zeros = partial(torch.zeros, dtype=torch.int64, device=self._device)
        self.text = zeros(parts.slots, parts.capacity)  # a slot's drafts follow its newest token
        self.newest = zeros(parts.slots)  # the position of that token, which the model has not yet run over
        self._seeds, self._starts, self._steps = (zeros(parts.slots) for _ in range(3))
        self._temperatures = zeros(parts.slots, dtype=torch.float32)
        self._arriving, self._active = zeros(1), zeros(parts.slots)
        self._listed: list[int] = []
        self._counting = torch.arange(parts.capacity, device=self._device)
        self._prompt_graphs: dict[int, Replay] = {}
        self._step_graphs: dict[int, Replay] = {}
        self._schedule = None
        if speculation and speculation.acceptance:  # the numbers of drafts with that mean and the least variance
            sums = (torch.arange(parts.capacity + 1, dtype=torch.float64) * (speculation.acceptance - 1)).round()
            self._schedule = sums.diff().long().to(self._device)

    def prepare(self, capture: Callable[[Calls], Replay] | None) -> None:
        """Runs every shape once, which compiles its kernels, and captures it."""
        sizes = [size for size in PROMPT_SIZES if size <= self.context] if capture else []
        work = [(self._prompt_graphs, size, partial(self._prefill, size)) for size in reversed(sizes)]
        work += [
            (self._step_graphs, size, partial(self._step, size)) for size in range(self.slots if capture else 1, 0, -1)
        ]
        self._list(range(self.slots))
        for graphs, size, calls in work:
            for state in (self.newest, self._steps):
                state.zero_()
            calls()
            if capture:
                graphs[size] = capture(calls)

    def begin(self, slot: int, prompt: Sequence[int], temperature: float, seed: int) -> Pending:
        self.text[slot, : len(prompt)].copy_(torch.tensor(prompt))
        start = zlib.crc32(repr(prompt[-64:]).encode()) % TABLE_ROWS
        settings = (self.newest, len(prompt) - 1), (self._seeds, seed % 2**32), (self._temperatures, temperature)
        for state, value in (*settings, (self._starts, start), (self._steps, 0)):
            state[slot].fill_(value)
        self._arriving.fill_(slot)
        size = min((size for size in self._prompt_graphs if size >= len(prompt)), default=len(prompt))
        return self._launch(self._prompt_graphs.get(size) or Replay(partial(self._prefill, size)))

    def step(self, slots: Sequence[int]) -> Pending:
        self._list(slots)
        return self._launch(self._step_graphs.get(len(slots)) or Replay(partial(self._step, len(slots))))

    def _list(self, slots: Sequence[int]) -> None:
        if list(slots) != self._listed:
            self._listed = list(slots)
            self._active[: len(slots)].copy_(torch.tensor(self._listed))

    def _launch(self, replay: Replay) -> Pending:
        replay.run()
        result = replay.outputs[0].to("cpu", non_blocking=True, copy=True)  # pinned, and queued behind the work
        copied = torch.cuda.current_stream().record_event() if self._device == "cuda" else None

        def wait() -> list[list[int]]:
            if copied is not None:
                copied.synchronize()
            return [tokens[:count] for count, *tokens in result.tolist()]

        return wait

    def _prefill(self, size: int) -> list[Tensor]:
        slots = self._arriving
        newest = self.newest[slots, None]
        rows = Rows(slots, torch.minimum(self._counting[None, :size], newest), self._starts[slots])
        states, tapped = self._run(self.text[slots[:, None], rows.positions], rows)
        scores, chosen = self._sample(states[-1:], rows.at(newest))
        accepted = torch.zeros_like(newest)
        self._extend(rows.at(newest), chosen, accepted)
        self._draft(rows, True, states, tapped, accepted + (size - 1))
        return [_result(scores, chosen, accepted)]

    def _step(self, requests: int) -> list[Tensor]:
        slots = self._active[:requests]
        rows = Rows(slots, self.newest[slots, None] + self._counting[: self.drafts + 1], self._starts[slots])
        tokens = self.text[slots[:, None], rows.positions]
        states, tapped = self._run(tokens, rows)
        scores, chosen = self._sample(states, rows)
        accepted, chosen = self._verify(slots, tokens[:, 1:], chosen)
        self._extend(rows, chosen, accepted)
        self._draft(rows, False, states, tapped, accepted)
        return [_result(scores, chosen, accepted)]

    def _run(self, tokens: Tensor, rows: Rows) -> tuple[Tensor, list[Tensor]]:
        taps = self._speculation.drafter.taps if self._speculation else ()
        return self.model.stack(self.model.embed(tokens), rows, taps)

    def _sample(self, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        settings = self._temperatures[rows.slots], self._seeds[rows.slots]
        return self._ops.sample(self.model.logits(states), *settings, rows.positions)

    def _verify(self, slots: Tensor, drafts: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The number of accepted drafts, [B, 1], and the tokens that follow each row.

        For a greedy drafter, keeping a draft when the target's own sample equals it is rejection sampling: it is kept
        with its probability under the target, and otherwise replaced by a sample of the other tokens.
        """
        if not self.drafts:
            return torch.zeros_like(chosen), chosen
        if self._schedule is None:
            return (drafts == chosen[:, :-1]).cumprod(1).sum(1, keepdim=True), chosen
        steps = self._steps[slots]
        self._steps[slots] = steps + 1
        accepted = self._schedule[steps, None]
        kept = torch.where(self._counting[: self.drafts] < accepted, drafts, chosen[:, :-1])
        return accepted, torch.cat([kept, chosen[:, -1:]], 1)

    def _extend(self, rows: Rows, chosen: Tensor, accepted: Tensor) -> None:
        """What follows a rejected draft is written too, past the newest token, where nothing reads it."""
        following = rows.positions + 1
        self.text[rows.slots[:, None], following] = chosen
        self.newest[rows.slots] = following[:, 0] + accepted[:, 0]

    def _draft(self, rows: Rows, is_prompt: bool, states: Tensor, tapped: list[Tensor], last: Tensor) -> None:
        if self._speculation:
            newest = self.newest[rows.slots, None]
            seen = Verified(rows, is_prompt, states, tapped, last, self.text[rows.slots], newest)
            places = newest + self._counting[1 : self.drafts + 1]
            self.text[rows.slots[:, None], places] = self._speculation.drafter.draft(seen, self.drafts)


def _result(scores: Tensor, chosen: Tensor, accepted: Tensor) -> Tensor:
    """Each request's number of new tokens, followed by the candidates for them."""
    return torch.cat([(accepted + 1) * (scores.abs().amax(1, keepdim=True) < torch.inf), chosen], 1)
