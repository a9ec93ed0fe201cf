"""`vllm serve`, from whichever vLLM the side's interpreter finds first."""

import json
from typing import Any

from moebench.serving.launchers.base import HOST, LaunchCommand, Place, ServerSpec, Traits
from moebench.specs import Speculation

_METHODS = {"eagle3": "eagle3", "mtp": "mtp", "draft": "draft_model", "ngram": "ngram"}
_SIZED_BY_USER = ("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--num-gpu-blocks-override", "--config")
_RESHAPED_BY_USER = ("--quantization", "-q", "--dtype", "--hf-overrides", "--cpu-offload", "-tp", "--tensor-parallel")
TRAITS = Traits(2.3e9, 6e9, (*_SIZED_BY_USER, *_RESHAPED_BY_USER), "--max-model-len", ("/sleep?level=1", "/wake_up"))


def launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    program = place.package("vllm")
    command = [place.python, "-m", "vllm.entrypoints.cli.main", "serve", str(spec.model), *flags(spec, place)]
    variables = {"VLLM_NO_USAGE_STATS": "1"} | ({"VLLM_SERVER_DEV_MODE": "1"} if place.sleeps else {})
    profiles = place.profile_folder and not spec.gives("--profiler-config")
    return LaunchCommand(command, program, variables, packages=("vllm",), profile_options={} if profiles else None)


def flags(spec: ServerSpec, place: Place) -> list[str]:
    words = ["--host", HOST, "--port", str(place.port), "--seed", "0", "--enable-prompt-tokens-details"]
    words += ["--generation-config", "vllm"]  # else the checkpoint's own top-k and penalties apply
    if spec.prefix_cache:
        words += ["--enable-prefix-caching"]
    else:
        words += ["--no-enable-prefix-caching", "--mm-processor-cache-gb", "0"]
    words += ["--load-format", "dummy"] if spec.dummy else []
    words += ["--speculative-config", json.dumps(_config(spec.speculation))] if spec.speculation else []
    words += ["--tensor-parallel-size", str(spec.tp)] if spec.tp > 1 else []
    words += ["--enable-sleep-mode"] if place.sleeps else []
    if place.profile_folder and not spec.gives("--profiler-config"):
        profiler = {"profiler": "torch", "torch_profiler_dir": str(place.profile_folder), "ignore_frontend": True}
        profiler |= {"torch_profiler_with_stack": False, "torch_profiler_dump_cuda_time_total": False}
        words += ["--profiler-config", json.dumps(profiler)]
    return [*words, *_limits(spec, place), *spec.arguments]


def _limits(spec: ServerSpec, place: Place) -> list[str]:
    """Given the bytes of its KV cache, vLLM uses the utilization only to refuse a GPU that others are using."""
    words, limits = [], place.limits
    if (limits or spec.gives("--kv-cache-memory-bytes")) and not spec.gives("--gpu-memory-utilization"):
        words += ["--gpu-memory-utilization", "0.01"]
    if limits is None:
        return words
    words += ["--kv-cache-memory-bytes", str(limits.kv_bytes // min(spec.tp, 2))]  # ranks may each hold a whole head
    words += [] if spec.gives("--max-model-len") else ["--max-model-len", str(limits.context)]
    if not spec.gives("--max-num-seqs"):
        words += ["--max-num-seqs", str(max(2, limits.requests))]
        if not spec.gives("--max-cudagraph", "--cudagraph", "-cc", "--compilation-config", "--enforce-eager"):
            words += ["--max-cudagraph-capture-size", "512"]  # its default, which fewer sequences would lower
    return words


def _config(speculation: Speculation) -> dict[str, Any]:
    config: dict[str, Any] = {"method": _METHODS[speculation.method], "num_speculative_tokens": speculation.tokens}
    if speculation.model:
        config["model"] = speculation.model
    if speculation.acceptance:
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": speculation.acceptance}
    return config
