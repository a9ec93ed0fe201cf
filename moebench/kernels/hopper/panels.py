"""How 8-bit and 16-bit weights are stored for Hopper: in panels 128 bytes wide, each one run of memory.

A step of a tile then reads whole pages of DRAM, where row after row would take 128 bytes from each. A row of panels
follows the last. Rows are not cut if they have up to SHORT columns, or if panels would not divide them. Gate and up
rows alternate in runs of 8, which puts both inputs of the activation in one thread. Scales and biases keep their order.

Nothing is padded. The last step along K is masked, and the last tile of rows moves back to end with the matrix.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..repacking import COPIED_BYTES
from ..weights import Weights

SHORT = 256  # the longest side of a TMA load
HEIGHTS = (64, 128, 256)  # of a tile, which must lie within one row of panels


def arrange(data: Tensor, projections: int) -> None:
    """In place and a few experts at a time, since a layer may fill most of the card."""
    _, rows, columns = data.shape
    height, width = panel_rows(rows), panel_columns(columns, data.element_size())
    for part in data.split(max(1, COPIED_BYTES // data[0].nbytes)):
        runs = part.view(len(part), projections, rows // height, -1, 8, columns // width, width)
        part.view(-1).copy_(runs.permute(0, 2, 5, 3, 1, 4, 6).flatten().clone())


@triton.constexpr_function
def panel_rows(rows: int) -> int:
    return rows if rows % 256 else 256


@triton.constexpr_function
def panel_columns(columns: int, element_bytes: int) -> int:
    return columns if columns <= SHORT or columns * element_bytes % 128 else 128 // element_bytes


def row_programs(weights: Weights, height: int, repeats: int) -> int:
    """How many share the rows with such tiles, or 0 if they cannot. A tile must start with a block of fp8-block's."""
    rows = weights.shape[1]
    if height not in HEIGHTS or height > rows or (weights.kind == "fp8-block" and rows % height):
        return 0
    programs, rest = divmod(-(-rows // height), repeats)
    return 0 if rest else programs


@triton.jit
def tile_start(tile: tl.tensor, SIZE: tl.constexpr, TOTAL: tl.constexpr) -> tl.tensor:
    """Where SIZE does not divide TOTAL, the last two tiles overlap, and both store the same bits there."""
    return tile * SIZE if TOTAL % SIZE == 0 else tl.minimum(tile * SIZE, TOTAL - SIZE)


@triton.jit
def load_step(
    pointers: tl.tensor, wanted: tl.tensor, column: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Zeros past column K, and where `wanted`, which may be None, is false."""
    if K % DEPTH == 0:
        values = tl.load(pointers) if wanted is None else tl.load(pointers, wanted, 0.0)
    else:
        values = tl.load(pointers, column < K if wanted is None else wanted & (column < K), 0.0)
    return values


@triton.jit
def line_of(row: tl.tensor, column: tl.tensor, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The row that holds that weight when all panels are stacked into one matrix of WIDTH columns."""
    HEIGHT: tl.constexpr = panel_rows(N)
    return (row // HEIGHT * (K // WIDTH) + column // WIDTH) * HEIGHT + row % HEIGHT


@triton.jit
def offset_of(row: tl.tensor, column: tl.tensor, N: tl.constexpr, K: tl.constexpr, BYTES: tl.constexpr) -> tl.tensor:
    """In elements. Those of a row and of a column add up."""
    WIDTH: tl.constexpr = panel_columns(K, BYTES)
    return line_of(row, column, N, K, WIDTH) * WIDTH + column % WIDTH


@triton.jit
def tile_offsets(
    ROWS: tl.constexpr, DEPTH: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """[ROWS, DEPTH] from a tile's corner, spelt so that the compiler sees the runs and loads 16 bytes at once."""
    WIDTH: tl.constexpr = panel_columns(K, BYTES)
    column = tl.arange(0, DEPTH)
    if DEPTH > WIDTH and K > WIDTH:
        column = column // WIDTH * (panel_rows(N) * WIDTH) + column % WIDTH
    return tl.arange(0, ROWS)[:, None] * WIDTH + column[None, :]


@triton.jit
def given_row(row: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Where a row of those that alternate by 8 lay when all gate rows came first."""
    return row // 16 * 8 + row % 8 + row // 8 % 2 * (N // 2)
