"""The `transformers` backend: the library's own experts module, on 16-bit weights."""

import importlib
import inspect
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Builder, Choice, Draw, Layer, Setting
from moebench.backends.torch_grouped import ALIGNMENT, has_grouped_kernel
from moebench.backends.transformers_block import block_module
from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.weights import Experts

_NO_CAP = 2.0**14  # its module always caps up
_QWEN = ("qwen3_moe", "Qwen3MoeConfig", "Qwen3MoeExperts")  # the plain module, of which most families have a copy
_NEMOTRON = ("nemotron_h", "NemotronHConfig", "NemotronHExperts")
# By variant: a family that has it, the classes of its config and its experts, and fields of that config.
MODULES: dict[str, tuple[str, str, str, dict[str, Any]]] = {
    "swiglu": (*_QWEN, {}),
    "geglu": (*_QWEN, {"hidden_act": "gelu"}),
    "geglu-tanh": (*_QWEN, {"hidden_act": "gelu_pytorch_tanh"}),
    "relu": (*_NEMOTRON, {"mlp_hidden_act": "relu"}),
    "relu2": (*_NEMOTRON, {"mlp_hidden_act": "relu2"}),
    "swiglu-clamp": ("deepseek_v4", "DeepseekV4Config", "DeepseekV4Experts", {}),
    "swiglu-step": ("step3p7", "Step3p7TextConfig", "Step3p7Experts", {}),
    "swigluoai": ("minimax_m3_vl", "MiniMaxM3VLTextConfig", "MiniMaxM3VLExperts", {}),
    "situ": ("inkling2", "Inkling2TextConfig", "Inkling2Experts", {}),
    "gpt-oss": ("gpt_oss", "GptOssConfig", "GptOssExperts", {}),
}


def load(variant: str | None) -> Builder:
    if find_spec("transformers") is None:
        raise NotImplementedError("transformers is not installed")
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise NotImplementedError(f"transformers {transformers.__version__} has no experts module; it came in 5.0")
    return TransformersLayer


class TransformersLayer(Layer):
    def __init__(self, experts: Experts, setting: Setting) -> None:
        from transformers.integrations import moe

        if experts.format.bits < 16:
            raise NotImplementedError(f"the transformers backend runs bf16 and fp16, not {experts.format.name}")
        if experts.variant not in MODULES or experts.has_biases != (experts.variant == "gpt-oss"):
            raise NotImplementedError(f"transformers has no routed experts module with {' and '.join(experts.extras)}")
        self.count, hidden, intermediate = experts.w2.shape
        self.module = _module(experts)
        # Its grouped_mm needs aligned rows, and without a native kernel it waits for the host, which ends a capture.
        if hidden % ALIGNMENT or intermediate % ALIGNMENT:
            implementation = "batched_mm"
        elif experts.device.type != "cpu" and "auto" in moe.ALL_EXPERTS_FUNCTIONS:
            implementation = "auto"  # the library's own pick by token count, which also knows about captures
        else:
            native = has_grouped_kernel(experts.device, experts.w1.data.dtype, self.count)
            implementation = "grouped_mm" if native else "batched_mm"
        self.module.config._experts_implementation = implementation
        self.module._is_expert_parallel = setting.ep > 1
        self.runs_block = experts.block is not None
        self.block = block_module(experts, self.module, _activation_fields(experts)) if experts.block else None

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        """As its routers give them. A skipped slot has no weight, and the id E where the module masks that id."""
        if self.block:
            return (draw.x,)
        skipped = draw.topk_ids < 0
        ids = draw.topk_ids.long().masked_fill(skipped, self.count if self.module._is_expert_parallel else 0)
        return draw.x, ids, draw.topk_weights.masked_fill(skipped, 0).to(draw.x.dtype)

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self.block is None:
            result: Tensor = self.module(*arguments)
            return result
        hidden_states = self.block(arguments[0][None])  # a batch of one sequence
        batch: Tensor = hidden_states[0] if isinstance(hidden_states, tuple) else hidden_states
        return batch[0]

    def choice(self, tokens: int) -> Choice:
        notes = (f"the block is {type(self.block).__name__}",) if self.block else ()
        return Choice(self.module.config._experts_implementation, notes=notes)


def _activation_fields(experts: Experts) -> dict[str, Any]:
    activation = experts.activation
    return MODULES[experts.variant][3] | {
        "swiglu_limit": activation.limit,
        "swiglu_limits": [activation.limit],
        "swiglu_alpha": activation.alpha,
        "mlp_gate_softcap": activation.beta,
        "mlp_up_softcap": activation.linear_beta or _NO_CAP,
    }


def _module(experts: Experts) -> Any:
    count, hidden, intermediate = experts.w2.shape
    family, config_class, module_class, _ = MODULES[experts.variant]
    try:
        source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        make = getattr(source, module_class)
    except (ModuleNotFoundError, AttributeError):
        raise NotImplementedError(f"this transformers has no {module_class}, which runs {experts.variant}") from None
    activation, config = experts.activation, getattr(source, config_class)()
    fields = _activation_fields(experts) | {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), count),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), intermediate),
        "hidden_size": hidden,
    }
    vars(config).update(fields)  # past the validation of a whole model
    with torch.device("meta"):
        module = make(config, 0) if "layer_idx" in inspect.signature(make).parameters else make(config)
    if experts.variant == "gpt-oss":  # older versions read neither from the config
        module.limit, module.alpha = activation.limit, activation.alpha
    plain = {"gate_up_proj" if activation.gated else "up_proj": experts.w1.data, "down_proj": experts.w2.data}
    module.load_state_dict(gpt_oss_tensors(experts) if experts.has_biases else plain, assign=True)
    return module.requires_grad_(False).eval()
