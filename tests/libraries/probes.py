"""What runs in a process with Triton's interpreter and the stand-ins of the libraries."""

import importlib
import os
import sys
from contextlib import chdir
from enum import Enum
from pathlib import Path
from unittest import mock

import torch
from blocks import outcome
from formats.draws import draw, relative_error, rounded_references

from moebench.backends import locate
from moebench.backends.base import Setting
from moebench.backends.libraries.package import Package
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import variant_named
from moebench.specs import TrialSpec
from moebench.worker.poison import PoisonedMemory
from moebench.worker.provenance import Provenance
from moebench.worker.reference import reference

STANDINS = Path(__file__).parent / "standins"


def start(scratch):
    os.environ.update(TRITON_INTERPRET="1", FLASHINFER_WORKSPACE_BASE=scratch, STANDIN_MERGED_TABLE=f"{scratch}/table")
    sys.path.insert(0, str(STANDINS))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def builder(backend):
    info, variant = locate(backend)
    module = importlib.import_module(info.module)
    return module.builder(Package(backend)) if backend == "aiter" else module.load(variant)


def checked(backend, steps=("capture",), **keys):
    """The facts of a case that went through the worker's check. `backend` is a name or a builder."""
    sizes = {"hidden": 256, "intermediate": 128, "experts": 3, "top_k": 2, "tokens": 5, "draws": 1, "format": "bf16"}
    return outcome(builder(backend) if isinstance(backend, str) else backend, TrialSpec(**sizes | keys), steps)


def error_of_one_call(backend, format, variant="swiglu", tokens=5, count=3, top_k=2):
    """Against the nearest reference, with some pairs that have no expert, and in memory that is full of NaN."""
    experts = seeded_experts(format_named(format), count, 256, 128, 0, "cpu", variant=variant_named(variant))
    x, weights, ids = draw(experts, tokens, top_k)
    ids[1::3, 0] = -1
    layer, rule = builder(backend)(experts.clone(), Setting(top_k, tokens)), experts.format.activations
    with PoisonedMemory():
        out = layer(x, weights, ids)
    references = (reference(experts, x, weights, ids, rule), *rounded_references(experts, x, weights, ids, rule))
    return min(relative_error(out, expected) for expected in references)


def sorted_tables(ids, experts, tile):
    from moebench.backends.libraries.rows import Order, RowKernels
    from moebench.kernels import Activation, find_target

    find_target()
    with PoisonedMemory():
        order = RowKernels(experts, Activation(), None, True).sort(ids, *Order._fields[2:], tile=tile)
    return {name: table.tolist() for name, table in order._asdict().items() if name != "size"}


def searched(times):
    """With these times for its plans: what two copies of a layer run, and how many plans were timed."""
    experts = seeded_experts(format_named("bf16"), 2, 64, 64, 0, "cpu")
    layers = [builder("deepgemm")(experts, Setting(1, 3)) for _ in range(2)]
    with (
        mock.patch("moebench.backends.libraries.gemms._milliseconds", side_effect=times) as timer,
        mock.patch.dict(type(layers[0])._chosen, clear=True),
    ):
        for layer in layers:
            layer(*draw(experts, 3, 1))
        return [(layer.choice(3).kernel, layer.autotuned(3)) for layer in layers], timer.call_count


def without(name, backend, **keys):
    """The outcome where the library lacks that function."""
    module, _, function = name.rpartition(".")
    with mock.patch.dict(vars(importlib.import_module(module))):
        delattr(sys.modules[module], function)
        return checked(backend, **keys)


def on_aiter(fp8="float8_e4m3fnuz", **keys):
    """On a GPU with that FP8, after another side has overwritten the merged table."""
    import aiter

    build = builder("aiter")
    Path(os.environ["STANDIN_MERGED_TABLE"]).write_text("the other side's")
    with mock.patch.object(aiter.dtypes, "fp8", getattr(torch, fp8)):
        return checked(build, **{"intermediate": 256} | keys)


def on_blackwell(backend, **keys):
    with mock.patch("moebench.backends.libraries.flashinfer.nvidia_architecture", return_value=100):
        return checked(backend, **keys)


def in_checkout(backend, root, variables, **keys):
    """As that side's worker: the outcome, and the files that it read, apart from modules."""
    package = locate(backend)[0].packages[0]

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]

    with chdir(root), mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", [str(root), *sys.path]):
        forget()
        watch = Provenance({package})
        facts, data = checked(backend, steps=(), **keys), watch.report()["data"]
        forget()
    return facts, {str(Path(file).relative_to(root)): content for file, content in data.items()}


def on_flashinfer_with(activations, **keys):
    with mock.patch("flashinfer.fused_moe.ActivationType", Enum("ActivationType", activations)):
        return checked("flashinfer", **keys)
