"""A case's weights: seeded, or read from a checkpoint."""

import zlib
from dataclasses import replace
from pathlib import Path

from moebench.backends.user import load_activation
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import SWIGLU, Variant, variant_named
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec
from moebench.worker.block import seeded_block


def experts_of(spec: TrialSpec, device: str) -> Experts:
    experts = _routed_experts(spec, device)
    return replace(experts, block=seeded_block(spec, experts)) if spec.scope == "block" else experts


def _routed_experts(spec: TrialSpec, device: str) -> Experts:
    format, variant = format_named(spec.format), _variant_of(spec)
    if spec.checkpoint:
        from moebench.formats.checkpoints.load import load_experts  # needs safetensors, which a side may lack

        return load_experts(Path(spec.checkpoint), spec.layer, format, device, spec.tp, spec.ep, variant=variant)
    # A reference is remembered by its tensors, so two activations must never get the same ones.
    usual = variant in (SWIGLU, variant_named("gpt-oss"))
    seed = spec.seed + (0 if usual else zlib.crc32(f"{variant} {spec.variant_hash}".encode()))
    return seeded_experts(format, spec.experts, spec.hidden, spec.intermediate, seed, device, variant)


def _variant_of(spec: TrialSpec) -> Variant:
    variant = variant_named(spec.variant, vars(spec))
    if spec.variant_file is None:
        return variant
    function = load_activation(spec.variant_file, spec.variant.rpartition(":")[2])
    return replace(variant, activation=replace(variant.activation, function=function))
