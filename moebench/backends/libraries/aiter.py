"""The `aiter` backend: `aiter.fused_moe`, a whole layer, with the kernels that its tuned tables choose.

It follows AITER's source, and has not run on an AMD GPU.
"""

import importlib
import inspect
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch
from torch import Tensor

from moebench.backends.base import Builder, Choice, Draw, Layer, Setting, fp8_range
from moebench.backends.engines.departures import declared
from moebench.backends.libraries.package import Package, exclusively
from moebench.backends.libraries.scales import with_shared_scales
from moebench.formats.weights import Experts, Matrix

_QUANT_TYPES = {
    **{"bf16": "No", "fp16": "No", "fp8-tensor": "per_Tensor", "fp8-tensor-dynamic": "per_Tensor"},
    **{"fp8-channel": "per_Token", "int8": "per_Token", "fp8-block": "per_1x128"},
    **dict.fromkeys(("mxfp4", "mxfp4-rceil", "mxfp4-a16"), "per_1x32"),
}
_ACTIVATIONS = {"swiglu": "Silu", "geglu": "Gelu"}
_MXFP4_ACTIVATIONS = {"swiglu": "Silu", "swigluoai": "Swiglu", "gpt-oss": "Swiglu", "situ": "Situv2"}
_TABLE_VARIABLE = "AITER_CONFIG_FMOE"
_own_tables: list[IO[bytes]] = []  # each is deleted when nothing refers to it


def load(variant: str | None) -> Builder:
    package = Package("aiter")
    if not (torch.version.hip and torch.cuda.is_available()):
        raise NotImplementedError("AITER needs an AMD GPU, and torch built for ROCm")
    return builder(package)


def builder(package: Package) -> Builder:
    package.load("aiter.fused_moe", "aiter.ops.shuffle", "aiter.utility.fp4_utils")
    with package.known_interface():
        _keep_own_table()
    return partial(AiterLayer, package)


def _keep_own_table() -> None:
    """AITER merges its tuned tables into one file in /tmp, and reads it later. The other side would overwrite that."""
    from aiter.jit.core import AITER_CONFIGS

    _own_tables.append(table := tempfile.NamedTemporaryFile(suffix=".csv"))  # noqa: SIM115
    with exclusively(Path(__file__)):  # all sides run this very file
        shutil.copyfile(AITER_CONFIGS.AITER_CONFIG_FMOE_FILE, table.name)
    os.environ[_TABLE_VARIABLE] = table.name
    AITER_CONFIGS.get_config_file.cache_clear()


class AiterLayer(Layer):
    def __init__(self, package: Package, experts: Experts, setting: Setting) -> None:
        import aiter

        format, count = experts.format, experts.w1.shape[0]
        if format.name not in _QUANT_TYPES:
            raise NotImplementedError(f"the aiter backend runs {', '.join(_QUANT_TYPES)}, and not {format.name}")
        step = 256 if format.scaling == "mx" else 64
        if any(size % step for size in experts.w2.shape[1:]):
            raise NotImplementedError(f"in {format.name}, the aiter backend needs sizes that are multiples of {step}")
        self._package, self._format, self._choices = package, format, dict[int, Choice]()
        self._module: Any = importlib.import_module("aiter.fused_moe")
        # A block's router leaves no padding, and its ids are looked at inside the timed call.
        self._may_pad = experts.block is None
        self._mask = None
        if setting.ep > 1:  # the last id is of no rank, and stands for padding
            self._mask = (torch.arange(count * setting.ep + 1, device=experts.device) < count).int()
        setting.enter_phase("convert")
        with package.known_interface():
            activation, fnuz = _activation_arguments(experts), aiter.dtypes.fp8 == torch.float8_e4m3fnuz
            experts, changes = with_shared_scales(experts)
            self._options = {
                "quant_type": getattr(aiter.QuantType, _QUANT_TYPES[format.name]),
                "expert_mask": self._mask,
                **activation,
                **_weight_arguments(experts, fnuz),
            }
        text, rule = None, format.activations
        if fnuz and (own := fp8_range(format, 240)):
            text, rule = own.text, own.activations
        elif format.name == "mxfp4":
            text, rule = "activation scales are rounded up", "mxfp4-rceil"
        self.declaration = declared(text, rule, changes)

    def arguments(self, draw: Draw) -> tuple[Tensor, ...]:
        ids = draw.global_ids
        if self._mask is not None:
            ids = ids.masked_fill(ids < 0, len(self._mask) - 1)
        elif self._may_pad and (ids < 0).any():
            raise NotImplementedError("AITER leaves out padding only through its expert mask, which needs ep")
        return draw.x, draw.topk_weights, ids

    def __call__(self, *arguments: Tensor) -> Tensor:
        x, weights, ids = arguments
        if not len(x):
            return torch.empty_like(x)
        call: partial[Tensor] = partial(self._module.fused_moe, x, topk_weight=weights, topk_ids=ids, **self._options)
        if len(x) in self._choices:
            return call()
        with self._package.known_interface():
            noting = partial(self._noting, len(x), self._module.get_2stage_cfgs)
            with mock.patch.object(self._module, "get_2stage_cfgs", noting):
                return call()

    def choice(self, tokens: int) -> Choice:
        return self._choices.get(tokens, Choice())

    def _noting(self, tokens: int, choose: Any, *arguments: Any, **options: Any) -> Any:
        """In MXFP4, AITER decides by the batch size whether it quantizes activations."""
        plan = choose(*arguments, **options)
        dtype = inspect.signature(choose).bind(*arguments, **options).arguments["q_dtype_a"]
        sixteen = dtype.itemsize == 2 or (plan.ksplit > 1 and not plan.run_1stage)
        if self._format.scaling == "mx" and sixteen != (self._format.activations is None):
            does, other = (
                ("keeps activations in 16 bits", "mxfp4-a16") if sixteen else ("quantizes activations", "mxfp4")
            )
            raise NotImplementedError(f"at this batch size AITER {does}, as in the format {other}")
        stages = [stage for stage in (plan.stage1, plan.stage2) if stage is not None]
        kernel = " and ".join(_name_of(stage) for stage in stages)
        self._choices[tokens] = Choice(kernel, config={"block_m": int(plan.block_m), "ksplit": int(plan.ksplit)})
        return plan


