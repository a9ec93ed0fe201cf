"""How much memory a model's weights and its KV cache take, from its config. Both are estimates, and err upwards."""

from pathlib import Path

from moebench.formats.detect import SIZE_FIELDS, Config, format_of, text_config
from moebench.formats.facts import format_named

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt")
_VISION_BYTES = 1e9
_STATE_TOKENS = 2048  # engines keep a linear-attention state in a page of the KV cache, of up to this many tokens


def weight_bytes(config: Config, folder: Path, dummy: bool, format_name: str | None = None) -> float:
    """`format_name` is that of the experts, if they are not held as the config says."""
    sizes = (sum(file.stat().st_size for file in folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    if not (dummy or format_name) and (stored := next(filter(None, sizes), None)):
        return stored
    text = text_config(config)
    hidden, layers = text["hidden_size"], text["num_hidden_layers"] + text.get("mtp_num_hidden_layers", 0)
    width, experts = (next(filter(None, map(text.get, SIZE_FIELDS[key])), 1) for key in ("intermediate", "experts"))
    format = format_named(format_name) if format_name else format_of(config, folder)
    expert = format.weight_bytes(2 * width, hidden) + format.weight_bytes(hidden, width)
    heads, kv_heads, head_size = _heads(text)
    attention = 2 * hidden * head_size * (2 * heads + 2 * kv_heads) * (2 if _is_hybrid(text) else 1)
    others = 2 * 2 * text["vocab_size"] * hidden + _VISION_BYTES * ("vision_config" in config)
    return float(layers * (experts * expert + attention) + others)


def kv_bytes(config: Config, context: int, requests: int, draft_tokens: int) -> int:
    """For that many requests of `context` tokens at once, with room for a drafter's layers and for whole pages."""
    text = text_config(config)
    _, kv_heads, head_size = _heads(text)
    latent = text.get("kv_lora_rank") and text["kv_lora_rank"] + text.get("qk_rope_head_dim", 0)
    per_token = 2 * (latent or 2 * kv_heads * head_size) * (text["num_hidden_layers"] + 2)
    tokens = context + (_STATE_TOKENS * (1 + draft_tokens) if _is_hybrid(text) else 0)
    return int(per_token * (1.25 * tokens * requests + 512))


def longest_context(config: Config) -> int | None:
    text = text_config(config)
    return None if text.get("rope_scaling") else text.get("max_position_embeddings")


def _heads(text: Config) -> tuple[int, int, int]:
    heads = text["num_attention_heads"]
    return heads, text.get("num_key_value_heads") or heads, text.get("head_dim") or text["hidden_size"] // heads


def _is_hybrid(text: Config) -> bool:
    return any(key.startswith(("linear_", "mamba_", "ssm_")) for key in text)
