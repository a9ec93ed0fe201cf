"""What an SGLang server sets up around its layers: its resolved arguments, its process groups and its rank."""

import inspect
import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.moe.utils import MoeRunnerBackend, initialize_moe_config
from sglang.srt.model_loader.weight_utils import get_quant_config
from sglang.srt.server_args import ServerArgs

from moebench.backends.engines.calls import start_only_rank
from moebench.backends.engines.model import ServedModel


@dataclass(frozen=True)
class Model(ServedModel):
    runner: str = "auto"


@cache
def start() -> None:
    _publish(ServerArgs(model_path="dummy"))
    start_only_rank()
    init_distributed_environment(world_size=1, rank=0, local_rank=torch.cuda.current_device(), backend="gloo")
    initialize_model_parallel()


@lru_cache(maxsize=1)
def serve(model: Model) -> Any:
    """Makes this process a server of that model, until the next call. Returns its `QuantizationConfig`, or None."""
    runners = [runner.value for runner in MoeRunnerBackend]
    if model.runner not in runners:
        raise NotImplementedError(f"SGLang has no MoE runner {model.runner}. It has {', '.join(runners)}")
    serve.cache_clear()  # a refusal below leaves the process a server of neither model
    with TemporaryDirectory(prefix="moebench-sglang-") as folder:
        Path(folder, "config.json").write_text(json.dumps(_config_of(model)))
        arguments = ServerArgs(
            model_path=folder,
            skip_tokenizer_init=True,
            dtype=model.dtype,
            quantization=model.quantization,
            moe_runner_backend=model.runner,
            # Nothing attends or samples, and these two need no further library.
            attention_backend="triton",
            sampling_backend="pytorch",
        )
        _publish(arguments)
        initialize_moe_config(*[arguments][: len(inspect.signature(initialize_moe_config).parameters)])
        config = ModelConfig.from_server_args(arguments)
        return get_quant_config(config, LoadConfig(), {}) if config.quantization else None


def as_first_rank(tp: int, ep: int) -> AbstractContextManager[None]:
    """SGLang then sees that many ranks, though the process groups have one."""
    if tp * ep == 1:
        return nullcontext()
    sizes = {"tp_size": tp * ep, "attn_tp_size": tp * ep, "moe_tp_size": tp, "moe_ep_size": ep}
    widths = {"tp_group": tp * ep, "attn_tp_group": tp * ep, "moe_ep_group": ep}  # which it compares with those
    device = torch.device("cuda", torch.cuda.current_device())
    groups = {name: SimpleNamespace(world_size=width, device=device) for name, width in widths.items()}
    context: AbstractContextManager[None] = runtime_context.get_parallel().override(**sizes, **groups)
    return context


def _publish(arguments: Any) -> None:
    ranks = {}
    if hasattr(runtime_context, "SpawnRanks"):
        ranks["ranks"] = runtime_context.SpawnRanks(world_rank=0, gpu_id=torch.cuda.current_device())
    runtime_context.publish(arguments, role="scheduler", **ranks)


def _config_of(model: Model) -> dict[str, Any]:
    """SGLang's default runner depends on the architecture. Qwen3's stands for all but gpt-oss."""
    qwen = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": model.experts}
    gpt_oss = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_local_experts": model.experts}
    quantization_config = json.loads(model.quantization_config)
    return {
        **(gpt_oss if model.gpt_oss else qwen),
        **({"quantization_config": quantization_config} if quantization_config else {}),
        "dtype": model.dtype,
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "moe_intermediate_size": model.intermediate,
        "num_experts_per_tok": model.top_k,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 128,
    }
