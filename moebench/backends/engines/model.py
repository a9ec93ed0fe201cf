"""The model that an engine is told it serves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServedModel:
    """A checkpoint's config.json and the server's flags. Sizes are those before sharding."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: str
    quantization_config: str = "null"  # as JSON, so that a model can be a cache key
    quantization: str | None = None
    gpt_oss: bool = False  # biases, a clamped SwiGLU, and gate and up rows in turn
