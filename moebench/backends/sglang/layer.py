"""Builds rank 0 of SGLang's MoE layer the way a model does, and calls it below the router."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from sglang.kernels.ops.moe import fused_moe_triton_kernels
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.moe.utils import RoutingMethodType, get_moe_runner_backend
from sglang.srt.model_loader.loader import DefaultModelLoader
from torch import Tensor

from moebench.backends.base import Choice, Draw, Layer, Setting, Survey
from moebench.backends.engines import calls, checkpoint
from moebench.backends.engines.refusals import refusals_skip
from moebench.backends.sglang import departures, engine, selection, tuning
from moebench.backends.sglang.observe import observe
from moebench.formats.weights import Experts

PREFIX = "model.layers.0.mlp.experts"
ROUTING_RUNNERS = ("triton_kernel", "flashinfer_trtllm", "flashinfer_mxfp4")  # they take logits


def build(requested: str, experts: Experts, setting: Setting) -> Layer:
    wanted = setting.options.get("producer")
    route = selection.route(experts, requested, wanted)
    producer = checkpoint.producer_for("SGLang", experts, route.producer)
    if checkpoint.in_act_order(experts) and setting.tp > 1:
        raise NotImplementedError("one rank's part of act-order weights cannot be handed to SGLang: set tp to 1")
    local_experts, hidden, shard = experts.w2.shape
    model = engine.Model(
        hidden=hidden,
        intermediate=shard * setting.tp,
        experts=local_experts * setting.ep,
        top_k=setting.top_k,
        dtype=experts.format.dtype,
        quantization_config=json.dumps(checkpoint.config_for(experts, producer, named=bool(wanted))),
        quantization=route.quantization,
        runner=route.runner,
        gpt_oss=checkpoint.is_gpt_oss(experts),
    )
    _compile_for(hidden, shard, model.top_k, model.dtype)
    if model.gpt_oss:
        tensors = checkpoint.gpt_oss_parameters(experts)
    else:
        scale_shape = setting.options.get("scale_shape")
        tensors = checkpoint.named_tensors(experts, producer, scale_shape, setting.tp, setting.ep)
    with _built(model, experts, setting) as module:
        runner = selection.require(requested, module.experts)
        DefaultModelLoader.load_weights_and_postprocess(module, tensors, experts.device)
    layer = SglangLayer(module.experts, runner, model, experts, setting)
    if experts.activation.name != "swiglu":
        with refusals_skip("SGLang"):  # it looks at the activation only in a call
            layer.trial(1)
    return layer


@contextmanager
def _built(model: engine.Model, experts: Experts, setting: Setting) -> Iterator["_Module"]:
    """Without weights yet."""
    with refusals_skip("SGLang"):
        quant_config = engine.serve(model)
    with engine.as_first_rank(setting.tp, setting.ep), calls.default_dtype(getattr(torch, model.dtype)):
        with refusals_skip("SGLang"), selection.weights_alone_may_skip(experts), experts.device:
            module = _Module(model, quant_config, experts, setting.enter_phase)
        yield module


@lru_cache(maxsize=1)
def _compile_for(*shape: object) -> None:
    """SGLang's sum goes through torch.compile, which would make it general in each size that it has seen change."""
    torch.compiler.reset()


