"""What the tests run inside a process that holds one version of vLLM. Each returns plain facts."""

import gc
import importlib.metadata
import json
import os
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import blocks
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from moebench.backends import vllm as backend
from moebench.backends.base import Draw, Setting
from moebench.formats.facts import format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.variants import variant_named
from moebench.worker.check import Checker, WrongResult
from moebench.worker.inputs import Draws

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 4, 256, 128, 2


def start():
    backend.load(None)
    gc.freeze()
    gc.enable()
    return importlib.metadata.version("vllm")


def weights(format, experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE, extra=None):
    """`extra` is a variant, such as gpt-oss, or act-order."""
    variant = variant_named("swiglu" if extra in (None, "act-order") else extra)
    seeded = seeded_experts(format_named(format), experts, hidden, intermediate, 0, "cpu", variant)
    if extra != "act-order":
        return seeded

    def shuffled(matrix, projections):
        generator = torch.Generator().manual_seed(projections)
        order = torch.rand(experts, 1, matrix.shape[2], generator=generator).argsort()
        return replace(matrix, groups=(order // matrix.format.block[1]).int().repeat(1, projections, 1))

    return replace(seeded, w1=shuffled(seeded.w1, 2), w2=shuffled(seeded.w2, 1))


def draw_for(experts, tokens, ep=1):
    generator = torch.Generator().manual_seed(0)
    local, hidden, _ = experts.w2.shape
    x = torch.randn(tokens, hidden, generator=generator).to(getattr(torch, experts.format.dtype))
    logits, ids = torch.randn(tokens, local * ep, generator=generator).topk(top_k_for(experts))
    shares = logits.sigmoid() if experts.weight_on_input else logits.softmax(1)
    return Draw(x, shares, torch.where(ids < local, ids, -1).int(), ids.int())


def top_k_for(experts):
    return 1 if experts.weight_on_input else TOP_K


def call(layer, draw):
    with layer.calling(len(draw.x)):
        return layer(*layer.arguments(draw))


def judged(out, experts, draw, declaration):
    """The harness's check: the error, and why the result is wrong, if it is."""
    checker = Checker(experts, Draws(*(tensor[None] for tensor in vars(draw).values())), declaration)
    try:
        checker.check([out])
    except WrongResult as wrong:
        return wrong.error, str(wrong)
    return checker.largest_error, None


def run(variant, format, tokens=2, sizes=(), extra=None, **setting):
    """Builds a layer and calls it. The result is judged after the call of `choice`, which must leave it alone."""
    experts, phases = weights(format, *sizes, extra=extra), []
    setting = Setting(top_k_for(experts), 64, enter_phase=phases.append, **setting)
    with closing(backend.load(variant)(experts.clone(), setting)) as layer:
        draw = draw_for(experts, tokens, setting.ep)
        out = call(layer, draw)
        choice = layer.choice(tokens)
        untouched = draw_for(experts, tokens, setting.ep)
        parallel = layer.routed.moe_config.moe_parallel_config
        error, wrong = judged(out, experts, draw, layer.declaration)
        return {
            "error": error,
            "wrong": wrong,
            "wrong_if_undeclared": bool(layer.declaration and judged(out, experts, draw, None)[1]),
            "inputs_kept": all(torch.equal(tensor, vars(untouched)[name]) for name, tensor in vars(draw).items()),
            "choice": choice,
            "declared": layer.declaration and layer.declaration.text,
            "rule": (layer.declaration or experts.format).activations,
            "method": type(layer.routed.quant_method).__name__,
            "phases": phases,
            "parallel": (parallel.tp_size, parallel.ep_size),
        }


def outcome(case):
    """Of a case of the matrix: its status and reason as one line, and the facts if it ran."""
    options = {"producer": case.producer, "scale_shape": case.scale_shape}
    try:
        facts = run(case.variant, case.format, 6, case.sizes, case.extra, tp=case.tp, ep=case.ep, options=options)
    except NotImplementedError as error:
        return f"skipped: {error}", None
    except Exception as error:
        return " ".join(f"crashed: {type(error).__name__}: {error}".split()), None
    return f"wrong: {facts['wrong']}" if facts["wrong"] else "ok", facts


def run_block(preset, **keys):
    """Through the harness's check, with two copies of the layer."""
    with torch.no_grad():
        facts = blocks.outcome(backend.load(None), blocks.small(preset, **{"tokens": 1, "top_k": 2} | keys), ())
    return facts["status"], facts["reason"]


def run_block_with_a_broken_router(preset):
    with mock.patch.object(
        torch.ops._moe_C, "topk_softmax", partial(_without_renormalizing, torch.ops._moe_C.topk_softmax)
    ):
        return run_block(preset)


def _without_renormalizing(top_k, weights, ids, places, logits, renormalize, *rest):
    top_k(weights, ids, places, logits, False, *rest)


def built_for_gpt_oss():
    """The experts class that vLLM picks for gpt-oss's MXFP4, once the weights are converted for it."""
    with closing(backend.load(None)(weights("mxfp4-a16", extra="gpt-oss"), Setting(TOP_K, 8))) as layer:
        return type(layer.routed.quant_method.moe_kernel.fused_experts).__name__, layer.declaration


def run_with_smallest_input_scales():
    """A fault in just the step that is declared: the conversion merges the experts' scales to the wrong end."""
    backend.load(None)
    from vllm.model_executor.layers.quantization import modelopt

    convert = modelopt.convert_to_nvfp4_moe_kernel_format

    def faulty(**arguments):
        return convert(**arguments | {key: arguments[key].min() for key in ("a13_scale", "a2_scale")})

    with mock.patch.object(modelopt, "convert_to_nvfp4_moe_kernel_format", faulty):
        return run("emulation", "nvfp4", 4, (2, 128, 64))


def run_without_quark(*arguments):
    backend.load(None)
    from vllm.utils.import_utils import _has_module

    _has_module.cache_clear()
    with mock.patch.dict(sys.modules, quark=None):
        try:
            return run(*arguments)
        finally:
            _has_module.cache_clear()


def run_broken(target, error, variant, format):
    with mock.patch(target, side_effect=error):
        return run(variant, format)


def default_dtype():
    return str(torch.get_default_dtype())


def run_with_tuned_folder(folder, configs):
    """The choices of two layers in a row, for each token count."""
    Path(folder, f"E={EXPERTS},N={INTERMEDIATE},device_name=NVIDIA_H200.json").write_text(json.dumps(configs))
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    with mock.patch.dict(os.environ, VLLM_TUNED_CONFIG_FOLDER=folder):
        get_moe_configs.cache_clear()
        choices = [run(None, "bf16", tokens)["choice"] for tokens in (7, 2)]
    get_moe_configs.cache_clear()
    return choices


def surveyed(format, sizes, folder=None):
    """What the tuner learns of a `vllm-triton` layer, with the name of its file."""
    experts = weights(format, *sizes)
    variables = {"VLLM_TUNED_CONFIG_FOLDER": folder} if folder else {}
    with (
        mock.patch.dict(os.environ, variables),
        closing(backend.load("triton")(experts.clone(), Setting(TOP_K, 64))) as layer,
    ):
        return layer.table_name(), layer.survey(experts, [1, 16], 64)


def run_with_table(folder, name, table, format, tokens, sizes):
    Path(folder, name).write_text(json.dumps(table))
    from moebench.backends.vllm.tuning import forget_tables

    with mock.patch.dict(os.environ, VLLM_TUNED_CONFIG_FOLDER=folder):
        forget_tables()
        try:
            return run("triton", format, tokens, sizes)
        finally:
            forget_tables()


def run_with_deep_gemm_scales():
    """As if DeepGEMM were installed, which changes the quantizer ahead of the Triton kernel too."""
    backend.load(None)
    with (
        mock.patch("vllm.utils.deep_gemm.is_deep_gemm_supported", return_value=True),
        mock.patch("vllm.utils.deep_gemm._lazy_init"),
        mock.patch("vllm.utils.deep_gemm._fp8_gemm_nt_impl", object()),
    ):
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        is_deep_gemm_e8m0_used.cache_clear()
        try:
            return run("triton", "fp8-block", 16)
        finally:
            is_deep_gemm_e8m0_used.cache_clear()


def declared_for_aiter(is_fnuz):
    """AITER cannot run here, so this has only what its method would say of itself."""
    backend.load(None)
    from moebench.backends.vllm import departures

    method = mock.Mock(**{"moe_kernel.fused_experts.expects_unquantized_inputs": True})
    with (
        mock.patch.object(departures, "backend_name", return_value="aiter"),
        mock.patch.object(departures.current_platform, "is_fp8_fnuz", return_value=is_fnuz),
    ):
        declared = departures.declaration(weights("fp8-channel"), method)
    return declared and declared.activations


def requantized_as_vllm_does():
    """Whether the weights declared for DeepGEMM are those of vLLM's conversion, and differ from the given ones."""
    backend.load(None)
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    from moebench.backends.engines.departures import requantized

    experts = weights("fp8-block")
    declared, converted = requantized(experts).w1.dequantize(), experts.w1.clone()
    with torch.compiler.set_stance("force_eager"):
        requant_weight_ue8m0_inplace(converted.data, converted.scales)
    return torch.equal(declared, converted.dequantize()) and not torch.equal(declared, experts.w1.dequantize())


def run_monolithic(padded):
    """Puts vLLM's own kind of routing in front of the Triton kernel, as its monolithic kernels have it."""
    build = backend.load(None)
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod as Method

    def routed(method, layer, x, router_logits, input_ids=None):
        shares, ids = router_logits.float().softmax(1).topk(TOP_K)
        return method.apply(layer, x, shares / shares.sum(1, keepdim=True), ids.int(), None, None)

    experts = weights("bf16", EXPERTS, 128, 32)
    draw = draw_for(experts, 5)
    if padded:
        draw = replace(draw, global_ids=torch.full_like(draw.global_ids, -1))
    with (
        mock.patch.multiple(Method, is_monolithic=True, apply_monolithic=routed),
        closing(build(experts.clone(), Setting(TOP_K, 8))) as layer,
    ):
        return judged(call(layer, draw), experts, draw, None)[1], layer.choice(5).notes


def live_after_close(variant, format):
    """Of the tensors of two layers and their workspace: how many there were, and how many outlive `close`."""
    build = backend.load(variant)
    from vllm.v1.worker.workspace import current_workspace_manager

    experts = weights(format)
    gc.disable()
    try:
        layers = [build(experts.clone(), Setting(TOP_K, 8)) for _ in range(2)]
        for layer in layers:
            call(layer, draw_for(experts, 2))
        tensors = [tensor for layer in layers for tensor in layer.routed.parameters()]
        tensors += [tensor for tensor in current_workspace_manager()._current_workspaces if tensor is not None]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.numel()]
        del tensors
        gc.collect()  # Triton's interpreter leaves cycles of its own
        for layer in layers:
            layer.close()
        return len(storages), sum(not storage.expired() for storage in storages)
    finally:
        gc.enable()


def parsed_by_vllm_serve(words):
    """Some of what its own parser and configs make of them."""
    from vllm.config import ParallelConfig, SpeculativeConfig
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from moebench.backends.vllm import engine

    parser = make_arg_parser(FlexibleArgumentParser())
    parsed = parser.parse_args(words)
    validate_parsed_serve_args(parsed)
    target = engine.config_for(engine.Model(128, 128, 2, 1, "float16")).model_config
    speculation = SpeculativeConfig(
        **parsed.speculative_config, target_model_config=target, target_parallel_config=ParallelConfig()
    )
    actions = (parser._option_string_actions[word] for word in words if word.startswith("--"))
    return {
        "deprecated": [each.dest for each in actions if each in parser._deprecated or getattr(each, "deprecated", 0)],
        "prefix_cache": parsed.enable_prefix_caching,
        "kv_bytes": parsed.kv_cache_memory_bytes,
        "traces": parsed.profiler_config.torch_profiler_dir,
        "accepted_drafts": sum(speculation.synthetic_acceptance_rates),
    }
