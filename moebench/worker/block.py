"""The seeded weights around a case's routed experts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from moebench.formats.block import Block
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import Variant
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec, block_config
from moebench.worker.inputs import seeded_draws
from moebench.worker.planting import seeded_router
from moebench.worker.reference import block_reference

SHARED_SIZE = 0.5  # of the routed experts' output: a fault in either part must show in their sum
SAMPLE_TOKENS = 8


def seeded_block(spec: TrialSpec, experts: Experts) -> Block:
    config, format, device = block_config(vars(spec)), format_named(experts.format.dtype), experts.device
    dtype, seed = getattr(torch, format.dtype), spec.seed + 104729
    generator = torch.Generator(device).manual_seed(seed)

    def projection(rows: int, columns: int) -> Tensor:
        values = torch.randn(rows, columns, generator=generator, device=device, dtype=torch.float32)
        return (values / math.sqrt(columns)).to(dtype)

    block = seeded_router(config, spec.top_k, spec.experts * spec.ep, spec.width, seed, dtype)
    block = block.map(lambda tensor: tensor.to(device))
    if config.model_hidden:
        block = replace(
            block, latent_in=projection(spec.hidden, spec.width), latent_out=projection(spec.width, spec.hidden)
        )
    if config.latent_norm:
        block = replace(block, latent_norm=torch.exp2(projection(spec.hidden, 1)[:, 0] / 2))
    if not config.shared_intermediate:
        return block
    variant = Variant(activation=experts.activation)
    shared = seeded_experts(format, 1, spec.width, config.shared_intermediate, seed + 1, device.type, variant)
    gate = projection(1, spec.width) if config.shared_gate else None
    whole = replace(block, shared_w1=shared.w1.data[0], shared_w2=shared.w2.data[0], shared_gate=gate)
    return replace(whole, shared_w2=shared.w2.data[0] * _shared_gain(spec, experts, block, whole))


def _shared_gain(spec: TrialSpec, experts: Experts, unshared: Block, whole: Block) -> float:
    """Routers and checkpoints give outputs of very different sizes. A power of two is the same in every process."""
    sample = replace(spec, tokens=SAMPLE_TOKENS, draws=1, routing="last")
    x, weights, _, ids = (tensor[0] for tensor in seeded_draws(sample, experts.device.type, block=whole).tensors())
    routed = block_reference(replace(experts, block=unshared), x, weights, ids % spec.experts, None)
    shared = whole.output(x.float(), x.new_zeros(len(x), spec.hidden, dtype=torch.float32), experts.activate)
    ratio = SHARED_SIZE * float(routed.norm() / shared.norm()) / (1 if spec.latent_norm else math.sqrt(spec.ep))
    return 2.0 ** round(math.log2(ratio)) if 0 < ratio < math.inf else 1.0
