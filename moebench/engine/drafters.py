"""Four ways to guess the next tokens. All draft greedily, in fixed shapes, and without reading a value on the host."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from moebench.engine.architecture import Eagle3Architecture
from moebench.engine.model import Attention, Dense, Model, Norm, Parts, Stack, rotary_turns
from moebench.engine.ops import Rows
from moebench.errors import InputError

LONGEST_NGRAM = 5


@dataclass(frozen=True)
class Verified:
    """What the target has just run over: a prompt, or a token and its drafts."""

    rows: Rows
    is_prompt: bool
    states: Tensor  # [N, H], after the last norm
    tapped: list[Tensor]
    last: Tensor  # [B, 1]: the row that gave the newest token; later rows were rejected
    text: Tensor  # [B, capacity], up to and with the newest token
    newest: Tensor  # [B, 1]: its position


class Drafter(ABC):
    taps: tuple[int, ...] = ()

    @abstractmethod
    def draft(self, seen: Verified, count: int) -> Tensor:
        """[B, count]: the tokens after the newest."""


class Ngram(Drafter):
    """Continues the latest of the longest earlier matches of the text's end. Without one, it repeats the last token."""

    def draft(self, seen: Verified, count: int) -> Tensor:
        text, newest = seen.text, seen.newest
        # For each position, the tokens that end there.
        windows = pad(text, (LONGEST_NGRAM - 1, 0), value=-1).unfold(1, LONGEST_NGRAM, 1)
        ending = windows.gather(1, newest[..., None].expand(-1, 1, LONGEST_NGRAM))
        matched = (windows == ending).flip(2).cumprod(2).sum(2)
        ends = torch.arange(text.shape[1], device=text.device)
        source = ((matched * len(ends) + ends) * (ends < newest)).argmax(1, keepdim=True)
        # A continuation that reaches the end of the text starts again.
        return text.gather(1, source + 1 + torch.arange(count, device=text.device) % (newest - source))


class DraftModel(Drafter):
    def __init__(self, model: Model, target: Model) -> None:
        own, wanted = model.architecture.vocabulary, target.architecture.vocabulary
        if own != wanted:
            raise InputError(f"the draft model has {own:,} tokens and the model {wanted:,}. Give one of its family.")
        self._model = model

    def draft(self, seen: Verified, count: int) -> Tensor:
        model, rows = self._model, seen.rows
        if seen.is_prompt:
            model.stack(model.embed(seen.text.gather(1, rows.positions)), rows)
        # The token before the newest is missing from the cache if it was the last draft, and all were accepted.
        positions = torch.cat([seen.newest - 1, seen.newest], 1)
        tokens, drafts = seen.text.gather(1, positions), []
        for _ in range(count):
            states = model.stack(model.embed(tokens), rows.at(positions))[0].unflatten(0, positions.shape)
            tokens, positions = model.logits(states[:, -1]).argmax(1, keepdim=True), positions[:, -1:] + 1
            drafts.append(tokens)
        return torch.cat(drafts, 1)


