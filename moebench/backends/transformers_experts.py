"""The `transformers` backend: the library's own experts module, on 16-bit weights."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Builder, Choice, Draw, Layer, Setting
from moebench.backends.torch_grouped import ALIGNMENT, has_grouped_kernel
from moebench.formats.checkpoints.stacked import gpt_oss_tensors
from moebench.formats.weights import Experts

GPT_OSS_EXTRAS = ("biases", "clamped SwiGLU")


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
        if experts.extras not in ((), GPT_OSS_EXTRAS):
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

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        """As its routers give them. A skipped slot has no weight, and the id E where the module masks that id."""
        skipped = draw.topk_ids < 0
        ids = draw.topk_ids.long().masked_fill(skipped, self.count if self.module._is_expert_parallel else 0)
        return draw.x, ids, draw.topk_weights.masked_fill(skipped, 0).to(draw.x.dtype)

    def __call__(self, *arguments: Tensor) -> Tensor:
        result: Tensor = self.module(*arguments)
        return result

    def choice(self, tokens: int) -> Choice:
        return Choice(self.module.config._experts_implementation)


def _module(experts: Experts) -> Any:
    """Qwen3-MoE's module is the plain one, shared by most families."""
    count, hidden, intermediate = experts.w2.shape
    with torch.device("meta"):
        if experts.extras:
            from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

            module = GptOssExperts(
                GptOssConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=intermediate)
            )
            module.limit, module.alpha = experts.swiglu_limit, experts.swiglu_alpha
        else:
            from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

            module = Qwen3MoeExperts(
                Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=intermediate)
            )
    plain = {"gate_up_proj": experts.w1.data, "down_proj": experts.w2.data}
    module.load_state_dict(gpt_oss_tensors(experts) if experts.extras else plain, assign=True)
    return module.requires_grad_(False).eval()
