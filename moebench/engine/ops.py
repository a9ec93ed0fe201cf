"""The operations around the matrix products, in plain torch. `fused.FusedOps` does each in one or two launches.

B counts requests, T the tokens of each, and N = B * T.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moebench.formats.weights import Matrix

Projection = Callable[[Tensor], Tensor]
MIXERS = (0x7FEB352D, 0x046CA68B)  # odd, and below 2^31, so that products of 32-bit words fit in int64


@dataclass(frozen=True)
class Rows:
    """The tokens of one pass."""

    slots: Tensor  # int64 [B]: each request's place in the caches
    positions: Tensor  # int64 [B, T]; a prompt is padded by repeating its last token at its own position
    starts: Tensor  # int64 [B]: where each request starts in a table of controlled routing

    def at(self, positions: Tensor) -> "Rows":
        return Rows(self.slots, positions, self.starts)


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [slots, KV heads, positions, D]
    values: Tensor
    turns: Tensor  # [positions, D]: the cosines of the rotary angles, then their sines


class Ops:
    def add_norm(
        self, update: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of residual + scale * update, and that sum. Without a residual, those of the update."""
        total = update if residual is None else residual + (update if scale == 1 else update * scale)
        wide = total.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(total.dtype) * weight, total

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Tensor, Tensor] | None, epsilon: float, rows: Rows, cache: Cache
    ) -> Tensor:
        """From [N, (heads + 2 KV heads) * D]: stores keys and values, and returns the queries, [N, heads, D]."""
        _, kv_heads, _, size = cache.keys.shape
        heads = qkv.view(*rows.positions.shape, -1, size)
        queries, keys, values = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
        if norms:
            queries, keys = (
                Ops.add_norm(self, x, None, w, epsilon)[0] for x, w in zip((queries, keys), norms, strict=True)
            )
        cosines, sines = cache.turns[rows.positions][:, :, None].chunk(2, -1)

        def rotated(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cosines - high * sines, high * cosines + low * sines], -1)

        cache.keys[rows.slots[:, None], :, rows.positions] = rotated(keys)
        cache.values[rows.slots[:, None], :, rows.positions] = values
        return rotated(queries).flatten(0, 1)

    def attend(self, queries: Tensor, scale: float, rows: Rows, cache: Cache) -> Tensor:
        """[N, heads * D]. A token sees its slot's positions up to its own."""
        end = self.reach(rows, cache)
        seen = torch.arange(end, device=queries.device) <= rows.positions[:, None, :, None]
        keys, values = (part[:, :, :end][rows.slots] for part in (cache.keys, cache.values))
        by_head = queries.unflatten(0, rows.positions.shape).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(by_head, keys, values, seen, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(len(queries), -1)

    def reach(self, rows: Rows, cache: Cache) -> int:
        """The one value that a pass reads on the host. It only spares a CPU the empty part of the cache."""
        return int(rows.positions.max()) + 1

    def route(
        self, logits: Tensor, top_k: int, renormalize: bool, table: Tensor | None, rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """fp32 weights and int32 ids, [N, k]. A table, int32 [R, k], says by position which experts are chosen."""
        logits = logits.float().nan_to_num(0, 0, 0)  # ids must be valid whatever a kernel returned before
        scores = logits
        if table is not None:
            allowed = table[((rows.positions + rows.starts[:, None]) % len(table)).flatten()].long()
            scores = torch.full_like(logits, -torch.inf).scatter_(1, allowed, logits.gather(1, allowed))
        chosen, ids = scores.topk(top_k)
        return chosen.softmax(1) if renormalize else logits.softmax(1).gather(1, ids), ids.int()

    def sample(self, logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's best score and its token, [B, T], from logits [N, V]. The score is not finite if a logit is NaN.

        The argmax of logits plus Gumbel noise is a sample. The noise depends on the seed and the position alone, so a
        reply is the same however its tokens are batched or drafted.
        """
        keys = _mixed(_mixed(seeds)[:, None] + positions)[..., None]
        bits = _mixed(_mixed(torch.arange(logits.shape[1], device=logits.device)) ^ keys)
        gumbel = -torch.log(-torch.log(((bits >> 9).float() + 0.5) * 2.0**-23))
        scores, tokens = (logits.unflatten(0, positions.shape).float() + temperatures[:, None, None] * gumbel).max(2)
        return scores, tokens

    def int8_projection(self, matrix: Matrix, dtype: torch.dtype) -> Projection:
        """Emulated: the rounded weights are held in 16 bits."""
        dense = matrix.to_dense(dtype)[0]
        return lambda x: functional.linear(x, dense)


def _mixed(words: Tensor) -> Tensor:
    """A permutation of 32-bit words, held in int64."""
    words = words & 0xFFFFFFFF
    words = (words ^ words >> 16) * MIXERS[0] & 0xFFFFFFFF
    words = (words ^ words >> 15) * MIXERS[1] & 0xFFFFFFFF
    return words ^ words >> 16
