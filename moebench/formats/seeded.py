"""Seeded weights whose magnitudes differ by expert, projection and block, so that a misplaced scale shows."""

import torch
from torch import Tensor

from moebench.formats.calibration import calibrated
from moebench.formats.facts import Format
from moebench.formats.variants import SWIGLU, Variant
from moebench.formats.weights import Experts, Matrix, chunks


def seeded_experts(
    format: Format,
    experts: int,
    hidden: int,
    intermediate: int,
    seed: int,
    device: str,
    variant: Variant = SWIGLU,
) -> Experts:
    """One seed gives every format the same weights before quantization."""
    generator, activation = torch.Generator(device).manual_seed(seed), variant.activation
    # Gate and up reach the activation's bounds, so that a missing clamp or cap shows. fp16's range limits that.
    gain = min(max(activation.limit / 2, activation.beta / 2, activation.linear_beta / 3, 1.0), 16.0)
    rows = activation.projections * intermediate
    w1 = _matrix(format, (experts, rows, hidden), activation.projections, gain, generator)
    w2 = _matrix(format, (experts, hidden, intermediate), 1, gain**-2, generator)

    def bias(rows: int, size: float) -> Tensor | None:
        if not variant.biases:
            return None
        return (size * torch.randn(experts, rows, generator=generator, device=device, dtype=torch.float32)).to(
            getattr(torch, format.dtype)
        )

    return calibrated(
        Experts(
            w1,
            w2,
            w1_bias=bias(rows, gain / 2),
            w2_bias=bias(hidden, 0.5),
            activation=activation,
            weight_on_input=variant.weight_on_input,
        )
    )


def _matrix(
    format: Format, shape: tuple[int, int, int], projections: int, gain: float, generator: torch.Generator
) -> Matrix:
    """Weights that map unit inputs to outputs of about the size `gain`."""
    experts, rows, columns = shape

    def magnitudes(size: int, run: int) -> Tensor:
        exponents = (
            torch.rand(experts, -(-size // run), generator=generator, device=generator.device, dtype=torch.float32)
            - 0.5
        )
        return torch.exp2(exponents).repeat_interleave(run, 1)[:, :size]

    by_row = magnitudes(rows, rows // projections) * magnitudes(rows, 128) * magnitudes(rows, 1) * gain * columns**-0.5
    by_column = magnitudes(columns, 128) * magnitudes(columns, 16)
    parts = []
    for chunk in chunks(shape):
        values = torch.randn(
            chunk.stop - chunk.start, rows, columns, generator=generator, device=generator.device, dtype=torch.float32
        )
        values.mul_(by_row[chunk, :, None]).mul_(by_column[chunk, None, :])
        parts.append(Matrix.quantize(format, values, projections))
    return Matrix.join(parts)
