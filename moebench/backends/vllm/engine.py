"""What a vLLM server sets up around its layers: the engine's config, process groups and the shared workspace."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
import vllm.ir
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models.registry import ModelRegistry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from moebench.backends.engines.calls import start_only_rank
from moebench.backends.engines.model import ServedModel

SERVER_BATCH = 8192  # a server's default on large GPUs; some kernels are tuned up to this limit


@dataclass(frozen=True)
class Model(ServedModel):
    moe_backend: str = "auto"
    expert_parallel: bool = False
    max_tokens: int = SERVER_BATCH
    weight_on_input: bool = False
    activation: tuple[tuple[str, Any], ...] = (("activation", "silu"),)  # as arguments of the layer


class MoebenchForCausalLM(torch.nn.Module):
    """Has the methods by which vLLM knows a text model, and is never built.

    vLLM inspects its own architectures in a subprocess, which takes as long as importing it again.
    """

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


@cache
def start() -> None:
    ModelRegistry.register_model(MoebenchForCausalLM.__name__, MoebenchForCausalLM)
    config = config_for(Model(hidden=128, intermediate=128, experts=2, top_k=1, dtype="float16"))
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    start_only_rank()
    with set_current_vllm_config(config):
        init_distributed_environment(world_size=1, rank=0, local_rank=device().index or 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
    if device().type == "cuda":
        # vLLM wraps this function, and moves the thread to a stream of its own if it has seen none set.
        torch.cuda.set_stream(torch.cuda.current_stream())
    renew_workspace()


def device() -> torch.device:
    kind = current_platform.device_type
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.accelerator.current_device_index())


def renew_workspace() -> None:
    """Frees the scratch memory that all layers share. It grows again in the next eager call."""
    reset_workspace_manager()
    init_workspace_manager(device())


@lru_cache(maxsize=4)
def config_for(model: Model) -> Any:
    """The `VllmConfig` of a server for that model. Its TP stays 1, since vLLM refuses more than there are cards."""
    fields = {
        "architectures": [MoebenchForCausalLM.__name__],
        "model_type": "gpt_oss" if model.gpt_oss else "qwen3_moe",
        "dtype": model.dtype,
        "hidden_size": model.hidden,
        "moe_intermediate_size": model.intermediate,
        "num_experts": model.experts,
        "num_experts_per_tok": model.top_k,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
    }
    if quantization_config := json.loads(model.quantization_config):
        fields["quantization_config"] = quantization_config
    with tempfile.TemporaryDirectory(prefix="moebench-vllm-") as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        arguments = EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            dtype=model.dtype,
            quantization=model.quantization,
            moe_backend=model.moe_backend,
            enable_expert_parallel=model.expert_parallel,
            max_model_len=SERVER_BATCH,
            max_num_batched_tokens=max(model.max_tokens, SERVER_BATCH),
        )
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
