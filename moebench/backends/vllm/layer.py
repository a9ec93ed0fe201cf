"""Builds rank 0 of vLLM's MoE layer the way a model does, and calls it below the router, or as a whole block."""

import inspect
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factories
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils import flashinfer

from moebench.backends.base import Choice, Draw, Layer, Setting, Survey
from moebench.backends.engines import calls, checkpoint
from moebench.backends.engines.refusals import refusals_skip
from moebench.backends.vllm import departures, engine, selection, tuning
from moebench.backends.vllm.activation import activation_arguments
from moebench.backends.vllm.observe import observe
from moebench.formats.weights import Experts

SHARDS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}  # parameter, shard id
_numbers = itertools.count()
_open_layers: set[str] = set()


@contextmanager
def _on_default_stream() -> Iterator[None]:
    """CUTLASS repacks W4A8 weights there, whatever the current stream, and vLLM waits only before that."""
    if not torch.cuda.is_initialized():
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        yield
    torch.cuda.synchronize()


def _model_for(requested: str, experts: Experts, setting: Setting) -> tuple[engine.Model, str, int]:
    """With the producer of its checkpoint, and the ranks that split each expert."""
    wanted = setting.options.get("producer")
    producer, quantization = selection.route(experts, requested, wanted)
    producer = checkpoint.producer_for("vLLM", experts, producer)
    # vLLM's ranks split either the experts or their width. Given both, it is told of the narrower experts.
    tp = setting.tp if setting.ep == 1 else 1
    if checkpoint.in_act_order(experts) and tp > 1:
        raise NotImplementedError("one rank's part of act-order weights cannot be handed to vLLM: set tp to 1")
    if experts.weight_on_input and setting.top_k > 1:
        raise NotImplementedError("vLLM applies routing weights to the input only when top_k is 1")
    local_experts, hidden, shard = experts.w2.shape
    model = engine.Model(
        hidden=hidden,
        intermediate=shard * tp,
        experts=local_experts * setting.ep,
        top_k=setting.top_k,
        dtype=experts.format.dtype,
        quantization_config=json.dumps(checkpoint.config_for(experts, producer, named=bool(wanted))),
        quantization=quantization,
        moe_backend=requested,
        expert_parallel=setting.ep > 1,
        max_tokens=setting.max_tokens,
        gpt_oss=checkpoint.is_gpt_oss(experts),
        weight_on_input=experts.weight_on_input,
        activation=tuple(activation_arguments(experts).items()),
    )
    return model, producer, tp


def build(requested: str, experts: Experts, setting: Setting) -> Layer:
    if experts.device.type != engine.device().type:
        raise NotImplementedError(f"this build of vLLM runs on {engine.device().type}, not on {experts.device.type}")
    model, producer, tp = _model_for(requested, experts, setting)
    with refusals_skip("vLLM"):
        ranks = tp * setting.ep
        layer = VllmBlock(model, setting, ranks, experts) if experts.block else VllmLayer(model, setting, ranks)
    try:
        selection.require(requested, layer.routed.quant_method)
        if model.gpt_oss:
            layer.fill(checkpoint.gpt_oss_parameters(experts))
        else:
            layer.load(checkpoint.named_tensors(experts, producer, setting.options.get("scale_shape"), tp, setting.ep))
        setting.enter_phase("convert")
        layer.convert()
        layer.declaration = departures.declaration(experts, layer.routed.quant_method)
        if departures.skips_quantizer(experts.format, layer.routed.quant_method):  # too small an effect for the check
            layer.notes = ("vLLM leaves the activations unquantized",)
    except BaseException:
        layer.close()
        raise
    return layer


