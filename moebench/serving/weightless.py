"""Model folders without weights, for `weights: dummy` with nothing downloaded: a config and a word-level tokenizer."""

import json
from pathlib import Path

from moebench.formats.detect import SIZE_FIELDS, Config, text_config
from moebench.serving.workload import TOKEN_IDS, WORDS

_SHARED: Config = {"hidden_size": 2048, "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_SHARED |= {"torch_dtype": "bfloat16", "bos_token_id": 0, "eos_token_id": 1}
_SPECIAL = ["<s>", "</s>", "<unk>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for message in messages %}{% if message['content'] is string %}{{ message['content'] }} {% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }} {% else %}"
    "<|vision_start|><|image_pad|><|vision_end|> {% endif %}{% endfor %}{% endif %}{% endfor %}"
)
_PATCHES: Config = {"patch_size": 16, "temporal_patch_size": 2}


def _qwen3(layers: int | None) -> Config:
    return _SHARED | {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": layers or 48,
        "vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 6144,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
        "decoder_sparse_step": 1, "mlp_only_layers": [],
    }  # fmt: skip


def _qwen3_6(layers: int | None) -> Config:
    kinds = ["linear_attention" if (index + 1) % 4 else "full_attention" for index in range(layers or 40)]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = _SHARED | {
        "model_type": "qwen3_5_moe_text", "num_hidden_layers": len(kinds), "layer_types": kinds,
        "vocab_size": 248320, "max_position_embeddings": 262144, "partial_rotary_factor": 0.25,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "attn_output_gate": True,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "mamba_ssm_dtype": "float32",
        "linear_num_key_heads": 16, "linear_key_head_dim": 128,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128,
        "moe_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
        "shared_expert_intermediate_size": 512, "mtp_num_hidden_layers": 1,
    }  # fmt: skip
    vision = _PATCHES | {
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "in_channels": 3,
        "hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 2304, "out_hidden_size": 2048,
        "spatial_merge_size": 2, "deepstack_visual_indexes": [],
    }  # fmt: skip
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
        "torch_dtype": "bfloat16", "tie_word_embeddings": False, "text_config": text, "vision_config": vision,
        "vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6,
    }  # fmt: skip


def _tiny(layers: int | None) -> Config:
    return _qwen3(layers or 8) | {
        "hidden_size": 256, "vocab_size": 8192, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "intermediate_size": 256, "moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2,
    }  # fmt: skip


def _mixtral(layers: int | None) -> Config:
    return _SHARED | {
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "num_hidden_layers": layers or 32,
        "hidden_size": 4096, "vocab_size": 32000, "max_position_embeddings": 32768, "rope_theta": 1e6,
        "rms_norm_eps": 1e-5, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }  # fmt: skip


def _olmoe(layers: int | None) -> Config:
    return _SHARED | {
        "architectures": ["OlmoeForCausalLM"], "model_type": "olmoe", "num_hidden_layers": layers or 16,
        "vocab_size": 50304, "max_position_embeddings": 4096, "rope_theta": 1e4, "rms_norm_eps": 1e-5,
        "num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 1024,
        "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False,
    }  # fmt: skip


def _granite(layers: int | None) -> Config:
    return _SHARED | {
        "architectures": ["GraniteMoeForCausalLM"], "model_type": "granitemoe", "num_hidden_layers": layers or 24,
        "hidden_size": 1024, "vocab_size": 49155, "max_position_embeddings": 131072, "rope_theta": 1.5e6,
        "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 512, "tie_word_embeddings": True,
        "num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0,
    }  # fmt: skip


SHAPES = {
    "granite-3.1-1b-a400m": _granite,
    "mixtral-8x7b": _mixtral,
    "olmoe-1b-7b": _olmoe,
    "qwen3-30b-a3b": _qwen3,
    "qwen3.5-35b-a3b": _qwen3_6,
    "qwen3.6-35b-a3b": _qwen3_6,
    "tiny": _tiny,
}
FORMATS = ("bf16", "int4-g32", "int4-g64", "int4-g128")


