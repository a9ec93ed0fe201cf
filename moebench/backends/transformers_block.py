"""The MoE block of a transformers model, around one of that library's experts modules."""

import importlib
import inspect
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moebench.formats.block import Block
from moebench.formats.weights import Experts
from moebench.specs import BlockConfig


class BlockModule(NamedTuple):
    family: str
    config_class: str
    module_class: str
    computes: BlockConfig
    free: tuple[str, ...] = ()  # the keys that its config can set
    shared: tuple[str, ...] = ()  # the variants that its shared expert can have, if it has one


_BIASED = BlockConfig(scoring="sigmoid", router_bias="scores")
_GROUPED = ("expert_groups", "top_groups", "routed_scale")
_GATED = ("swiglu", "geglu", "geglu-tanh")
MODULES = (  # the first that can compute a block runs it
    BlockModule("qwen3_moe", "Qwen3MoeConfig", "Qwen3MoeSparseMoeBlock", BlockConfig(), ("renormalize",)),
    BlockModule(
        "qwen3_5_moe", "Qwen3_5MoeTextConfig", "Qwen3_5MoeSparseMoeBlock", BlockConfig(shared_gate=True), (), _GATED
    ),
    BlockModule(
        "qwen2_moe", "Qwen2MoeConfig", "Qwen2MoeSparseMoeBlock", BlockConfig(shared_gate=True), ("renormalize",), _GATED
    ),
    BlockModule("gpt_oss", "GptOssConfig", "GptOssMLP", BlockConfig(router_bias="logits")),
    BlockModule("deepseek_v2", "DeepseekV2Config", "DeepseekV2Moe", BlockConfig(renormalize=False), _GROUPED, _GATED),
    BlockModule("deepseek_v3", "DeepseekV3Config", "DeepseekV3MoE", _BIASED, (*_GROUPED, "renormalize"), _GATED),
    BlockModule(
        "deepseek_v4",
        "DeepseekV4Config",
        "DeepseekV4SparseMoeBlock",
        _BIASED,
        ("scoring", "routed_scale"),
        ("swiglu-clamp",),
    ),
    BlockModule(
        "nemotron_h",
        "NemotronHConfig",
        "NemotronHMoE",
        _BIASED,
        (*_GROUPED, "renormalize", "model_hidden"),
        ("relu", "relu2"),
    ),
    BlockModule("minimax_m2", "MiniMaxM2Config", "MiniMaxM2SparseMoeBlock", _BIASED),
    BlockModule(
        "minimax_m3_vl",
        "MiniMaxM3VLTextConfig",
        "MiniMaxM3VLSparseMoeBlock",
        _BIASED,
        ("routed_scale",),
        ("swigluoai",),
    ),
)


def block_module(experts: Experts, routed: torch.nn.Module, activation_fields: dict[str, Any]) -> torch.nn.Module:
    """With `routed` as its experts. Raises NotImplementedError if no model has such a block."""
    block = experts.block
    assert block
    if len(block.router) != experts.w1.shape[0]:
        raise NotImplementedError("a block of transformers needs several processes for ep")
    kind = next((kind for kind in MODULES if _computes(kind, block.config, experts.variant)), None)
    if kind is None:
        raise NotImplementedError("the transformers backend knows no module with this router and shared expert")
    try:
        source = importlib.import_module(f"transformers.models.{kind.family}.modeling_{kind.family}")
        make = getattr(source, kind.module_class)
    except (ModuleNotFoundError, AttributeError):
        raise NotImplementedError(f"this transformers has no {kind.module_class}, which is this block") from None
    config = getattr(source, kind.config_class)()
    vars(config).update(activation_fields | _fields(block))  # past the validation of a whole model
    with torch.device("meta"):
        module: torch.nn.Module = make(config, 0) if "layer_idx" in inspect.signature(make).parameters else make(config)
    del module.experts
    module.load_state_dict(block_tensors(block, list(module.state_dict())), assign=True)
    module.experts = routed
    return module.requires_grad_(False).eval()


def block_tensors(block: Block, names: list[str]) -> dict[str, Tensor]:
    """For those names of a module's own tensors that transformers' models give them."""
    w1, gated = block.shared_w1, any(name.endswith("gate_proj.weight") for name in names)
    gate, up = w1.chunk(2) if gated and w1 is not None else (None, w1)
    by_ending = {
        ("gate.weight", "router.weight"): block.router,
        ("router.bias",): block.logit_bias,
        ("e_score_correction_bias",): block.score_bias,
        ("gate_proj.weight",): gate,
        ("up_proj.weight",): up,
        ("gate_up_proj.weight",): w1,
        ("down_proj.weight",): block.shared_w2,
        ("shared_expert_gate.weight",): block.shared_gate,
        ("fc1_latent_proj.weight",): block.latent_in,
        ("fc2_latent_proj.weight",): block.latent_out,
    }
    return {
        name: tensor
        for endings, tensor in by_ending.items()
        for name in names
        if tensor is not None and any(f".{name}".endswith(f".{ending}") for ending in endings)
    }


def _computes(kind: BlockModule, config: BlockConfig, variant: str) -> bool:
    if config.scoring == "softmax" and "scoring" in kind.free:  # it takes a function of each logit alone
        return False
    own = replace(kind.computes, **{key: getattr(config, key) for key in (*kind.free, "shared_intermediate")})
    return own == config and (variant in kind.shared if config.shared_intermediate else not kind.shared)


def _fields(block: Block) -> dict[str, Any]:
    """The block's own experts are replaced, so every width is that of the shared one."""
    config, (experts, width) = block.config, block.router.shape
    widths = ("intermediate", "moe_intermediate", "shared_intermediate", "shared_expert_intermediate")
    return {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **{f"{name}_size": config.shared_intermediate or 1 for name in (*widths, "moe_shared_expert_intermediate")},
        "hidden_size": width,
        "moe_latent_size": None if block.latent_in is None else len(block.latent_in),
        "num_experts_per_tok": block.top_k,
        "n_shared_experts": 1,
        "scoring_func": config.scoring,
        "topk_method": "group_limited_greedy" if config.expert_groups > 1 else "greedy",  # read by DeepSeek-V2 alone
        "n_group": config.expert_groups,
        "topk_group": config.top_groups,
        "norm_topk_prob": config.renormalize,
        "routed_scaling_factor": config.routed_scale,
        "mlp_layer_types": ["moe"],
    }
