"""Watches one call to learn which kernel, tile sizes and tuned file vLLM uses. No code of vLLM's is replaced."""

from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts

from moebench.backends.base import Choice
from moebench.backends.engines.calls import tuned_file_read_in, watching


def observe(call: Callable[[], object], method_name: str) -> Choice:
    """`method_name` stands for the kernel where vLLM's quantization method calls one without an experts class."""
    seen = _Seen()
    get_moe_configs.cache_clear()  # otherwise only the first layer of a process would read its file
    with watching(seen.note):
        call()
    kernel = seen.experts or method_name
    if seen.uses_cuda_int4:
        kernel += " (CUDA moe_wna16_gemm)"
    config = None
    if configs := seen.launched or seen.looked_up:
        config = configs[0] if configs[0] == configs[-1] else {**configs[0], "down": configs[-1]}
    files = list(dict.fromkeys(seen.files))
    return Choice(kernel, next(iter(files), None), config, tuple(f"also read {Path(file).name}" for file in files[1:]))


class _Seen:
    def __init__(self) -> None:
        self.experts: str | None = None
        self.uses_cuda_int4 = False
        self.files: list[str] = []
        self.looked_up: list[dict[str, Any]] = []
        self.launched: list[dict[str, Any]] = []  # launchers complete or override what was looked up

    def note(self, frame: FrameType, event: str, result: Any) -> None:
        if event != "return":
            return
        name = frame.f_code.co_name
        if file := tuned_file_read_in(frame):
            self.files.append(file)
        elif name == "try_get_optimal_moe_config" and isinstance(result, dict):
            self.looked_up.append(dict(result))
        elif name.startswith("invoke_") and isinstance(config := frame.f_locals.get("config"), dict):
            taken_out = {key: value for key, value in frame.f_locals.items() if key.startswith("BLOCK_SIZE_")}
            self.launched.append({**config, **taken_out})
        elif name == "moe_wna16_marlin_gemm":
            self.launched.append({"moe_block_size": frame.f_locals.get("moe_block_size")})
        elif name == "moe_wna16_gemm":
            self.uses_cuda_int4 = True
        elif name == "apply" and isinstance(owner := frame.f_locals.get("self"), FusedMoEExperts):
            self.experts = self.experts or type(owner).__name__  # the innermost returns first
