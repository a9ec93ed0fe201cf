"""Static activation scales for weights that come without any, and the change of a layer's format."""

from dataclasses import replace

import torch

from moebench.formats import codecs
from moebench.formats.facts import Format
from moebench.formats.weights import Experts, Matrix, chunks

SAMPLE_TOKENS = 64
LARGEST_INPUT = 12.0  # of the harness's tokens: a Gaussian's tail times factors of up to 2 by token and by column


def calibrated(experts: Experts) -> Experts:
    """With activation scales fitted to tokens like the harness's, if the format has such scales.

    Each expert gets a headroom of its own, between 1 and 2: a kernel that takes another expert's scale then rounds to
    another grid, and the check sees it.
    """
    if not experts.format.calibrated:
        return replace(experts, a1_scales=None, a2_scales=None)
    count, _, hidden = experts.w1.shape
    device = experts.device
    generator = torch.Generator(device).manual_seed(0)
    by_token = torch.logspace(-1, 1, SAMPLE_TOKENS, base=2, device=device, dtype=torch.float32)[:, None]
    by_column = torch.exp2(
        2 * torch.rand(-(-hidden // 128), generator=generator, device=device, dtype=torch.float32) - 1
    )
    sample = torch.randn(SAMPLE_TOKENS, hidden, generator=generator, device=device, dtype=torch.float32)
    sample *= by_token * by_column.repeat_interleave(128)[:hidden]
    largest_inner = torch.empty(count, device=device, dtype=torch.float32)
    for chunk in chunks(experts.w1.shape):
        gate_up = (experts.w1.decode(chunk) @ sample.T).mT  # [experts, tokens, rows]
        if experts.w1_bias is not None:
            gate_up = gate_up + experts.w1_bias[chunk, None]
        largest_inner[chunk] = experts.activate(gate_up).abs().amax((1, 2))
    # Steps of the golden ratio keep neighbouring experts' headrooms far apart.
    headroom = torch.exp2(torch.arange(count, device=device, dtype=torch.float32) * 0.618034 % 1)
    first, second = LARGEST_INPUT * headroom, largest_inner * headroom
    # Engines keep only the largest of each. Were those a power of two apart, taking one for the other would not show.
    second *= torch.exp2((0.5 - torch.log2(second.max() / first.max())) % 1).nan_to_num(1.0)
    return replace(
        experts,
        a1_scales=codecs.global_scale_for(experts.format, first),
        a2_scales=codecs.global_scale_for(experts.format, second),
    )


def converted(experts: Experts, format: Format) -> Experts:
    """The same layer in another format. Packed weights that suit it are kept as they are."""
    if format == experts.format:
        return experts

    def convert(matrix: Matrix, projections: int) -> Matrix:
        if format.stores_like(matrix.format):
            return replace(matrix, format=format)
        return Matrix.join([Matrix.quantize(format, matrix.decode(run), projections) for run in chunks(matrix.shape)])

    dtype = getattr(torch, format.dtype)
    w1_bias, w2_bias = (None if bias is None else bias.to(dtype) for bias in (experts.w1_bias, experts.w2_bias))
    w1, w2 = convert(experts.w1, experts.activation.projections), convert(experts.w2, 1)
    return calibrated(replace(experts, w1=w1, w2=w2, w1_bias=w1_bias, w2_bias=w2_bias))
