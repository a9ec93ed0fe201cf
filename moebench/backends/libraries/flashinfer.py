"""The `flashinfer` backend: `cutlass_fused_moe`, a whole layer, with the tactics that its autotuner finds."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from moebench.backends import BACKENDS
from moebench.backends.base import Builder, Choice, Draw, Layer, Setting
from moebench.backends.engines.departures import declared
from moebench.backends.libraries.package import Package, exclusively, nvidia_architecture, read_sources
from moebench.backends.libraries.scales import with_shared_scales
from moebench.formats.weights import Experts, Matrix

# The oldest and the newest compute capability that has each format.
_FORMATS = {
    **dict.fromkeys(("bf16", "fp16", "fp8-tensor"), (89, 129)),
    **dict.fromkeys(("fp8-block", "mxfp4-a16"), (90, 90)),
    "nvfp4": (100, 129),
}
_ACTIVATIONS = {
    **{"swiglu": "Swiglu", "geglu": "Geglu", "geglu-tanh": "GegluTanh", "relu": "Relu", "relu2": "Relu2"},
    **{"swiglu-clamp": "SwigluBias", "swigluoai": "SwigluBias", "swiglu-step": "SwigluStep", "situ": "Situ"},
}


def load(variant: str | None) -> Builder:
    package = Package("flashinfer")
    architecture = nvidia_architecture(package)
    package.load("flashinfer.fused_moe", "flashinfer.autotuner", "flashinfer.jit.core")
    with package.known_interface():
        return partial(FlashInferLayer, package, CompiledModules(), architecture)


class CompiledModules:
    """FlashInfer builds a module again for every path that its sources lie at, and a prebuilt one hides the sources.

    So in its checkout, `ab` names a folder after those sources. What is built goes there, in place of prebuilt modules.
    """

    def __init__(self) -> None:
        from flashinfer.jit import env

        self._env, self._seen, self.prebuilt = env, set[str](), False
        folder = os.environ.get(BACKENDS["flashinfer"].jit.modules_variable or "")
        self._kept = Path(folder) if folder else None
        if self._kept:
            env.FLASHINFER_AOT_DIR = self._kept / f"{env.FLASHINFER_WORKSPACE_DIR.name}-cuda{torch.version.cuda}"
            env.FLASHINFER_AOT_PROVIDERS = ()
            self._kept.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds a call that may build. A side with the same sources waits, and then has nothing to build."""
        from flashinfer.jit.core import MissingJITCacheError, jit_spec_registry

        with exclusively(self._kept) if self._kept and not self._seen else nullcontext():
            try:
                yield
            except MissingJITCacheError:
                raise NotImplementedError(
                    "its MoE module is not prebuilt, and FLASHINFER_DISABLE_JIT is set, as `doctor` does to spare "
                    "you a long build. Run `flashinfer download-kernels`, or a case with `timeout: 3600`."
                ) from None
            for name, module in jit_spec_registry.get_all_specs().items():
                if name not in self._seen and hasattr(module, "sources") and module.is_compiled:
                    self._seen.add(name)
                    self._take_note(module)

    def _take_note(self, module: Any) -> None:
        env = self._env
        if module.is_aot and not self._kept:
            self.prebuilt = True
            return
        if self._kept and not module.is_aot:
            kept = env.FLASHINFER_AOT_DIR / module.name / module.jit_library_path.name
            kept.parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(module.jit_library_path, kept.with_suffix(f".{os.getpid()}"))).replace(kept)
        folders = [env.FLASHINFER_INCLUDE_DIR, env.FLASHINFER_CSRC_DIR, *map(Path, module.extra_include_dirs or ())]
        read_sources(module.sources, folders)


