"""A decoder over a static cache. Modules carry their names in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from moebench.backends.base import Draw, Layer
from moebench.engine.architecture import Architecture
from moebench.engine.ops import Cache, Ops, Projection, Rows
from moebench.engine.weights import Weights
from moebench.formats.facts import format_named
from moebench.formats.weights import Experts, Matrix, activate
from moebench.worker.routing import route

TABLE_ROWS = 4096  # positions after which controlled routing repeats
_ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")


@dataclass(frozen=True)
class Parts:
    """What layers are built from."""

    architecture: Architecture
    weights: Weights
    ops: Ops
    build_experts: Callable[[Experts, Architecture], Layer]
    routing: str | None  # controlled, in place of the router's own choice
    slots: int
    capacity: int  # positions of each slot


class Attention:
    def __init__(self, parts: Parts, name: str, inputs: int, turns: Tensor) -> None:
        shape, weights = parts.architecture, parts.weights
        self._shape, self._ops = shape, parts.ops
        self._widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        projections = zip("qkv", self._widths, strict=True)
        self._qkv = torch.cat([weights.linear(f"{name}.{part}_proj", rows, inputs) for part, rows in projections])
        self._out = weights.linear(f"{name}.o_proj", shape.hidden, self._widths[0])
        self._norms = None
        if shape.qk_norm:
            sizes = self._widths if shape.qk_norm == "whole" else [shape.head_size] * 2
            self._norms = weights.norm(f"{name}.q_norm", sizes[0]), weights.norm(f"{name}.k_norm", sizes[1])
        size = parts.slots, shape.kv_heads, parts.capacity, shape.head_size
        self._cache = Cache(turns.new_zeros(size), turns.new_zeros(size), turns)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        shape, ops, norms = self._shape, self._ops, self._norms
        qkv = linear(x, self._qkv)
        if norms and shape.qk_norm == "whole":
            *both, values = qkv.split(self._widths, 1)
            normed = (ops.add_norm(part, None, norm, shape.epsilon)[0] for part, norm in zip(both, norms, strict=True))
            qkv, norms = torch.cat([*normed, values], 1), None
        if shape.qkv_limit:
            qkv = qkv.clamp(-shape.qkv_limit, shape.qkv_limit)
        queries = ops.rotate_and_store(qkv, norms, shape.epsilon, rows, self._cache)
        return linear(ops.attend(queries, shape.attention_scale, rows, self._cache), self._out)


class Dense:
    def __init__(self, parts: Parts, name: str) -> None:
        hidden, width, weights = parts.architecture.hidden, parts.architecture.dense_width, parts.weights
        self._activation = parts.architecture.variant.activation
        first = ("gate", "up")[-self._activation.projections :]
        self._gate_up = torch.cat([weights.linear(f"{name}.mlp.{part}_proj", width, hidden) for part in first])
        self._down = weights.linear(f"{name}.mlp.down_proj", hidden, width)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return linear(activate(self._activation, linear(x, self._gate_up)), self._down)


class Sparse:
    """The router always runs, and gives the weights even where a table gives the ids."""

    def __init__(self, parts: Parts, name: str, table: Tensor | None) -> None:
        shape, weights = parts.architecture, parts.weights
        self._shape, self._ops, self._table = shape, parts.ops, table
        router = weights.first_of(*(f"{name}.{router}" for router in _ROUTERS))
        self._router = weights.linear(router, shape.experts, shape.hidden)
        stack, _, layer = name.split(".")
        self.layer = parts.build_experts(weights.experts(shape, stack, int(layer)), shape)
        self.observe: Callable[[Tensor], None] = lambda ids: None

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        shape = self._shape
        weights, ids = self._ops.route(linear(x, self._router), shape.top_k, shape.renormalizes, self._table, rows)
        self.observe(ids)
        with self.layer.calling(len(x)):
            return self.layer(*self.layer.arguments(Draw(x, weights, ids, ids))).to(x.dtype)


class Norm:
    def __init__(self, parts: Parts, name: str, size: int | None = None) -> None:
        self._shape, self._ops = parts.architecture, parts.ops
        self._weight = parts.weights.norm(name, size or self._shape.hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self.of_sum(x, None)[0]

    def of_sum(self, update: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._ops.add_norm(update, residual, self._weight, self._shape.epsilon, self._shape.residual_scale)


class Stack:
    """Layers and the norm after them."""

    def __init__(self, parts: Parts, name: str) -> None:
        shape, turns, tables = parts.architecture, rotary_turns(parts), _routing_tables(parts)
        self._layers = [
            (
                Norm(parts, f"{layer}.input_layernorm"),
                Attention(parts, f"{layer}.self_attn", shape.hidden, turns),
                Norm(parts, f"{layer}.post_attention_layernorm"),
                Sparse(parts, layer, tables.get(index)) if index in shape.moe_layers else Dense(parts, layer),
            )
            for index, layer in enumerate(f"{name}.layers.{index}" for index in range(shape.layers))
        ]
        self._norm = Norm(parts, f"{name}.norm")
        self.sparse = [feed for *_, feed in self._layers if isinstance(feed, Sparse)]

    def __call__(self, update: Tensor, rows: Rows, taps: tuple[int, ...] = ()) -> tuple[Tensor, list[Tensor]]:
        """The normalized last state, [N, H], and the residual stream on entry to each tapped layer."""
        residual, tapped = None, []
        for index, (first_norm, attention, second_norm, feed) in enumerate(self._layers):
            x, residual = first_norm.of_sum(update, residual)
            tapped += [residual] if index in taps else []
            x, residual = second_norm.of_sum(attention(x, rows), residual)
            update = feed(x, rows)
        return self._norm.of_sum(update, residual)[0], tapped


class Model:
    def __init__(self, parts: Parts, int8_head: bool = False) -> None:
        shape, weights = parts.architecture, parts.weights
        self.architecture, self.stack = shape, Stack(parts, "model")
        self._embeddings = weights.linear("model.embed_tokens", shape.vocabulary, shape.hidden)
        head = self._embeddings if shape.tied_head else weights.linear("lm_head", shape.vocabulary, shape.hidden)
        self._head: Projection = _int8(head, parts.ops) if int8_head else lambda x: linear(x, head)

    def embed(self, tokens: Tensor) -> Tensor:
        """[N, H] from [B, T]."""
        return _scaled(self._embeddings.index_select(0, tokens.flatten()), self.architecture.embedding_scale)

    def logits(self, states: Tensor) -> Tensor:
        return _scaled(self._head(states), self.architecture.logit_scale)


def rotary_turns(parts: Parts) -> Tensor:
    size, device = parts.architecture.head_size, parts.weights.device
    frequencies = 1 / parts.architecture.rope_base ** (torch.arange(0, size, 2, device=device).float() / size)
    angles = torch.arange(parts.capacity, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).to(parts.weights.dtype)


def _routing_tables(parts: Parts) -> dict[int, Tensor]:
    shape = parts.architecture
    if parts.routing is None or not shape.moe_layers:
        return {}
    generator = torch.Generator(parts.weights.device).manual_seed(0)
    tables = route(parts.routing, len(shape.moe_layers), TABLE_ROWS, shape.experts, shape.top_k, generator)
    return dict(zip(shape.moe_layers, tables.contiguous(), strict=True))


def _int8(head: Tensor, ops: Ops) -> Projection:
    if head.shape[1] % 32:
        raise NotImplementedError(f"an int8 head needs hidden to be a multiple of 32, and it is {head.shape[1]}")
    runs = [Matrix.quantize(format_named("int8-a16-g32"), run[None].float()) for run in head.split(2**14)]
    return ops.int8_projection(Matrix.join(runs, 1), head.dtype)


def _scaled(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor
