"""What a config.json says about a decoder. NotImplementedError names whatever is left to real servers."""

from dataclasses import dataclass, replace
from typing import Any

from moebench.errors import InputError
from moebench.formats.detect import SIZE_FIELDS, Config, family_of, moe_layers_of, text_config
from moebench.formats.model_layer import layer_of
from moebench.formats.variants import SWIGLU, Variant

MOE_FAMILIES = ("qwen3_moe", "mixtral", "olmoe", "granitemoe")
DENSE_FAMILIES = ("qwen3", "llama", "mistral", "granite")  # as drafters
ELSEWHERE = "use a real server, such as vllm"


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    vocabulary: int
    context: int  # the most positions that it attends to in full
    heads: int
    kv_heads: int
    head_size: int
    rope_base: float
    epsilon: float
    dense_width: int
    moe_layers: tuple[int, ...]
    experts: int
    expert_width: int
    top_k: int
    renormalizes: bool  # the chosen experts' weights sum to 1
    qk_norm: str | None  # over each `head`, or the `whole` projection
    qkv_limit: float | None
    tied_head: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    variant: Variant = SWIGLU  # its activation is also that of the dense layers


def architecture_of(config: Config, families: tuple[str, ...] = MOE_FAMILIES) -> Architecture:
    if reason := _refusal(config, families):
        raise NotImplementedError(f"{reason}: {ELSEWHERE}")
    family = family_of(config)
    sparse = family in MOE_FAMILIES

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if type(value) is not int or value < 1:
            raise InputError(f"the model's config.json needs a positive whole {' or '.join(keys)}. Mend the file.")
        return value

    def number(key: str, default: float, source: Config = config) -> float:
        value = default if source.get(key) is None else source[key]
        if type(value) not in (int, float) or not value > 0:
            raise InputError(f"the model's config.json needs a positive number as {key}. Mend the file.")
        return float(value)

    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    head_size, context = size("head_dim", default=hidden // heads), size("max_position_embeddings")
    if config.get("use_sliding_window", not family.startswith("qwen3")):
        context = min(context, size("sliding_window", default=context))
    granite = family.startswith("granite")
    architecture = Architecture(
        layers=layers,
        hidden=hidden,
        vocabulary=size("vocab_size"),
        context=context,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=head_size,
        rope_base=number("rope_theta", number("rope_theta", 1e6 if family == "mixtral" else 1e4), _rope(config)),
        epsilon=number("rms_norm_eps", 1e-5 if family in ("mixtral", "olmoe") else 1e-6),
        dense_width=size("intermediate_size"),
        moe_layers=moe_layers_of(config) if sparse else (),
        experts=size(*SIZE_FIELDS["experts"]) if sparse else 0,
        expert_width=size(*SIZE_FIELDS["intermediate"]) if sparse else 0,
        top_k=size(*SIZE_FIELDS["top_k"]) if sparse else 0,
        renormalizes=family in ("mixtral", "granitemoe") or bool(config.get("norm_topk_prob")),
        qk_norm="head" if family.startswith("qwen3") else "whole" if family == "olmoe" else None,
        qkv_limit=number("clip_qkv", 1) if config.get("clip_qkv") else None,
        tied_head=bool(config.get("tie_word_embeddings")),
        attention_scale=number("attention_multiplier", 1) if granite else head_size**-0.5,
        embedding_scale=number("embedding_multiplier", 1),
        residual_scale=number("residual_multiplier", 1),
        logit_scale=1 / number("logits_scaling", 1),
        variant=layer_of(config).variant,
    )
    if heads % architecture.kv_heads or head_size % 2 or architecture.top_k > architecture.experts:
        raise InputError("the heads or experts in the model's config.json do not fit together. Mend the file.")
    return architecture


@dataclass(frozen=True)
class Eagle3Architecture:
    layer: Architecture
    taps: tuple[int, ...]  # the target's layers whose input it reads
    draft_vocabulary: int
    norm_before_residual: bool
    norm_output: bool
    norm_before_fc: bool
    fc_norm: bool


def eagle3_architecture(config: Config, target: Architecture) -> Eagle3Architecture:
    """From a config as SpecForge or speculators writes it."""
    nested = config.get("transformer_layer_config")
    layer = architecture_of({"model_type": "llama", "num_hidden_layers": 1} | (nested or config), DENSE_FAMILIES)
    options: dict[str, Any] = config | (config.get("eagle_config") or {})
    taps = tuple(options.get("eagle_aux_hidden_state_layer_ids") or (2, target.layers // 2, target.layers - 3))
    if layer.layers > 1:
        raise NotImplementedError(f"this EAGLE3 head has {layer.layers} layers, and not one: {ELSEWHERE}")
    if (layer.hidden, layer.vocabulary) != (target.hidden, target.vocabulary):
        raise InputError("the EAGLE3 head has another hidden size or vocabulary than the model. Give the model's own.")
    if len(set(taps)) < len(taps) or not set(taps) <= set(range(target.layers)):
        raise InputError(f"the EAGLE3 head reads the layers {list(taps)} of {target.layers}. Give a deeper model.")
    return Eagle3Architecture(
        replace(layer, context=target.context),
        tuple(sorted(taps)),
        int(config.get("draft_vocab_size") or layer.vocabulary),
        bool(options.get("norm_before_residual", nested is not None)),
        *(bool(options.get(key)) for key in ("norm_output", "norm_before_fc", "fc_norm")),
    )


def _refusal(config: Config, families: tuple[str, ...]) -> str | None:
    text, family = text_config(config), family_of(config)
    lacking = {
        "vision": "vision_config" in config,
        "linear attention": "linear_attention" in (text.get("layer_types") or ()) or "linear_conv_kernel_dim" in text,
    }
    if any(lacking.values()):
        return f"the built-in server has no {' and no '.join(name for name in lacking if lacking[name])}"
    if family not in families:
        return f"the built-in server runs {', '.join(families)}, and this model is {family or 'of no stated type'}"
    if (scaling := _rope(config).get("rope_type") or _rope(config).get("type")) not in (None, "default"):
        return f"the built-in server has no {scaling} rope scaling"
    if config.get("attention_bias") or config.get("mlp_bias"):
        return "the built-in server has no biases"
    layers = [layer_of(config, index) for index in moe_layers_of(config) or [0]]
    # A size that is missing or malformed is an error of the file's, and a dense drafter has no experts at all.
    if doubt := next((text for key, text in layers[0].doubts.items() if key in (*layers[0].sizes, "variant")), None):
        return f"the model's config.json {doubt}"
    if layers[0].model_hidden or layers[0].variant.weight_on_input or any(layer != layers[0] for layer in layers):
        return "the built-in server has no latent experts, no routing weights on the input, and no layers that differ"
    return None


def _rope(config: Config) -> Config:
    found = config.get("rope_scaling") or config.get("rope_parameters")
    return found if isinstance(found, dict) else {}
