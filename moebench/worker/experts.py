"""A case's weights: seeded, or read from a checkpoint."""

from pathlib import Path

from moebench.formats.detect import variant_of
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.weights import Experts
from moebench.specs import TrialSpec


def experts_of(spec: TrialSpec, device: str) -> Experts:
    format = format_named(spec.format)
    if spec.checkpoint:
        from moebench.formats.checkpoints.load import load_experts  # needs safetensors, which a side may lack

        return load_experts(Path(spec.checkpoint), spec.layer, format, device, spec.tp, spec.ep)
    variant = variant_of({"model_type": spec.variant.replace("-", "_")})
    return seeded_experts(format, spec.experts, spec.hidden, spec.intermediate, spec.seed, device, **variant)
