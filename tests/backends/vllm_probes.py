"""What the tests run inside a process that holds one version of vLLM. Each returns plain facts."""

import gc
import importlib.metadata
import json
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from moebench.backends import vllm as backend
from moebench.backends.base import Draw, Setting
from moebench.formats.facts import error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.layer.reference import reference

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 4, 256, 128, 2


def start():
    backend.load(None)
    return importlib.metadata.version("vllm")


def weights(format, experts=EXPERTS, hidden=HIDDEN, intermediate=INTERMEDIATE):
    return seeded_experts(format_named(format), experts, hidden, intermediate, 0, "cpu")


def draw_for(experts, tokens, ep=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    local, hidden, _ = experts.w2.shape
    x = torch.randn(tokens, hidden, generator=generator).to(getattr(torch, experts.format.dtype))
    logits, ids = torch.randn(tokens, local * ep, generator=generator).topk(TOP_K)
    return Draw(x, logits.softmax(1), torch.where(ids < local, ids, -1).int(), ids.int())


def call(layer, draw):
    with layer.calling(len(draw.x)):
        return layer(*layer.arguments(draw))


def rule_of(layer, experts):
    return (layer.declaration or experts.format).activations


def error_of(out, layer, experts, draw):
    used = layer.declaration.experts(experts) if layer.declaration else experts
    expected = reference(used, draw.x, draw.topk_weights, draw.topk_ids, rule_of(layer, experts))
    return float((out.float() - expected).norm() / expected.norm())


def run(variant, format, tokens=2, sizes=(), **setting):
    """Builds a layer and calls it twice; the first result is judged after the second call."""
    experts, phases = weights(format, *sizes), []
    setting = Setting(TOP_K, 64, enter_phase=phases.append, **setting)
    with closing(backend.load(variant)(experts.clone(), setting)) as layer:
        draws = [draw_for(experts, tokens, setting.ep, seed) for seed in (0, 1)]
        outs = [call(layer, draw) for draw in draws]
        untouched = draw_for(experts, tokens, setting.ep)
        parallel = layer.routed.moe_config.moe_parallel_config
        return {
            "error": max(error_of(out, layer, experts, draw) for out, draw in zip(outs, draws, strict=True)),
            "inputs_kept": all(torch.equal(tensor, vars(untouched)[name]) for name, tensor in vars(draws[0]).items()),
            "choice": layer.choice(tokens),
            "declared": layer.declaration and layer.declaration.text,
            "rule": rule_of(layer, experts),
            "limit": error_limit(rule_of(layer, experts)),
            "method": type(layer.routed.quant_method).__name__,
            "phases": phases,
            "parallel": (parallel.tp_size, parallel.ep_size),
        }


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


def requantized_as_vllm_does():
    """Whether the weights declared for DeepGEMM are those of vLLM's conversion, and differ from the given ones."""
    backend.load(None)
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    from moebench.backends.vllm.selection import requantized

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

    experts = weights("bf16")
    draw = draw_for(experts, 5)
    if padded:
        draw = replace(draw, global_ids=torch.full_like(draw.global_ids, -1))
    with (
        mock.patch.multiple(Method, is_monolithic=True, apply_monolithic=routed),
        closing(build(experts.clone(), Setting(TOP_K, 8))) as layer,
    ):
        return error_of(call(layer, draw), layer, experts, draw), layer.choice(5).notes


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
