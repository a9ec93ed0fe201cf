"""From the server's options to a decoder that is checked, compiled and captured."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from moebench.backends.base import Builder
from moebench.engine import drafters
from moebench.engine.architecture import (
    DENSE_FAMILIES,
    MOE_FAMILIES,
    Architecture,
    architecture_of,
    eagle3_architecture,
)
from moebench.engine.decoder import PROMPT_SIZES, Decoder, Speculation, capacity_for
from moebench.engine.experts import CheckedBuilder
from moebench.engine.model import Model, Parts
from moebench.engine.ops import Ops
from moebench.engine.weights import Seeded, Stored, Weights
from moebench.errors import InputError
from moebench.formats.checkpoints.locate import has_weights
from moebench.formats.detect import format_of, read_object
from moebench.formats.facts import Format, format_named
from moebench.serving.launchers.base import EngineKeys
from moebench.worker.device import free_bytes
from moebench.worker.replay import GraphReplay, leave_default_stream

_EAGER_PROMPT_SIZES = (16, 128)  # that are checked where nothing is captured


@dataclass(frozen=True)
class Options(EngineKeys):
    model: Path
    speculate: str | None = None
    draft_model: Path | None = None
    draft_tokens: int = 3
    acceptance: float | None = None


def load(options: Options, build: Builder) -> tuple[Decoder, list[str]]:
    """With what a report must say about the numbers. Raises NotImplementedError, InputError and WrongResult."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if options.timing == "graph" and device == "cpu":
        raise NotImplementedError("timing: graph needs a GPU")
    if device == "cuda":
        leave_default_stream()
    capture = GraphReplay if options.timing == "graph" else None
    architecture = architecture_of(read_object(options.model / "config.json"))
    context = min(options.context, architecture.context)
    drafts = options.draft_tokens if options.speculate else 0
    # A drafter's MoE layers see one or two tokens a request.
    widths = {1, drafts + 1, *([2] if options.speculate == "draft" else [])}
    sizes = [requests * width for requests in range(1, options.batch + 1) for width in widths]
    most = max(context, *sizes)
    sizes += [most, *(size for size in PROMPT_SIZES if size < most)] if capture else []
    sizes += [min(size, most) for size in _EAGER_PROMPT_SIZES]
    builder = CheckedBuilder(build, most, sizes, capture)
    weights = _weights(options.model, options.format, options.routing is not None, device, seed=0)
    parts = Parts(
        architecture, weights, _ops(device), builder, options.routing, options.batch, capacity_for(context, drafts)
    )
    _check_fit(parts, emulated=options.backend == "torch")
    decoder = assemble(options, parts, context)
    decoder.prepare(capture)
    notes = ["the int8 head is emulated"] if options.lm_head == "int8" and device == "cpu" else []
    notes += ["timing: eager, so the host's time is included"] if device == "cuda" and not capture else []
    return decoder, list(dict.fromkeys(builder.notes + notes))


def assemble(options: Options, parts: Parts, context: int) -> Decoder:
    model = Model(parts, options.lm_head == "int8")
    if options.speculate is None:
        return Decoder(model, parts, context, None)
    speculation = Speculation(_drafter(options, parts, model), options.draft_tokens, options.acceptance)
    return Decoder(model, parts, context, speculation)


def _drafter(options: Options, parts: Parts, target: Model) -> drafters.Drafter:
    folder, own, seeded = options.draft_model, parts.weights, options.routing is not None
    if options.speculate == "ngram":
        return drafters.Ngram()
    if options.speculate == "mtp":
        weights = Stored(folder, own.format, own.dtype, own.device) if folder and not seeded else own
        if not seeded and not weights.has("mtp.fc.weight"):
            raise NotImplementedError("the checkpoint has no MTP head (mtp.fc): name a folder with one as its model")
        return drafters.Mtp(replace(parts, weights=weights), target)
    if folder is None:
        raise InputError(f"{options.speculate} needs a draft model. Name its folder.")
    config = read_object(folder / "config.json")
    if options.speculate == "draft":
        architecture = architecture_of(config, (*MOE_FAMILIES, *DENSE_FAMILIES))
        weights = _weights(folder, options.format if seeded else None, seeded, own.device, seed=1)
        return drafters.DraftModel(Model(replace(parts, architecture=architecture, weights=weights)), target)
    shape, settings = eagle3_architecture(config, parts.architecture), (own.format, own.dtype, own.device)
    weights = Seeded(1, *settings) if seeded else Stored(folder, *settings)
    return drafters.Eagle3(replace(parts, architecture=shape.layer, weights=weights), shape, target)


def _weights(folder: Path, name: str | None, seeded: bool, device: str, seed: int) -> Weights:
    format = format_named(name) if name else format_of(read_object(folder / "config.json"), folder)
    settings = format, getattr(torch, format.dtype), device
    if not seeded and not has_weights(folder):
        raise InputError(f"{folder} holds no weights. Give a checkpoint, or set 'weights: dummy'.")
    return Seeded(seed, *settings) if seeded else Stored(folder, *settings)


def _ops(device: str) -> Ops:
    if device == "cpu":
        return Ops()
    from moebench.engine.fused import FusedOps  # needs Triton, which every GPU build of torch brings

    return FusedOps(overlap=not torch.version.hip and torch.cuda.get_device_capability()[0] >= 9)


def _check_fit(parts: Parts, emulated: bool) -> None:
    """An estimate from below, which spares the machine an attempt that cannot succeed."""
    shape, format, gpu = parts.architecture, parts.weights.format, parts.weights.device == "cuda"
    if reason := format.misfit(shape.hidden, shape.expert_width):
        raise NotImplementedError(reason)
    cache = 4 * shape.layers * parts.slots * shape.kv_heads * parts.capacity * shape.head_size
    weights = _weight_bytes(shape, format_named("bf16") if emulated else format)
    room = free_bytes() if gpu else 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if weights + cache > room:
        raise NotImplementedError(
            f"not enough memory: the weights take {weights / 1e9:.1f} GB and the cache, which is not paged, "
            f"{cache / 1e9:.1f} GB, of {room / 1e9:.1f} GB; use fewer layers, a smaller format or less concurrency"
        )


def _weight_bytes(shape: Architecture, format: Format) -> float:
    expert = (shape.variant.activation.projections + 1) * format.weight_bytes(shape.expert_width, shape.hidden)
    attention = 4 * shape.hidden * shape.head_size * (shape.heads + shape.kv_heads)
    tables = (2 if shape.tied_head else 4) * shape.vocabulary * shape.hidden
    return (len(shape.moe_layers) + 1) * shape.experts * expert + shape.layers * attention + tables
