"""A layer's weights as an engine would find them in a checkpoint."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from moebench.formats.checkpoints.producers import producer_misfit, producers_of, quantization_config
from moebench.formats.checkpoints.write import write_experts
from moebench.formats.detect import Config
from moebench.formats.weights import Experts

RUN_BYTES = 2**28  # a whole unsharded layer can take tens of GB, in each of several workers on one GPU


def is_gpt_oss(experts: Experts) -> bool:
    return experts.variant == "gpt-oss"


def in_act_order(experts: Experts) -> bool:
    return experts.w1.groups is not None or experts.w2.groups is not None


def producer_for(engine: str, experts: Experts, wanted: str | None) -> str:
    """Raises NotImplementedError for weights that cannot be handed to the engine."""
    format = experts.format
    if wanted and (reason := producer_misfit(format, wanted)):
        raise NotImplementedError(reason)
    if is_gpt_oss(experts):
        return _gpt_oss_producer(engine, experts, wanted)
    if experts.has_biases:
        raise NotImplementedError(f"the {engine.lower()} backend takes biases only with gpt-oss's clamped SwiGLU")
    if wanted == "gpt-oss":
        raise NotImplementedError(f"{engine} runs gpt-oss's layout with its clamped SwiGLU: set variant to gpt-oss")
    if wanted == "deepseek":
        raise NotImplementedError(f"{engine} reads DeepSeek's layout only in that model's file: use compressed-tensors")
    if wanted == "awq" and in_act_order(experts):
        raise NotImplementedError("awq cannot store weights in act-order")
    return wanted or producers_of(format)[0]


def _gpt_oss_producer(engine: str, experts: Experts, wanted: str | None) -> str:
    format = experts.format
    stacking = ("gpt-oss", "transformers") if format.bits == 16 else ("gpt-oss", "quark") * (format.scaling == "mx")
    able = [name for name in stacking if name in producers_of(format) and wanted in (None, name)]
    if not able:
        raise NotImplementedError(
            f"the {engine.lower()} backend takes gpt-oss's experts in 16 bits, and in MXFP4 or MXFP6 from gpt-oss "
            f"or quark; not in {format.name}" + (f" from {wanted}" if wanted else "")
        )
    return able[0]


def config_for(experts: Experts, producer: str, named: bool) -> Config | None:
    """The `quantization_config`: exactly the producer's if the scenario `named` it."""
    config = quantization_config(experts.format, producer, in_act_order(experts))
    if config and experts.format.name == "int8-a16" and not named:
        # compressed-tensors reads both -1 and null as one scale a row. It writes null, on which vLLM 0.24.0 fails.
        config["config_groups"]["group_0"]["weights"]["group_size"] = -1
    return config


def named_tensors(
    experts: Experts, producer: str, scale_shape: str | None, tp: int, ep: int = 1
) -> Iterator[tuple[str, Tensor]]:
    """Unsharded tensors, named like `0.gate_proj.weight`, written a run of experts at a time."""
    count = experts.w1.shape[0]
    step = max(1, RUN_BYTES * count // (tp * (experts.w1.data.nbytes + experts.w2.data.nbytes)))
    for first in range(0, count, step):
        run = experts.map(itemgetter(slice(first, first + step)))
        w1, w2 = (replace(matrix, shape=(len(matrix.data), *matrix.shape[1:])) for matrix in (run.w1, run.w2))
        for name, tensor in write_experts(replace(run, w1=w1, w2=w2), producer, scale_shape, tp).tensors:
            expert, _, rest = name.partition(".")
            # Some kernels take the largest input scale of all ranks' experts, so the other ranks get copies.
            for rank in range(ep if rest.endswith(".input_scale") else 1):
                yield f"{rank * count + first + int(expert)}.{rest}", tensor


def gpt_oss_parameters(experts: Experts) -> Iterator[tuple[str, Tensor]]:
    """This rank's part of each stacked parameter, as an engine's gpt-oss model cuts it: gate and up rows alternate."""
    for stack, matrix, bias in (("w13", experts.w1, experts.w1_bias), ("w2", experts.w2, experts.w2_bias)):
        if bias is None:
            bias = torch.zeros(matrix.shape[:2], device=experts.device)
        for suffix, tensor in (("weight", matrix.data), ("weight_scale", matrix.scales), ("bias", bias)):
            if tensor is not None:
                rows = torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2) if stack == "w13" else tensor
                yield f"{stack}_{suffix}", rows
