"""What runs in a process with Triton's interpreter and the stand-ins of the libraries."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from blocks import outcome
from formats.draws import draw, relative_error, rounded_references

from moebench.backends import locate
from moebench.backends.base import Setting
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import variant_named
from moebench.specs import TrialSpec
from moebench.worker.poison import PoisonedMemory
from moebench.worker.reference import reference

STANDINS = Path(__file__).parent / "standins"


def start():
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path.insert(0, str(STANDINS))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


def builder(backend):
    info, variant = locate(backend)
    return importlib.import_module(info.module).load(variant)


def checked(backend, steps=("capture",), **keys):
    """The facts of a case that went through the worker's check."""
    sizes = {"hidden": 256, "intermediate": 128, "experts": 3, "top_k": 2, "tokens": 5, "draws": 1, "format": "bf16"}
    return outcome(lambda *arguments: builder(backend)(*arguments), TrialSpec(**sizes | keys), steps)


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