class _Module(torch.nn.Module):
    """What SGLang's loader takes for a model."""

    def __init__(self, model: engine.Model, quant_config: Any, experts: Experts, enter_phase: Callable[[str], None]):
        super().__init__()
        self.quant_config, self._gpt_oss, self._enter_phase = quant_config, model.gpt_oss, enter_phase
        self.experts = FusedMoE(
            num_experts=model.experts,
            hidden_size=model.hidden,
            intermediate_size=model.intermediate,
            layer_id=0,
            top_k=model.top_k,
            quant_config=quant_config,
            prefix=PREFIX,
            inplace=False,
            apply_router_weight_on_input=experts.weight_on_input,
            with_bias=model.gpt_oss,
            routing_method_type=None if model.gpt_oss else RoutingMethodType.Renormalize,
            **selection.activation_arguments(experts),
        )

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        (self._load_stacked if self._gpt_oss else self._load_by_expert)(tensors)
        self._enter_phase("convert")

    def _load_by_expert(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """As SGLang's models do, which pass over a tensor that the layer has no parameter for."""
        gate, up = ("gate_proj", "up_proj") if self.experts.moe_runner_config.is_gated else ("up_proj", "")
        mapping = FusedMoE.make_expert_params_mapping(gate, "down_proj", up, self.experts.num_experts)
        places = {source: (stack, expert, shard) for stack, source, expert, shard in mapping}
        parameters: dict[str, Any] = dict(self.named_parameters())
        for name, tensor in tensors:
            source, _, suffix = name.rpartition(".")
            stack, expert, shard = places[f"experts.{source}."]
            if stack + suffix not in parameters:  # as Kimi K3's does for MXFP4
                suffix = suffix.removesuffix("_packed")
            if (parameter := parameters.get(stack + suffix)) is not None:
                parameter.weight_loader(parameter, tensor, stack + suffix, shard_id=shard, expert_id=expert)

    def _load_stacked(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """gpt-oss's model file cuts out its rank's part itself."""
        for name, tensor in parameters:
            name = name.replace("_bias", "_weight_bias")
            parameter = getattr(self.experts, name)
            if self.quant_config:
                parameter.weight_loader(parameter, tensor, weight_name=name, shard_id=None, expert_id=None)
            else:
                transposed = tensor.ndim == 3 and getattr(self.experts, "use_triton_kernels", False)
                parameter.data.copy_(tensor.mT if transposed else tensor)


class SglangLayer(Layer):
    def __init__(self, moe: Any, runner: str, model: engine.Model, experts: Experts, setting: Setting) -> None:
        self.moe, self.runner, self._model, self._setting, self._device = moe, runner, model, setting, experts.device
        self.declaration = departures.declaration(experts, runner)
        self._notes = ["includes routing"] if runner in ROUTING_RUNNERS else []
        if experts.format.bits < 16 and getattr(getattr(moe, "w2_weight", None), "dtype", None) == torch.bfloat16:
            self._notes.append("the weights are expanded to 16 bits")
        self.routes_itself = runner in ROUTING_RUNNERS
        self._may_get_padding = setting.ep == 1 and experts.block is None
        if self.routes_itself:
            if experts.block:
                raise NotImplementedError(f"SGLang's {runner} does its own routing, so it cannot run in this block")
            self._top_k = TopK(top_k=model.top_k, renormalize=True, layer_id=0)
            if hasattr(self._top_k, "bind_runner_backend"):
                self._top_k.bind_runner_backend(get_moe_runner_backend(), routing_method_type=moe.routing_method_type)

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        if self.routes_itself:
            return draw.x, calls.router_logits(draw, self._model.experts).to(draw.x.dtype)
        if self._may_get_padding and (draw.global_ids < 0).any():  # its kernel would read the weights of expert -1
            raise NotImplementedError("SGLang takes ids of -1 only with expert parallelism: set ep, or padding to 0")
        return draw.x, draw.topk_weights, draw.global_ids

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, *routing = arguments
        # Below the router, only the number of rows of the logits is read.
        chosen = self._top_k(x, *routing) if self.routes_itself else StandardTopKOutput(*routing, x[:, :0])
        out: Tensor = self.moe(x[:], chosen)  # a view, since some runners empty the tensor that they are given
        return out

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        with engine.as_first_rank(self._setting.tp, self._setting.ep):
            yield

    def choice(self, tokens: int) -> Choice:
        """Makes one more call, eagerly."""
        kernel = f"{self.runner} ({type(selection.method_of(self.moe)).__name__})"
        choice = observe(lambda: self.trial(tokens), kernel)
        return replace(choice, notes=(*self._notes, *choice.notes))

    def table_name(self) -> str:
        return tuning.table_name(tuning.watch_lookup(lambda: self.trial(1)))

    def reread_table(self) -> None:
        tuning.forget_tables()

    def survey(self, experts: Experts, sizes: list[int], limit: int) -> Survey:
        lookup = tuning.watch_lookup(lambda: self.trial(1))
        return tuning.survey(lookup, sizes, limit, self._unread_by_default(experts))

    def close(self) -> None:
        # Parameters refer back to their layer. Cutting the cycles frees them now, without a slow full collection.
        vars(self.moe).clear()
        getattr(fused_moe_triton_kernels, "_B_DESC_CACHE", {}).clear()  # TMA's descriptors hold the weights

    def _unread_by_default(self, experts: Experts) -> str | None:
        """A warning, unless the runner that SGLang picks by itself reads the tuned files."""
        try:
            model = replace(
                self._model, runner="auto", quantization=selection.route(experts, "auto", None).quantization
            )
            with _built(model, experts, self._setting) as module:
                default = selection.runner_of(module.experts)
                vars(module.experts).clear()
        except NotImplementedError:
            default = None
        finally:
            engine.serve(self._model)
        if default == "triton":
            return None
        flag = "--quantization moe_wna16" if self._model.runner == "auto" else "--moe-runner-backend triton"
        picks = f"{default}, which never reads these files" if default else "none that can run"
        return f"SGLang's default runner for this format is {picks}. A server needs {flag}."

    def trial(self, tokens: int) -> Tensor:
        model = self._model
        x = torch.zeros(tokens, model.hidden, dtype=getattr(torch, model.dtype), device=self._device)
        with self.calling(tokens):
            return self(*self.arguments(calls.blank_draw(x, model.experts, model.top_k)))
