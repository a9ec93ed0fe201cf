"""Watches one call to learn which tile sizes and tuned files SGLang uses."""

from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from moebench.backends.base import Choice
from moebench.backends.engines.calls import tuned_file_read_in, watching
from moebench.backends.sglang.tuning import forget_tables
from moebench.backends.tuned import TMA, Config


def observe(call: Callable[[], object], kernel: str) -> Choice:
    files: list[str] = []
    launched: list[Config] = []

    def note(frame: FrameType, event: str, result: Any) -> None:
        if event != "return":
            return
        if file := tuned_file_read_in(frame):
            files.append(file)
        elif frame.f_code.co_name == "invoke_fused_moe_kernel":
            launched.append(frame.f_locals["config"] | ({TMA: True} if frame.f_locals.get("b_use_tma") else {}))
        elif frame.f_code.co_name == "moe_wna16_marlin_gemm":
            launched.append({"moe_block_size": frame.f_locals.get("moe_block_size")})

    forget_tables()  # otherwise only the first layer of a process would read its files
    with torch.compiler.set_stance("force_eager"), watching(note):  # Dynamo would try to compile `note`
        call()
    config = None
    if launched:
        config = launched[0] if launched[0] == launched[-1] else {**launched[0], "down": launched[-1]}
    others = tuple(dict.fromkeys(files))[1:]
    notes = tuple(f"also read {Path(*Path(file).parts[-2:])}" for file in others)
    return Choice(kernel, files[0] if files else None, config, notes, others)
