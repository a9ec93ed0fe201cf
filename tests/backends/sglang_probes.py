"""What the tests run inside a process that holds one version of SGLang. Each returns plain facts."""

import gc
import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import blocks
import torch
from backends.vllm_probes import TOP_K, call, draw_for, judged, top_k_for, weights
from torch.multiprocessing.reductions import StorageWeakRef
from tuning import planted

from moebench.backends import sglang as backend
from moebench.backends.base import Setting
from moebench.backends.tuned import file_per_projection


def start():
    backend.load(None)
    gc.freeze()
    gc.enable()
    return sys.modules["sglang"].__version__


def run(variant, format, tokens=2, sizes=(), extra=None, **setting):
    """Builds a layer and calls it. The result is judged after the call of `choice`, which must leave it alone."""
    experts, phases = weights(format, *sizes, extra=extra), []
    setting = Setting(top_k_for(experts), 64, enter_phase=phases.append, **setting)
    with closing(backend.load(variant)(experts.clone(), setting)) as layer:
        draw, untouched = (draw_for(experts, tokens, setting.ep) for _ in range(2))
        out = call(layer, draw)
        choice = layer.choice(tokens)
        error, wrong = judged(out, experts, draw, layer.declaration)
        return {
            "error": error,
            "wrong": wrong,
            "wrong_if_undeclared": bool(layer.declaration and judged(out, experts, draw, None)[1]),
            "inputs_kept": all(torch.equal(tensor, vars(untouched)[name]) for name, tensor in vars(draw).items()),
            "choice": choice,
            "declared": layer.declaration and layer.declaration.text,
            "phases": phases,
            "parallel": (layer.moe.moe_tp_size, layer.moe.moe_ep_size),
        }


def run_block(preset):
    """Through the harness's check, with two copies of the layer."""
    facts = blocks.outcome(backend.load(None), blocks.small(preset, tokens=1, top_k=2, format="int4-g32"), ())
    return facts["status"], facts["reason"]


def run_with_table(folder, table, format, tokens, sizes):
    """Writes the table as the tuner would. Returns the facts of a run, and what a survey then finds."""
    experts = weights(format, *sizes)
    with closing(backend.load("triton")(experts.clone(), Setting(TOP_K, 64))) as layer:
        for name, own in file_per_projection(layer.table_name(), table).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(json.dumps(own))
        try:
            with mock.patch.dict(os.environ, SGLANG_MOE_CONFIG_DIR=folder):
                return layer.survey(experts, [tokens], 64), run("triton", format, tokens, sizes)
        finally:
            layer.reread_table()


def run_padded():
    experts = weights("bf16", 2, 64, 32)
    with closing(backend.load(None)(experts, Setting(TOP_K, 8))) as layer:
        draw = draw_for(experts, 2)
        layer.arguments(replace(draw, global_ids=draw.global_ids.clamp_max(0) - 1))


def run_broken(target, error, version):
    with mock.patch(target, side_effect=error), mock.patch("sglang.__version__", version):
        return run(None, "fp8-block")


def run_with_smallest_input_scale():
    """A fault in just the step that is declared: the conversion merges the experts' scales to the wrong end."""
    from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod

    convert = Fp8MoEMethod.process_weights_after_loading

    def faulty(method, layer):
        layer.w2_input_scale.data.fill_(layer.w2_input_scale.min() / 8)
        convert(method, layer)

    with mock.patch.object(Fp8MoEMethod, "process_weights_after_loading", faulty):
        return run(None, "fp8-tensor", options={"producer": "transformers"})


def live_after_close(format):
    """Of a layer's parameters: how many there were, and how many outlive `close` without a collection."""
    layer = backend.load(None)(weights(format, 2, 256, 256), Setting(TOP_K, 8))
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in layer.moe.parameters() if tensor.numel()]
    gc.disable()
    try:
        layer.close()
        return len(storages), sum(not storage.expired() for storage in storages)
    finally:
        gc.enable()


def pretend():
    """The kernels still run. Gate and up are fastest with tiles of 32 rows, and down with 64."""
    from triton.runtime.interpreter import InterpretedFunction

    planted.count_instead_of_timing()
    launch = InterpretedFunction.run

    def counted(function, *arguments, **named):
        if "BLOCK_SIZE_N" in named:
            planted.spend(10 if named["BLOCK_SIZE_N"] == (64 if named["MUL_ROUTED_WEIGHT"] else 32) else 20)
        return launch(function, *arguments, **named)

    InterpretedFunction.run = counted
