"""The LM head from int8 weights with a scale for every 32 columns."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def int8_projection(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Weights are the left operand, so that few tokens waste little of a tensor core."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, group = tl.arange(0, DEPTH), tl.arange(0, DEPTH // 32)
    total = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(K // DEPTH):
        w = tl.load(codes + row * K + step * DEPTH + column[None, :], row < N, 0).to(tl.float32)
        factors = tl.load(scales + row * (K // 32) + step * (DEPTH // 32) + group[None, :], row < N, 0).to(tl.float32)
        w = (w.reshape(ROWS, DEPTH // 32, 32) * factors[:, :, None]).reshape(ROWS, DEPTH)
        inputs = tl.load(x + token * K + step * DEPTH + column[:, None], token < tokens, 0)
        total = tl.dot(w.to(inputs.dtype), inputs, total)
    tl.store(out + token * N + row, total, (row < N) & (token < tokens))
