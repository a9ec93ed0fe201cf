"""`Ops` for a GPU: each method launches its Triton kernel, and none reads a value on the host."""

from math import gcd

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moebench.engine.architecture import ELSEWHERE
from moebench.engine.kernels import attention, head, rowwise
from moebench.engine.ops import Cache, Ops, Projection, Rows
from moebench.formats.weights import Matrix
from moebench.kernels.overlap import launch_options

SPLITS = 16  # of the keys, when the queries alone would give fewer programs than FEW_PROGRAMS
FEW_PROGRAMS = 64
SAMPLED_BLOCK = 2048
HEAD_ROWS = 32  # fewer than Hopper's asynchronous product needs, which has raced when fed from registers


class FusedOps(Ops):
    def __init__(self, overlap: bool) -> None:
        self._overlap = {"OVERLAP": overlap} | launch_options(overlap)

    def add_norm(
        self, update: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        update = update if update.stride(1) == 1 else update.contiguous()
        normed = update.new_empty(update.shape)
        total = update if residual is None else torch.empty_like(normed)
        block = next_power_of_2(len(weight))
        rowwise.add_norm[(len(update),)](
            update, None if residual is None else residual.contiguous(), weight, normed, total, update.stride(0),
            epsilon, scale, len(weight), block, num_warps=min(8, max(1, block // 256)), **self._overlap,
        )  # fmt: skip
        return normed, total

    def rotate_and_store(
        self, qkv: Tensor, norms: tuple[Tensor, Tensor] | None, epsilon: float, rows: Rows, cache: Cache
    ) -> Tensor:
        _, kv_heads, capacity, size = cache.keys.shape
        if size not in (16, 32, 64, 128, 256):
            raise NotImplementedError(f"on a GPU, the built-in server has no heads of size {size}: {ELSEWHERE}")
        heads = qkv.shape[1] // size - 2 * kv_heads
        queries = qkv.new_empty(len(qkv), heads, size)
        rowwise.rotate_and_store[(len(qkv), heads + kv_heads)](
            qkv, *(norms or (None, None)), cache.turns, rows.slots, rows.positions.contiguous(), queries, cache.keys,
            cache.values, rows.positions.shape[1], capacity, epsilon, heads, kv_heads, size, num_warps=1,
            **self._overlap,
        )  # fmt: skip
        return queries

    def attend(self, queries: Tensor, scale: float, rows: Rows, cache: Cache) -> Tensor:
        (requests, tokens), (_, kv_heads, capacity, size) = rows.positions.shape, cache.keys.shape
        group, all_heads = queries.shape[1] // kv_heads, len(queries) * queries.shape[1]
        height = 16 if tokens * group <= 64 else 64
        blocks = cdiv(tokens * group, height)
        splits = SPLITS if height == 16 and blocks * kv_heads * requests < FEW_PROGRAMS else 1
        parts = out = torch.empty_like(queries)
        log_sums = None
        if splits > 1:
            parts = queries.new_empty(all_heads, splits, size, dtype=torch.float32)
            log_sums = parts.new_empty(all_heads, splits)
        attention.attend[(blocks, kv_heads * splits, requests)](
            queries, cache.keys, cache.values, rows.slots, rows.positions.contiguous(), parts, log_sums, tokens,
            capacity, scale, group, kv_heads, size, height, 64 if size <= 128 else 32, splits, num_stages=2,
            **self._overlap,
        )  # fmt: skip
        if splits > 1:
            attention.join_splits[(all_heads,)](parts, log_sums, out, size, splits, **self._overlap)
        return out.flatten(1)

    def route(
        self, logits: Tensor, top_k: int, renormalize: bool, table: Tensor | None, rows: Rows
    ) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        weights, ids = (logits.new_empty(count, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
        rowwise.route[(count,)](
            logits, table, rows.positions.contiguous(), rows.starts, weights, ids, rows.positions.shape[1],
            0 if table is None else len(table), experts, top_k, renormalize, next_power_of_2(experts),
            next_power_of_2(top_k), num_warps=1, **self._overlap,
        )  # fmt: skip
        return weights, ids

    def sample(self, logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        blocks = cdiv(logits.shape[1], SAMPLED_BLOCK)
        scores, tokens = (logits.new_empty(*positions.shape, blocks, dtype=of) for of in (torch.float32, torch.int64))
        rowwise.sample_blocks[(len(logits), blocks)](
            logits, temperatures, seeds, positions.contiguous(), scores, tokens, positions.shape[1], logits.shape[1],
            SAMPLED_BLOCK, **launch_options(),
        )  # fmt: skip
        best, block = scores.max(2)
        return best, tokens.gather(2, block[..., None])[..., 0]

    def int8_projection(self, matrix: Matrix, dtype: torch.dtype) -> Projection:
        _, rows, columns = matrix.shape

        def project(x: Tensor) -> Tensor:
            out = x.new_empty(len(x), rows)
            head.int8_projection[(cdiv(len(x), 16), cdiv(rows, HEAD_ROWS))](
                x.contiguous(), matrix.data, matrix.scales, out, len(x), rows, columns, 16, HEAD_ROWS,
                gcd(columns, 128), num_warps=2, **launch_options(),
            )  # fmt: skip
            return out

        return project
