"""How 8-bit and 16-bit weights are stored for Hopper: in panels 128 bytes wide, each one run of memory.

A step of a tile then reads whole pages of DRAM, where row after row would take 128 bytes from each. A row of panels
follows the last, and rows of up to SHORT columns are not cut. Gate and up rows alternate in runs of 8, which puts both
inputs of SwiGLU in one thread. Scales stay as they come.
"""

import triton
import triton.language as tl
from torch import Tensor

SHORT = 256  # the longest side of a TMA load
HEIGHTS = (64, 128, 256)  # of a tile, which must lie within one row of panels
COPIED_BYTES = 2**28


def arrange(data: Tensor, projections: int) -> None:
    """In place and a few experts at a time, since a layer may fill most of the card."""
    _, rows, columns = data.shape
    height, width = panel_rows(rows), panel_columns(columns, data.element_size())
    for part in data.split(max(1, COPIED_BYTES // data[0].nbytes)):
        runs = part.view(len(part), projections, rows // height, -1, 8, columns // width, width)
        part.view(-1).copy_(runs.permute(0, 2, 5, 3, 1, 4, 6).flatten().clone())


@triton.constexpr_function
def panel_rows(rows: int) -> int:
    return 128 if rows % 256 else 256


@triton.constexpr_function
def panel_columns(columns: int, element_bytes: int) -> int:
    return columns if columns <= SHORT else 128 // element_bytes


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
    if DEPTH > WIDTH:
        column = column // WIDTH * (panel_rows(N) * WIDTH) + column % WIDTH
    return tl.arange(0, ROWS)[:, None] * WIDTH + column[None, :]


@triton.jit
def given_row(row: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Where a row of those that alternate by 8 lay when all gate rows came first."""
    return row // 16 * 8 + row % 8 + row // 8 % 2 * (N // 2)
