"""What a family's code does around its routed experts, and its config.json leaves unsaid. Needs no torch.

tests/formats/test_blocks.py holds these tables to the blocks that transformers builds. The families that it lacks
follow the source of vLLM, or else of SGLang.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from moebench.formats.detect import Config
from moebench.specs import BlockConfig

GROUPS, SHARED = ("expert_groups", "top_groups"), ("shared_intermediate",)


class BlockFamily(NamedTuple):
    usual: BlockConfig  # what its code does, or the default of a field that its code reads
    needs: tuple[str, ...] = ()  # keys that the config must give
    takes: tuple[str, ...] = ()  # keys that it may give. Any other must agree with `usual`
    names: Mapping[str, tuple[str, ...]] = {}  # by key, the fields that its code reads in place of the common ones
    ignores: tuple[str, ...] = ()  # fields that sound as if they were about the block
    shared_count: int | None = None  # where the code fixes how many experts' width the shared one has
    width_of_each: bool = False  # a field for the shared width gives that of one shared expert, and not of all
    shared_limits: tuple[str, ...] = ()  # fields that list the shared expert's own SwiGLU limit for each layer
    refusal: Callable[[Config], str | None] = lambda fields: None  # the rest of a sentence that starts with the file


def _only(name: str, value: object, otherwise: str) -> Callable[[Config], str | None]:
    return lambda fields: None if fields.get(name, value) == value else f"has {name}: {fields[name]!r:.60}, {otherwise}"


def _cohere_refusal(fields: Config) -> str | None:
    if fields.get("num_shared_experts") and fields.get("shared_expert_combination_strategy") != "sum":
        return "has no shared_expert_combination_strategy: sum, and no block averages the shared and routed outputs"
    if fields.get("expert_selection_fn") != "sigmoid" and fields.get("norm_topk_prob") is False:
        return "has norm_topk_prob: false with a softmax, which vLLM follows and transformers does not"
    return None


def _intern_refusal(fields: Config) -> str | None:
    if (groups := fields.get("router_n_groups", 1)) in (-1, 0, 1):
        return None
    return f"has router_n_groups: {groups!r:.60}, and no block takes equally many experts from each group"


def _mistral_refusal(fields: Config) -> str | None:
    biased = _only("use_load_balancing_bias", False, "which vLLM does not follow")
    return biased(fields) or _only("renorm_strategy", "WEIGHTS", "which vLLM does not follow")(fields)


def _hunyuan_refusal(fields: Config) -> str | None:
    """In transformers, the shared expert is always there, and has intermediate_size."""
    built = {
        "use_mixed_mlp_moe": True,
        "num_shared_expert": 1,
        "moe_intermediate_size": fields.get("intermediate_size"),
    }
    for name, value in built.items():
        given = fields.get(name, value)
        if any(each != value for each in (given if isinstance(given, list) else [given])):
            return f"has {name}: {given!r:.60}, with which implementations build different shared experts"
    return None


_BIASED, _UNNORMALIZED = BlockConfig(scoring="sigmoid", router_bias="scores"), BlockConfig(renormalize=False)
_NORM, _SCALE = ("renormalize",), ("routed_scale",)
_DEEPSEEK = (*GROUPS, *_NORM, *_SCALE, *SHARED)
_LING = {"scoring": ("score_function",), "router_bias": ("moe_router_enable_expert_bias",)}
_BEST_TWO = _only("n_group", 1, "and a group counts as its best two experts, which a block's does only with a bias")
FAMILIES = {  # by a pattern for the whole model_type
    "mixtral|minimax|granitemoe|qwen3_vl_moe|minicpm|iquest_q1": BlockFamily(BlockConfig()),
    "sdar_moe": BlockFamily(BlockConfig(), _NORM),
    "interns1_pro": BlockFamily(BlockConfig(), _NORM, ignores=("router_n_groups",), refusal=_intern_refusal),
    "step3": BlockFamily(
        _UNNORMALIZED,
        SHARED,
        _NORM,
        {"renormalize": ("norm_expert_weight",), "shared_width": ("share_expert_dim",)},
    ),
    "granitemoeshared|granitemoehybrid|granitemoe_swa": BlockFamily(BlockConfig(), SHARED),
    "gpt_oss|openai_privacy_filter": BlockFamily(BlockConfig(router_bias="logits")),
    "jamba": BlockFamily(_UNNORMALIZED),
    "qwen3_moe|qwen3_omni_moe|olmoe|flex_olmo": BlockFamily(_UNNORMALIZED, takes=_NORM),
    "mellum": BlockFamily(BlockConfig(), takes=_NORM),
    "lara_mini": BlockFamily(BlockConfig(), SHARED, _NORM),
    "qwen2_moe|qwen3_next": BlockFamily(BlockConfig(shared_gate=True), (*_NORM, *SHARED)),
    "qwen3_5_moe": BlockFamily(BlockConfig(shared_gate=True), SHARED),
    "qwen4_exp|qwen4_moe|interns2_mobius": BlockFamily(BlockConfig(shared_gate=True), SHARED, _NORM),
    "aria": BlockFamily(BlockConfig(), SHARED, names={"shared_count": ("moe_num_shared_experts",)}),
    "ernie4_5_moe|ernie4_5_vl_moe": BlockFamily(
        BlockConfig(router_bias="scores"),
        SHARED,
        names={"scoring": ("moe_gate_act",), "shared_count": ("moe_num_shared_experts",)},
        refusal=_only("use_bias", False, "and a block's shared expert has no biases"),
    ),
    "dbrx": BlockFamily(
        BlockConfig(),
        _NORM,  # null means no norm, and a missing field means the sum
        names={"renormalize": ("moe_normalize_expert_weights",)},
        refusal=_only("moe_normalize_expert_weights", 1, "and a block divides its weights by no norm but their sum"),
    ),
    "hunyuan_v1_moe": BlockFamily(
        BlockConfig(), ignores=("num_shared_expert",), shared_count=1, refusal=_hunyuan_refusal
    ),
    "cohere2_moe": BlockFamily(
        BlockConfig(),
        takes=("scoring", *_NORM, *SHARED),
        names={"scoring": ("expert_selection_fn",)},
        ignores=("shared_expert_combination_strategy",),
        refusal=_cohere_refusal,
    ),
    "mistral4": BlockFamily(BlockConfig(), SHARED, (*_NORM, *_SCALE), refusal=_BEST_TWO),
    "mistral_large4": BlockFamily(BlockConfig(), SHARED, _SCALE, refusal=_BEST_TWO),
    "mistral_large3": BlockFamily(
        BlockConfig(),
        SHARED,
        _SCALE,
        {"routed_scale": ("routed_scale", "routed_scaling_factor")}
        | {"expert_groups": ("num_expert_groups",), "top_groups": ("num_expert_groups_per_tok",)},
        ("route_every_n",),
        refusal=_mistral_refusal,
    ),
    "deepseek": BlockFamily(_UNNORMALIZED, SHARED, _NORM),
    "deepseek_v2|deepseek_ocr2|unlimited-ocr|unlimited_ocr": BlockFamily(_UNNORMALIZED, SHARED, (*_SCALE, *GROUPS)),
    "deepseek_v3|deepseek_v32|kimi_k2|glm4_moe|glm4_moe_lite|glm4v_moe|glm_moe_dsa|glm5_next|dots1|solar_open"
    "|exaone_moe|nemotron_h|xing4_0": BlockFamily(_BIASED, _DEEPSEEK),
    "kimi_linear": BlockFamily(_BIASED, _DEEPSEEK, ("latent_norm",)),
    "axk2|minicpm5_moe": BlockFamily(_BIASED, (*_SCALE, *SHARED), (*GROUPS, *_NORM)),
    "param2moe|sarvam_mla|sarvam_moe": BlockFamily(
        _BIASED, (*_SCALE, *SHARED), (*GROUPS, *_NORM), _LING, ("moe_shared_expert_intermediate_size",)
    ),
    "dots3_note": BlockFamily(
        _BIASED,
        SHARED,
        (*GROUPS, *_NORM, *_SCALE),
        {"shared_width": ("shared_experts_intermediate_size",)},
        width_of_each=True,
    ),
    "bailing_moe": BlockFamily(
        BlockConfig(), (*_NORM, *SHARED), ("scoring", "router_bias", *GROUPS, *_SCALE), _LING, width_of_each=True
    ),
    "llada2_moe": BlockFamily(
        BlockConfig(),
        (*_NORM, *SHARED),
        ("scoring", "router_bias", *GROUPS, *_SCALE),
        _LING,
        width_of_each=True,
        refusal=_only("expert_capacity", None, "and no block limits the experts that neighbouring tokens may use"),
    ),
    "k2_horizon|xllm": BlockFamily(
        _BIASED,
        ("scoring", "router_bias", *_NORM, *_SCALE, *SHARED),
        names={"scoring": ("router_score_func",), "router_bias": ("moe_gate_bias",)}
        | {"routed_scale": ("router_scaling_factor",)},
    ),
    "alice_ai": BlockFamily(
        replace(_BIASED, shared_gate=True),
        SHARED,
        _NORM,
        {"scoring": ("router_score_function",), "router_bias": ("router_bias_correction",)},
    ),
    "pangu_ultra_moe|pangu_pro_moe_v2": BlockFamily(
        BlockConfig(scoring="sigmoid"),
        (*_NORM, *_SCALE, *SHARED),
        ("router_bias",),
        {"router_bias": ("router_enable_expert_bias",)},
    ),
    "bailing_hybrid": BlockFamily(
        _BIASED,
        (*GROUPS, *_SCALE, *SHARED),
        names=_LING,
        width_of_each=True,
        shared_limits=("share_expert_swiglu_limit_list", "swiglu_limits_shared"),
    ),
    "beam": BlockFamily(_BIASED, (*GROUPS, *_SCALE), _NORM),
    "mimo_v2_flash|mimo_v2": BlockFamily(_BIASED, takes=(*GROUPS, *_NORM)),
    "afmoe": BlockFamily(
        _BIASED,
        SHARED,
        _SCALE,
        {"scoring": ("score_func",), "renormalize": ("route_norm",), "routed_scale": ("route_scale",)}
        | {"expert_groups": ("num_expert_groups",), "top_groups": ("num_limited_groups",)},
    ),
    "lfm2_moe": BlockFamily(
        _BIASED, takes=("router_bias", *_NORM, *_SCALE), names={"router_bias": ("use_expert_bias",)}
    ),
    "hy_v3": BlockFamily(
        _BIASED,
        (*_SCALE, *SHARED),
        names={"scoring": ("moe_router_use_sigmoid",), "router_bias": ("moe_router_enable_expert_bias",)}
        | {"renormalize": ("route_norm",), "routed_scale": ("router_scaling_factor",)},
    ),
    "inkling2|inkling2_loop": BlockFamily(_BIASED, _SCALE, names={"routed_scale": ("route_scale",)}),
    "laguna": BlockFamily(
        _BIASED,
        SHARED,
        _SCALE,
        {"routed_scale": ("moe_routed_scaling_factor",)},
        ("gating", "gating_types"),  # of attention
        refusal=_only("moe_router_logit_softcapping", 0, "and no block caps its router's logits"),
    ),
    "step3p5|step3p7|step5": BlockFamily(
        _BIASED,
        SHARED,
        _SCALE,
        {"scoring": ("moe_router_activation",), "router_bias": ("use_moe_router_bias",)}
        | {"renormalize": ("norm_expert_weight",), "routed_scale": ("moe_router_scaling_factor",)}
        | {"shared_width": ("share_expert_dim", "share_expert_dims")},
        shared_limits=("swiglu_limits_shared",),
    ),
    "flint": BlockFamily(BlockConfig(scoring="sigmoid"), SHARED, _NORM, {"scoring": ("router_score_function",)}),
    "deepseek_v4|deepseek_v41|deepseek_ref": BlockFamily(
        BlockConfig(scoring="sqrtsoftplus", router_bias="scores"), _SCALE, ("scoring",), shared_count=1
    ),
    "minimax_m2": BlockFamily(_BIASED, ignores=("shared_moe_mode",)),
    "minimax_m3|minimax_m3_vl": BlockFamily(_BIASED, (*_SCALE, *SHARED)),
    "llama4": BlockFamily(BlockConfig(scoring="sigmoid", renormalize=False), shared_count=1),
}
_GEMMA = "a router with a norm and a learned scale for each expert"
_LACKING = {  # what the family has and no block has, by a pattern for the whole model_type
    "gemma4.*|diffusion_gemma.*": _GEMMA,
    "axk1": "a norm after the sum of its shared and routed experts",
    "ernie5_5_moe": "a router with two sets of logits and a learned scale for each expert",
    "grok": "a soft cap on its router's logits",
    "hy_v4|hy_v4_vl|hy_v4_flash": "a shared expert without the routed experts' SwiGLU limit",
    "inkling": "a router that weighs the shared experts together with the chosen ones",
    "jetmoe": "a bias on the experts' summed output",
    "kolibri1|kolibri1_1": "a bias on the logits that moves the choice but not the weights",
    "longcat_flash": "zero experts that return their input",
    "nemotron_shortcut": "a shared expert that reads other hidden states than the routed ones",
    "phimoe": "a sparse mixer for a router",
    "switch_transformers": "a capacity for each expert, beyond which it drops tokens",
    "zaya": "an MLP for a router, with a state from the layer before",
}


def _lacks(what: str) -> str:
    return f"has {what}, which no block has"


GEMMA_ROUTER = _lacks(_GEMMA)


def block_family(name: str) -> BlockFamily | None:
    return next((family for pattern, family in FAMILIES.items() if re.fullmatch(pattern, name)), None)


def why_inexpressible(name: str) -> str | None:
    return next((_lacks(what) for pattern, what in _LACKING.items() if re.fullmatch(pattern, name)), None)