def model_files(
    preset: str, layers: int | None, format: str | None, lm_head: str | None, experts: int | None = None
) -> dict[str, Config]:
    config = with_experts(SHAPES[preset](layers), experts)
    config |= {"transformers_version": "5.0.0"}  # without it, the tokenizer is warned about
    if quantization := _quantization(format, lm_head):
        config["quantization_config"] = quantization
    return files_for(config)


def with_experts(config: Config, experts: int | None) -> Config:
    """A token still takes as many, so its work stays the same while the model shrinks."""
    if experts and "text_config" in config:
        return config | {"text_config": with_experts(config["text_config"], experts)}
    return config | {key: experts for key in SIZE_FIELDS["experts"] if experts and key in config}


def experts_misfit(preset: str, experts: int) -> str | None:
    top_k = text_config(SHAPES[preset](None))["num_experts_per_tok"]
    return f"each token of {preset} takes {top_k} experts. Give at least that many" if experts < top_k else None


def files_for(config: Config) -> dict[str, Config]:
    files = {"config.json": config, **_tokenizer(config.get("text_config", config)["vocab_size"])}
    if "vision_config" in config:
        shared = _PATCHES | {"merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        shared |= {"processor_class": "Qwen3VLProcessor"}
        image = {"image_processor_type": "Qwen2VLImageProcessor", "size": _pixels(2**16, 2**24)}
        video = {"video_processor_type": "Qwen3VLVideoProcessor", "size": _pixels(2**12, 3 * 2**23)}
        files |= {"preprocessor_config.json": shared | image, "video_preprocessor_config.json": shared | video}
    return files


def eagle3_files(target: Config) -> dict[str, Config]:
    """A head of the shape that SpecForge trains for Qwen3-30B-A3B, scaled to the target's hidden size."""
    target = target.get("text_config", target)
    head = _SHARED | {key: target[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")}
    kv_heads = max(1, target["hidden_size"] // 512)
    head |= {
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1,
        "num_attention_heads": 8 * kv_heads, "num_key_value_heads": kv_heads, "head_dim": 128,
        "intermediate_size": 6 * target["hidden_size"], "draft_vocab_size": min(32000, target["vocab_size"]),
    }  # fmt: skip
    return {"config.json": head}


def write_files(files: dict[str, Config], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _quantization(format: str | None, lm_head: str | None) -> Config | None:
    """As compressed-tensors describes it. Routers, linear attention, vision and drafters stay in 16 bits."""

    def group(target: str, bits: int, size: int) -> Config:
        weights = {"type": "int", "num_bits": bits, "symmetric": True, "strategy": "group", "group_size": size}
        return {"targets": [target], "weights": weights}

    groups = {"body": group("Linear", 4, int(format.rpartition("g")[2]))} if format and format != "bf16" else {}
    groups |= {"head": group("re:.*lm_head$", 8, 32)} if lm_head == "int8" else {}
    kept = ["mlp.gate$", "shared_expert_gate$", "linear_attn", "visual", "mtp"]
    kept += [] if "head" in groups else ["lm_head$"]
    shared = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    return shared | {"config_groups": groups, "ignore": [f"re:.*{name}" for name in kept]} if groups else None


def _tokenizer(size: int) -> dict[str, Config]:
    words = [*_SPECIAL, *(f"t{index}" for index in range(len(_SPECIAL), size))]
    words[TOKEN_IDS.start : TOKEN_IDS.start + len(WORDS)] = WORDS
    del words[size:]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    # None is special: dummy weights can settle on any token, and a special one would stream no text.
    added = [{"id": index, "content": word, "special": False} | flags for index, word in enumerate(_SPECIAL)]
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(words)}, "unk_token": "<unk>"}
    return {
        "tokenizer.json": {
            "version": "1.0", "added_tokens": added, "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model,
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE},
    }  # fmt: skip


def _pixels(least: int, most: int) -> Config:
    return {"shortest_edge": least, "longest_edge": most}
