"""Asks vLLM which tuned file a layer looks for, and what it would launch at each batch size."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from moebench.backends.base import Survey
from moebench.backends.engines.lookup import ConfigLookup, first_lookup
from moebench.backends.tuned import Config, steps_of
from moebench.backends.vllm import selection


class Lookup(ConfigLookup):
    def config(self, tokens: int) -> Config:
        config = dict(fused_moe.try_get_optimal_moe_config(**self.arguments, M=tokens))
        # 0.24.0 leaves it out for the CUDA kernel, but in a file that entry may also reach the Triton one.
        config.setdefault("GROUP_SIZE_M", 1)
        return config

    def uses_cuda_kernel(self, tokens: int) -> bool:
        dtype, block, experts = self.arguments["dtype"], self.arguments["block_shape"], self.arguments["w2_shape"][0]
        functional = self.caller == "fused_experts_impl"  # which has a CUDA kernel for small int4 batches
        if not (functional and dtype == "int4_w4a16" and block):
            return False
        return bool(fused_moe.should_moe_wna16_use_cuda(tokens * self.arguments["top_k"], block[1], experts, 4))


def watch_lookup(call: Callable[[], object]) -> Lookup:
    forget_tables()
    if (seen := first_lookup(call)) is None:
        raise NotImplementedError("vLLM looks for no tuned file in this call, as when VLLM_BATCH_INVARIANT is set")
    return Lookup(**vars(seen))


def forget_tables() -> None:
    fused_moe.get_moe_configs.cache_clear()


def survey(lookup: Lookup, sizes: list[int], limit: int, warning: str | None) -> Survey:
    block = lookup.arguments["block_shape"]
    return Survey(
        steps=steps_of(lookup.config, limit),
        keys=sorted(fused_moe.get_moe_configs(**lookup.table_key) or ()),
        starts=[lookup.config(tokens) for tokens in sizes],
        facts={
            "dtype": lookup.arguments["dtype"],
            "block": block and list(block),
            "cuda_up_to": max(filter(lookup.uses_cuda_kernel, range(1, limit + 1)), default=0),
        },
        sources=[Path(fused_moe.__file__), Path(inspect.getfile(TritonExperts))],
        warning=warning,
    )


def unread_by(default_method: Any, flag: str) -> str | None:
    """A warning, unless the kernel that vLLM picks by itself reads the file. `flag` makes a server use Triton."""
    name, experts = selection.backend_name(default_method), getattr(default_method, "experts_cls", None) or object
    if name == "triton" or issubclass(experts, TritonExperts):
        return None
    falls_back = experts.__name__.startswith("TritonOr")
    reads = "reads this file only where it falls back to Triton" if falls_back else "never reads this file"
    return f"vLLM's default kernel for this format is {name}, which {reads}. A server needs {flag} to use it."
