"""What a family's code does with its experts, and its config.json leaves unsaid. Needs no torch.

tests/formats/test_architectures.py holds this table to the layers that transformers builds.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Family(NamedTuple):
    known: bool = True
    # `own`: the experts' width has a field of its own, and intermediate_size is that of the dense layers.
    # `plain`: intermediate_size is the experts' width. None: their own field if there is one, else that.
    width: str | None = "own"
    defaults: Mapping[str, object] = {}  # of fields that a config may leave out
    fixed: Mapping[str, object] = {}  # of fields that the code does not read
    gated: bool = True
    variant: str | None = None  # whatever the config's activation is
    clamp: str = "swiglu-clamp"  # what a limit on SiLU means
    modules: tuple[str, ...] = ()  # of the experts in a checkpoint, below `layers.N.`
    lacking: str | None = None  # what its experts have that no variant has


_MLP = ("mlp.experts",)
_SILU = {"hidden_act": "silu"}
_NORMED = "a norm after each expert's down projection"
_FAMILIES = {  # by a pattern for the start of model_type; the first that matches
    "gpt_oss": Family(width="plain", variant="gpt-oss", modules=_MLP),
    "openai_privacy_filter": Family(width="plain", variant="gpt-oss"),
    "llama4": Family(
        width="plain", fixed={"moe_apply_router_weight_on_input": True}, modules=("feed_forward.experts",)
    ),
    "minimax_m3": Family(width="plain", variant="swigluoai"),
    "gemma4|diffusion_gemma": Family(defaults={"hidden_activation": "gelu_pytorch_tanh"}, modules=("experts",)),
    "grok": Family(width=None, fixed={"hidden_act": "gelu"}),
    "nemotron": Family(defaults={"mlp_hidden_act": "relu2"}, gated=False, modules=("mixer.experts",)),
    "switch_transformers": Family(
        width="plain", defaults={"dense_act_fn": "relu"}, fixed={"num_experts_per_tok": 1}, gated=False
    ),
    "deepseek_v4|deepseek_ref": Family(width=None, defaults={"swiglu_limit": 10.0}, modules=("ffn.experts",)),
    "glm5_next|hy_v4": Family(defaults={"swiglu_limit": 10.0}, fixed=_SILU, modules=_MLP),
    "step3|step5": Family(fixed=_SILU, clamp="swiglu-step", modules=("moe", "moe.experts")),
    "gigachat": Family(clamp="swiglu-step", modules=_MLP),
    "bailing": Family(clamp="swiglu-step", modules=_MLP),
    "inkling2": Family(width=None, variant="situ", defaults={"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0}),
    "lfm2_moe": Family(fixed=_SILU, modules=("feed_forward.experts",)),
    "aria": Family(width="plain", fixed=_SILU),
    "ergo": Family(defaults={"mlp_hidden_act": "relu2"}, gated=False, lacking=_NORMED),
    "muse_spark": Family(lacking=_NORMED),
    "nllb": Family(gated=False, lacking="biases and no gate"),
    "nomic": Family(width="plain", gated=False),
    "moondream3": Family(lacking="the activation gelu(gate) * (up + 1)"),
    "doge": Family(lacking="one row each, which product keys look up"),
    "vitpose": Family(lacking="no router: each serves one data set"),
    "hunyuan": Family(width=None, modules=_MLP),
    "olmoe|flex_olmo|cohere2_moe": Family(width="plain", modules=_MLP),
    "granitemoe": Family(width="plain", modules=("block_sparse_moe", "block_sparse_moe.experts")),
    "mixtral|minimax|phimoe|jamba|jetmoe|dbrx": Family(width="plain"),
    "qwen|deepseek|glm|ernie4|kimi_k2|dots|afmoe|exaone_moe|longcat|mimo_v2|solar_open": Family(modules=_MLP),
    "axk|beam|flint|hy_v3|inkling|kimi|kolibri|laguna|lara|mellum|minicpm5|mistral(4|_large)|param2|sarvam"
    "|unlimited_ocr|zaya": Family(),
}
FAMILY_OF_ARCHITECTURE = {  # engines go by the architecture, and these models' model_type is missing or another's
    "Grok1ForCausalLM": "grok",
    "Grok1ModelForCausalLM": "grok",
    "LongcatFlashForCausalLM": "longcat_flash",
    "MistralLarge3ForCausalLM": "mistral_large3",
    "PanguProMoEV2ForCausalLM": "pangu_pro_moe_v2",
}


def family_named(model_type: str) -> Family:
    found = (family for pattern, family in _FAMILIES.items() if re.match(pattern, model_type))
    return next(found, Family(known=False, width=None))
