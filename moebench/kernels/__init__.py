"""Fused MoE kernels in Triton. This folder imports nothing from the rest of moebench: each side brings its own."""

from .layer import FusedMoE
from .target import Target, find_target, start_triton
from .weights import ACTIVATIONS, Activation, Quantizer, Weights

__all__ = ["ACTIVATIONS", "Activation", "FusedMoE", "Quantizer", "Target", "Weights", "find_target", "start_triton"]
