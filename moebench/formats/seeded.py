"""Seeded weights whose magnitudes differ by expert, projection and block, so that a misplaced scale shows."""

import torch
from torch import Tensor

from moebench.formats import codecs
from moebench.formats.facts import Format
from moebench.formats.weights import Experts, Matrix

CHUNK_ELEMENTS = 2**26  # bounds the fp32 scratch memory of the encoder


def seeded_experts(format: Format, experts: int, hidden: int, intermediate: int, seed: int, device: str) -> Experts:
    generator = torch.Generator(device).manual_seed(seed)
    return Experts(
        _matrix(format, (experts, 2 * intermediate, hidden), 2, generator),
        _matrix(format, (experts, hidden, intermediate), 1, generator),
    )


def _matrix(format: Format, shape: tuple[int, int, int], projections: int, generator: torch.Generator) -> Matrix:
    experts, rows, columns = shape
    step = max(1, CHUNK_ELEMENTS // (rows * columns))
    chunks = [
        codecs.encode(format, _values(min(step, experts - first), rows, columns, projections, generator))
        for first in range(0, experts, step)
    ]
    data = torch.cat([chunk[0] for chunk in chunks])
    scales, zeros = (
        torch.cat(parts) if (parts := [part for chunk in chunks if (part := chunk[at]) is not None]) else None
        for at in (1, 2)
    )
    return Matrix(format, shape, data, scales, zeros)


def _values(experts: int, rows: int, columns: int, projections: int, generator: torch.Generator) -> Tensor:
    """fp32 [experts, rows, columns] that map unit inputs to outputs of about unit size."""

    def magnitudes(size: int, run: int) -> Tensor:
        exponents = torch.rand(experts, -(-size // run), generator=generator, device=generator.device) - 0.5
        return torch.exp2(exponents).repeat_interleave(run, 1)[:, :size]

    by_row = magnitudes(rows, rows // projections) * magnitudes(rows, 128) * magnitudes(rows, 1) * columns**-0.5
    by_column = magnitudes(columns, 128) * magnitudes(columns, 16)
    values = torch.randn(experts, rows, columns, generator=generator, device=generator.device)
    return values.mul_(by_row[:, :, None]).mul_(by_column[:, None, :])
