"""FlashInfer's CUTLASS MoE layer on a CPU, with the arguments that its source describes."""

from . import fused_moe  # noqa: F401

__version__ = "0.7.8"


def block_scale_interleave(scales):
    return scales.flip(1).flatten()