def _name_of(stage: Any) -> str:
    """The kernel that a tuned table names, or else the function that picks one."""
    named = getattr(stage, "keywords", {}).get("kernelName")
    return named if named and isinstance(named, str) else str(getattr(stage, "func", stage).__name__)


def _activation_arguments(experts: Experts) -> dict[str, Any]:
    import aiter

    own, names = experts.activation, _MXFP4_ACTIVATIONS if experts.format.scaling == "mx" else _ACTIVATIONS
    kind = getattr(aiter.ActivationType, names.get(experts.variant, ""), None)
    if kind is None or (experts.has_biases and experts.variant != "gpt-oss"):
        raise NotImplementedError(f"in {experts.format.name}, this AITER lacks {' with '.join(experts.extras)}")
    if own.name == "swigluoai" and (own.limit, own.alpha) != (7, 1.702):
        raise NotImplementedError("some of AITER's kernels know only swiglu_limit 7 and swiglu_alpha 1.702")
    if own.name == "situ" and not (own.beta and own.linear_beta):
        raise NotImplementedError("AITER's situ caps both the gate and up")
    return {"activation": kind} | ({"beta": own.beta, "linear_beta": own.linear_beta} if own.name == "situ" else {})


def _weight_arguments(experts: Experts, fnuz: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    parts = (experts.w1, experts.a1_scales, experts.w1_bias), (experts.w2, experts.a2_scales, experts.w2_bias)
    for number, (matrix, input_scales, bias) in enumerate(parts, 1):
        found[f"w{number}"], found[f"w{number}_scale"] = _shuffled(matrix.map(Tensor.contiguous), fnuz)
        if input_scales is not None:
            found[f"a{number}_scale"] = input_scales[:1] * (2 if fnuz else 1)
        if bias is not None:
            found[f"bias{number}"] = bias.float()
    return found


def _shuffled(matrix: Matrix, fnuz: bool) -> tuple[Tensor, Tensor | None]:
    """The weights and their scales, in the order that its kernels read."""
    import aiter
    from aiter.ops.shuffle import shuffle_weight
    from aiter.utility.fp4_utils import e8m0_shuffle

    data, scales = matrix.data, matrix.scales
    if matrix.global_scales is not None:
        scales = matrix.global_scales[:, :1].contiguous()
    if scales is not None and matrix.format.scaling == "mx":
        data, scales = data.view(aiter.dtypes.fp4x2), e8m0_shuffle(scales.flatten(0, 1)).view(aiter.dtypes.fp8_e8m0)
    elif scales is not None and fnuz and matrix.format.element == "e4m3":
        codes = data.view(torch.uint8)  # the same bits are half the value there, and those of -0 are NaN
        data, scales = codes.masked_fill(codes == 0x80, 0).view(torch.float8_e4m3fnuz), 2 * scales
    return shuffle_weight(data, layout=(16, 16)), scales