class FlashInferLayer(Layer):
    def __init__(
        self, package: Package, modules: CompiledModules, architecture: int, experts: Experts, setting: Setting
    ) -> None:
        from flashinfer import fused_moe

        format = experts.format
        if format.name not in (own := [name for name, (old, new) in _FORMATS.items() if old <= architecture <= new]):
            raise NotImplementedError(f"on this GPU the flashinfer backend runs {', '.join(own) or 'nothing'}")
        if any(size % (8 if format.bits == 16 else 128) for size in experts.w2.shape[1:]):
            raise NotImplementedError("FlashInfer needs sizes that are multiples of 128, or of 8 in 16-bit formats")
        self._package, self._modules, self._tactics = package, modules, dict[int, dict[str, Any]]()
        self._dtype: torch.dtype = getattr(torch, format.dtype)
        setting.enter_phase("convert")
        with package.known_interface(), modules.building():
            activation = _activation_arguments(experts)
            experts, changes = with_shared_scales(experts)
            self._call = partial(
                fused_moe.cutlass_fused_moe,
                output_dtype=self._dtype,
                ep_size=setting.ep,
                **activation,
                **_weight_arguments(experts),
            )
        self.declaration = declared(None, format.activations, changes)
        self._input_scales = experts.a1_scales if format.name == "fp8-tensor" else None
        self._first_expert = torch.zeros(setting.max_tokens, dtype=torch.int32, device=experts.device)

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        return draw.x, draw.topk_weights, draw.global_ids

    @contextmanager
    def calling(self, tokens: int) -> Iterator[None]:
        from flashinfer.autotuner import autotune

        with autotune(False, tuning_buckets=(max(tokens, 1),)):
            yield

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, weights, ids = arguments
        out = torch.empty_like(x, dtype=self._dtype)
        if not len(x):
            return out
        call = partial(self._call, self._quantized(x), ids, weights, output=out)
        if len(x) not in self._tactics:
            with self._package.known_interface(), self._modules.building():
                self._tactics[len(x)] = _tuned(call, len(x))
        call()
        return out

    def autotuned(self, tokens: int) -> dict[str, str]:
        return {f"FlashInfer's {gemm}": f"tactic {own}" for gemm, own in self._tactics.get(tokens, {}).items()}

    def choice(self, tokens: int) -> Choice:
        notes = ["a built-in kernel quantizes the input"] * (self._input_scales is not None)
        notes += ["ran a prebuilt module"] * self._modules.prebuilt
        return Choice("cutlass_fused_moe", config=self._tactics.get(tokens), notes=tuple(notes))

    def _quantized(self, x: Tensor) -> Tensor:
        """FlashInfer quantizes the input itself in every other format."""
        if self._input_scales is None:
            return x
        from moebench.kernels import Quantizer
        from moebench.kernels.portable.activations import quantize_input

        ids, static = self._first_expert[: len(x)], Quantizer("e4m3", "static")
        return quantize_input(x, static, True, ids, expert_scales=self._input_scales)[0]


def _tuned(call: partial[Any], tokens: int) -> dict[str, Any]:
    """Tunes for that batch size alone, unless another copy of the layer has. Returns each GEMM's tactic."""
    from flashinfer.autotuner import AutoTuner, autotune

    tuner, tactics = AutoTuner.get(), {}
    choose = tuner.choose_one

    def noting(operation: str, *arguments: Any, **options: Any) -> Any:
        chosen = choose(operation, *arguments, **options)  # a runner and its tactic
        tactics[operation.rpartition("::")[2]] = chosen[1]
        return chosen

    with mock.patch.object(tuner, "choose_one", noting), autotune(True, tuning_buckets=(tokens,)):
        call()
    return tactics


def _activation_arguments(experts: Experts) -> dict[str, Any]:
    from flashinfer.fused_moe import ActivationType

    own = experts.activation
    kind = getattr(ActivationType, _ACTIVATIONS.get(own.name, ""), None)
    if kind is None or experts.weight_on_input:
        raise NotImplementedError(f"this FlashInfer lacks {experts.extras[-1]}")
    if own.name == "situ" and not (own.beta and own.linear_beta):
        raise NotImplementedError("FlashInfer's situ caps both the gate and up")
    constants = {
        **{"swiglu_limit": own.limit, "swiglu_alpha": own.alpha, "swiglu_beta": float(own.name == "swigluoai")},
        **{"situ_beta": own.beta, "situ_linear_beta": own.linear_beta},
    }
    by_expert = partial(torch.full, experts.w1.shape[:1], dtype=torch.float32, device=experts.device)
    return {"activation_type": kind} | {name: by_expert(value) for name, value in constants.items() if value}


def _weight_arguments(experts: Experts) -> dict[str, Any]:
    """It wants up's rows before gate's."""
    import flashinfer

    w1, w2, bias, name = experts.w1, experts.w2, experts.w1_bias, experts.format.name
    if experts.activation.gated:
        w1, bias = Matrix.join(w1.halves()[::-1], axis=1), None if bias is None else bias.roll(w2.shape[2], 1)
    w1, w2 = (matrix.map(Tensor.contiguous) for matrix in (w1, w2))
    data: list[Tensor] = [w1.data, w2.data]
    scales: list[Any] = [] if experts.format.bits == 16 else [w1.scales, w2.scales]
    if name == "mxfp4-a16":
        data = [flashinfer.fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(own, "fp4") for own in data]
        scales = [flashinfer.fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(own) for own in scales]
    elif experts.a1_scales is not None and experts.a2_scales is not None:
        assert w1.global_scales is not None and w2.global_scales is not None
        a1, a2 = experts.a1_scales[0], experts.a2_scales[0]
        of_first, of_second = a1 * w1.global_scales[:, 0], a2 * w2.global_scales[:, 0]
        if name == "nvfp4":
            data = [own.view(torch.int64) for own in data]
            first, second = (flashinfer.block_scale_interleave(own.view(torch.uint8)).view(own.shape) for own in scales)
            scales = [1 / a1, first.view(torch.int32), of_first, 1 / a2, second.view(torch.int32), of_second]
        else:
            scales = [of_first, 1 / a2, of_second, a1]
    return {
        "fc1_expert_weights": data[0],
        "fc2_expert_weights": data[1],
        "fc1_expert_biases": bias,
        "fc2_expert_biases": experts.w2_bias,
        "quant_scales": scales,
        "use_deepseek_fp8_block_scale": name == "fp8-block",
        "use_w4_group_scaling": name == "mxfp4-a16",
    }
