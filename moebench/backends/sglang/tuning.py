"""Asks SGLang which tuned files a layer looks for, and what it would launch at each batch size."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
from sglang.kernels.ops.moe import fused_moe_triton_kernels as kernels
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as tables

from moebench.backends.base import Survey
from moebench.backends.engines.lookup import ConfigLookup, first_lookup
from moebench.backends.tuned import Config, joined, steps_of, triton_folder


def watch_lookup(call: Callable[[], object]) -> ConfigLookup:
    forget_tables()
    if (lookup := first_lookup(call)) is None:
        raise NotImplementedError("SGLang looks for no tuned file in this call")
    return lookup


def forget_tables() -> None:
    tables.get_moe_configs.cache_clear()


def table_name(lookup: ConfigLookup) -> str:
    """Of gate and up's file, below the folder that SGLANG_MOE_CONFIG_DIR names."""
    return f"configs/{triton_folder(triton.__version__)}/{lookup.file}"


def survey(lookup: ConfigLookup, sizes: list[int], limit: int, warning: str | None) -> Survey:
    dtype, block = lookup.arguments["dtype"], lookup.arguments["block_shape"]
    # The versions with TMA for gate and up also have it in 16 bits. Before them, it is for blocks of FP8 alone.
    for_both = "up_moe_use_tma" in inspect.getsource(fused_moe)
    suits_tma = bool(dtype == "fp8_w8a8" and block) or (dtype is None and for_both)
    is_hopper_or_later = not torch.version.hip and torch.cuda.get_device_capability()[0] >= 9
    has_tma = suits_tma and is_hopper_or_later and kernels.support_tensor_descriptor()
    own = (tables.get_moe_configs(**lookup.table_key | {"down_moe": down}) or () for down in (False, True))
    return Survey(
        steps=steps_of(partial(_entry, lookup), limit),
        keys=sorted({size for table in own for size in table}),
        starts=[_entry(lookup, tokens) for tokens in sizes],
        facts={
            "dtype": dtype,
            "block": block and list(block),
            "cuda_up_to": 0,
            "down_tma": has_tma,
            "up_tma": has_tma and for_both,
        },
        sources=[Path(module.__file__) for module in (fused_moe, kernels)],
        warning=warning,
    )


def _entry(lookup: ConfigLookup, tokens: int) -> Config:
    up, (down, _) = tables.try_get_optimal_moe_config(**lookup.arguments, M=tokens)
    return joined(up, down or up)