class Head(Drafter):
    """Its row at position p joins a state at p with the token at p + 1, and predicts the token at p + 2.

    The first pass rewrites the verified positions from the target's real states. Later passes feed on its own.
    """

    @abstractmethod
    def from_target(self, seen: Verified) -> Tensor: ...

    @abstractmethod
    def advance(self, tokens: Tensor, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The states to take logits from, and those to feed back."""

    @abstractmethod
    def choose(self, states: Tensor) -> Tensor: ...

    def draft(self, seen: Verified, count: int) -> Tensor:
        rows = seen.rows
        requests, tokens = rows.positions.shape
        last = seen.last[:, 0] + torch.arange(0, requests * tokens, tokens, device=seen.last.device)
        both = self.advance(seen.text.gather(1, rows.positions + 1), self.from_target(seen), rows)
        final, carried = (states.index_select(0, last) for states in both)
        drafts = [self.choose(final)]
        for step in range(count - 1):
            final, carried = self.advance(drafts[-1], carried, rows.at(seen.newest + step))
            drafts.append(self.choose(final))
        return torch.stack(drafts, 1)


class Eagle3(Head):
    def __init__(self, parts: Parts, shape: Eagle3Architecture, target: Model) -> None:
        weights, hidden, width = parts.weights, shape.layer.hidden, len(shape.taps) * shape.layer.hidden
        self._shape, self.taps, self._embed = shape, shape.taps, target.embed
        if weights.has("embed_tokens.weight"):
            table = weights.linear("embed_tokens", shape.layer.vocabulary, hidden)
            self._embed = lambda tokens: table.index_select(0, tokens.flatten())
        self._joined_norm = Norm(parts, "input_norm", width) if shape.norm_before_fc else None
        self._tap_norms = [Norm(parts, f"fc_norm.{index}") for index in range(len(shape.taps)) if shape.fc_norm]
        self._fc = weights.linear("fc", hidden, width)
        layer = weights.first_of("midlayer.hidden_norm", "layers.0.hidden_norm").removesuffix(".hidden_norm")
        self._token_norm, self._state_norm, self._second_norm = (
            Norm(parts, f"{layer}.{name}") for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._attention = Attention(parts, f"{layer}.self_attn", 2 * hidden, rotary_turns(parts))
        self._feed, self._norm = Dense(parts, layer), Norm(parts, "norm")
        self._head = weights.linear("lm_head", shape.draft_vocabulary, hidden)
        self._target_ids = torch.arange(shape.draft_vocabulary, device=weights.device)
        if shape.draft_vocabulary != shape.layer.vocabulary:
            self._target_ids += weights.offsets("d2t", shape.draft_vocabulary)
        if not 0 <= int(self._target_ids.min()) <= int(self._target_ids.max()) < shape.layer.vocabulary:
            raise InputError("the EAGLE3 head's d2t leads outside the model's vocabulary. Give the model's own head.")

    def from_target(self, seen: Verified) -> Tensor:
        joined = torch.cat(seen.tapped, 1)
        joined = self._joined_norm(joined) if self._joined_norm else joined
        if self._tap_norms:
            taps = zip(self._tap_norms, joined.chunk(len(self.taps), 1), strict=True)
            joined = torch.cat([norm(tap) for norm, tap in taps], 1)
        return linear(joined, self._fc)

    def advance(self, tokens: Tensor, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(states)
        update = self._attention(torch.cat([self._token_norm(self._embed(tokens)), normed], 1), rows)
        x, residual = self._second_norm.of_sum(update, normed if self._shape.norm_before_residual else states)
        final, residual = self._norm.of_sum(self._feed(x, rows), residual)
        return final, final if self._shape.norm_output else residual

    def choose(self, states: Tensor) -> Tensor:
        return self._target_ids.index_select(0, linear(states, self._head).argmax(1))


class Mtp(Head):
    """One layer of the target's kind, so it calls the kernel under test too."""

    def __init__(self, parts: Parts, target: Model) -> None:
        parts = replace(parts, architecture=replace(parts.architecture, layers=1, moe_layers=(0,)))
        self._target = target
        self._fc = parts.weights.linear("mtp.fc", parts.architecture.hidden, 2 * parts.architecture.hidden)
        self._token_norm = Norm(parts, "mtp.pre_fc_norm_embedding")
        self._state_norm = Norm(parts, "mtp.pre_fc_norm_hidden")
        self._stack = Stack(parts, "mtp")

    def from_target(self, seen: Verified) -> Tensor:
        return seen.states

    def advance(self, tokens: Tensor, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        joined = torch.cat([self._token_norm(self._target.embed(tokens)), self._state_norm(states)], 1)
        final = self._stack(linear(joined, self._fc), rows)[0]
        return final, final

    def choose(self, states: Tensor) -> Tensor:
        return self._target.logits(states).argmax(1)