class VllmLayer(Layer):
    notes: tuple[str, ...] = ()

    def __init__(self, model: engine.Model, setting: Setting, ranks: int) -> None:
        self.model, self._setting = model, setting
        self.config = engine.config_for(model)
        self.name = f"model.layers.{next(_numbers)}.mlp.experts"
        factory = getattr(factories, "FusedMoEFactory", None) or factories.FusedMoE
        activation = dict(model.activation)
        if activation["activation"] not in {known.value for known in MoEActivation}:
            raise NotImplementedError(f"this vLLM's MoE layer lacks the activation {activation['activation']}")
        if "ckpt_names" not in inspect.signature(factory).parameters:  # `load` then maps the names
            activation.pop("ckpt_names", None)
        with self._building(), engine.device():
            self.runner = factory(
                num_experts=model.experts,
                top_k=model.top_k,
                hidden_size=model.hidden,
                intermediate_size=model.intermediate,
                quant_config=self.config.quant_config,
                tp_size=ranks,
                prefix=self.name,
                has_bias=model.gpt_oss,
                apply_router_weight_on_input=model.weight_on_input,
                **activation,
                **self._routing_arguments(factory),
            )
        self.routed = self.runner.routed_experts
        _open_layers.add(self.name)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        with self._building():
            if hasattr(self.routed, "get_expert_mapping"):
                if hasattr(self.config.quant_config, "get_checkpoint_weight_mapper"):  # drops what no kernel reads
                    tensors = self.config.quant_config.get_checkpoint_weight_mapper().apply(tensors)
                list(self.runner.load_weights(tensors))
                return
            for name, tensor in tensors:  # where the layer cannot map names, each model does it like this
                expert, projection, suffix = name.split(".")
                alone = projection == "up_proj" and not self.routed.moe_config.is_act_and_mul
                stack, shard_id = SHARDS["gate_proj" if alone else projection]
                parameter = getattr(self.routed, f"{stack}_{suffix}")
                full_name = f"{self.name}.routed_experts.{stack}_{suffix}"
                parameter.weight_loader(parameter, tensor, full_name, shard_id=shard_id, expert_id=int(expert))

    def fill(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        """Loads as gpt-oss's model file does, past the layer's loader. A kernel may have asked for padding."""
        for name, tensor in parameters:
            getattr(self.routed, name).data[tuple(map(slice, tensor.shape))].copy_(tensor)

    def convert(self) -> None:
        with self._building(), _on_default_stream():
            process_weights_after_loading(self._module(), self.config.model_config, engine.device())
            self.routed._ensure_moe_quant_config_init()
        method = self.routed.quant_method
        self.routes_itself = method.is_monolithic
        self._forward = self.routed.forward_monolithic if method.is_monolithic else self.routed.forward_modular
        self._padding = 0 if method.skip_forward_padding else self.routed.moe_config.hidden_dim - self.model.hidden
        if "flashinfer" in selection.backend_name(method) and self.config.kernel_config.enable_flashinfer_autotune:
            with flashinfer.autotune():  # as a server does when it starts
                self._trial(self.config.scheduler_config.max_num_batched_tokens)

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        method = self.routed.quant_method
        if method.is_monolithic:
            return draw.x, calls.router_logits(draw, self.model.experts).to(self.routed.moe_config.router_logits_dtype)
        return draw.x, draw.topk_weights, draw.global_ids.to(method.topk_indices_dtype or torch.int32)

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, *routing = arguments
        if self._padding:  # a server pays for this launch too
            x = torch.nn.functional.pad(x, (0, self._padding))
        out: Tensor = self._forward(x, *routing)
        return out if out.shape[1] == self.model.hidden else out[:, : self.model.hidden]

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, num_tokens=tokens):
            yield

    def choice(self, tokens: int) -> Choice:
        """Makes one more call, eagerly."""
        method = self.routed.quant_method
        choice = observe(lambda: self._trial(tokens), type(method).__name__)
        notes = ["includes routing"] if method.is_monolithic and not self.runs_block else []
        if "emulation" in selection.backend_name(method):
            notes.append("emulated")
        return replace(choice, notes=(*notes, *self.notes, *choice.notes))

    def table_name(self) -> str:
        return tuning.watch_lookup(lambda: self._trial(1)).file

    def reread_table(self) -> None:
        tuning.forget_tables()

    def survey(self, experts: Experts, sizes: list[int], limit: int) -> Survey:
        flag = f"--quantization {self.model.quantization}" if self.model.quantization else "--moe-backend triton"
        model, _, tp = _model_for("auto", experts, self._setting)
        try:  # vLLM selects when a layer is made, so this one needs neither weights nor a call
            with refusals_skip("vLLM"), closing(VllmLayer(model, self._setting, tp * self._setting.ep)) as default:
                warning = tuning.unread_by(default.routed.quant_method, flag)
        except NotImplementedError:
            warning = f"vLLM picks no kernel for this format by itself. A server needs {flag}."
        return tuning.survey(tuning.watch_lookup(lambda: self._trial(1)), sizes, limit, warning)

    def close(self) -> None:
        if self.name not in _open_layers:
            return
        _open_layers.remove(self.name)
        compilation = self.config.compilation_config
        del compilation.static_forward_context[self.name]
        compilation.static_all_moe_layers.remove(self.name)
        # Parameters refer back to their layer. Cutting the cycles frees them now, without a slow full collection.
        for owner in (self.routed.quant_method, self.routed):
            vars(owner).clear()
        if not _open_layers:
            engine.renew_workspace()

    def _module(self) -> Any:
        """With all the weights."""
        return self.runner

    def _routing_arguments(self, factory: Callable[..., Any]) -> dict[str, Any]:
        return {"renormalize": True}

    @contextmanager
    def _building(self) -> Iterator[None]:
        with calls.default_dtype(self.config.model_config.dtype), set_current_vllm_config(self.config):
            yield

    def _trial(self, tokens: int) -> Any:
        x = torch.zeros(tokens, self.model.hidden, dtype=self.config.model_config.dtype, device=engine.device())
        with self.calling(tokens):
            return self(*self.arguments(calls.blank_draw(x, self.model.experts, self.model.top_k)))


class VllmBlock(VllmLayer):
    """Calls the runner, as a model's block does."""

    runs_block = True

    def __init__(self, model: engine.Model, setting: Setting, ranks: int, experts: Experts) -> None:
        from moebench.backends.vllm.block import BlockParts  # a vLLM that lacks these can still run the experts

        assert experts.block
        self._width = experts.block.router.shape[1]
        self._make_parts = partial(BlockParts, experts.block, experts.activation)
        super().__init__(model, setting, ranks)
        del self._make_parts  # vLLM has its own copies

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        return (draw.x,)

    def __call__(self, *arguments: Tensor) -> Tensor:
        (x,) = arguments
        out: Tensor = self.runner(hidden_states=x, router_logits=self.parts.logits(x))
        return out if out.shape[1] == self._width else out[:, : self._width]

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        with super().calling(tokens):
            # With this list, the runner finds its layer by counting calls, and every call would use the first copy.
            get_forward_context().all_moe_layers = None
            yield

    def close(self) -> None:
        super().close()
        for owner in (self.runner, self.parts):
            vars(owner).clear()

    def _module(self) -> Any:
        return torch.nn.ModuleList([self.runner, self.parts])

    def _routing_arguments(self, factory: Callable[..., Any]) -> dict[str, Any]:
        self.parts = self._make_parts(self.name.removesuffix(".experts"))
        return self.parts.arguments(factory)

    def _trial(self, tokens: int) -> Any:
        """A call on seeded tokens, which spread over the experts."""
        device, dtype = engine.device(), self.config.model_config.dtype
        generator = torch.Generator(device).manual_seed(0)
        with self.calling(tokens):
            return self(torch.randn(tokens, self._width, generator=generator, dtype=dtype, device=device))
