"""How each format's stored weights become one tile of a dot. A new format adds a branch to `weight_tile`."""

import triton
import triton.language as tl


@triton.jit
def weight_tile(
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[R, DEPTH] from column `start` of the int64 rows [R, 1], counted through all experts. Finite past K."""
    if KIND == "int4":
        packed = load_columns(data + row * (K // 2), start // 2, K // 2, DEPTH // 2)
        codes = tl.interleave(packed & 15, packed >> 4).to(tl.float32)
        if zeros is None:
            codes -= 8.0
        else:
            codes -= _per_group(zeros, row, start, K, GROUP, DEPTH)
        tile = codes * _per_group(scales, row, start, K, GROUP, DEPTH)
    elif KIND == "fp8-block" and tl.float16 == DTYPE:
        # The bits of e4m3, moved under those of fp16, read as the value / 256.
        bits = load_columns(data + row * K, start, K, DEPTH).to(tl.uint16)
        tile = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    else:
        tile = load_columns(data + row * K, start, K, DEPTH)
    return tile.to(DTYPE)


@triton.jit
def load_columns(rows: tl.tensor, start: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """[R, DEPTH] from pointers to the rows [R, 1], with zeros past column K."""
    column = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + column) if K % DEPTH == 0 else tl.load(rows + column, column < K, 0.0)


@triton.jit
def _per_group(
    values: tl.tensor, row: tl.tensor, start: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """fp32 [R, DEPTH] from one value per GROUP columns, loaded once for each run that cannot straddle two groups."""
    R: tl.constexpr = row.shape[0]
    RUN: tl.constexpr = (GROUP | DEPTH) & -(GROUP | DEPTH)  # the largest power of two that divides both
    group = tl.minimum(start + tl.arange(0, DEPTH // RUN)[None, :] * RUN, K - 1) // GROUP
    loaded = tl.load(values + row * (K // GROUP) + group).to(tl.float32)
    return loaded[:, :, None].broadcast_to(R, DEPTH // RUN, RUN).reshape(R, DEPTH)
