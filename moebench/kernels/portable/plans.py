"""Tile sizes by rule. The GPU's shared memory limits the stages, and its multiprocessors want enough programs."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ..target import Target
from ..weights import Weights
from .tiled import Tiled

MOST_SPLITS, FEWEST_STEPS = 4, 8  # A split with fewer steps would spend its time filling the pipeline.
# The fields of a plan that the GPU decides, and so no table holds.
TARGET_FIELDS: dict[str, Callable[[Target], bool]] = {
    "native": lambda target: target.multiplies_e4m3,
    "ptx": lambda target: target.backend == "cuda",
    "blackwell": lambda target: target.has_warp_groups and not target.hopper,
    "overlap": lambda target: target.overlaps_launches,
}


def choose(up: Weights, down: Weights, top_k: int, tokens: int, target: Target) -> Tiled:
    load = tokens * top_k / down.shape[0]  # mean tokens per expert
    width = 16 if tokens <= 16 or load <= 8 else 32 if load <= 24 else 64 if load <= 64 else 128
    wish = _tiles(up, down, width, target)
    if target.hopper and up.groups is None and down.groups is None:
        programs = min(tokens * top_k, down.shape[0]) * up.shape[1] / 128
        wish = _on_hopper(wish, down, load, width == 16 and programs < 2 * target.multiprocessors)
    wish = replace(wish, sort=tokens > 16, **target_fields(target))
    return _fit_stages(_spread(wish, up, down, tokens * top_k, target), down, target)


def target_fields(target: Target) -> dict[str, bool]:
    return {name: value_on(target) for name, value_on in TARGET_FIELDS.items()}


def _tiles(up: Weights, down: Weights, width: int, target: Target) -> Tiled:
    nvidia = target.backend == "cuda"
    stages = 3 if nvidia else 2
    if up.groups is not None or down.groups is not None:  # Every weight takes registers for a scale of its own.
        return Tiled(16 if width == 16 else 64, 64, 32, 4, stages)
    if target.repeats_operands and down.input_scaling == "group":
        return Tiled(16, 64, 128, 4, 1) if width == 16 else Tiled(32, 64, 128, 8, 2)
    if target.repeats_operands and width > 16:
        return Tiled(min(width, 64), 128, 64, 8, 2)
    if down.data.dtype == torch.int32:  # A step of 128 uses all that it loads, and a left operand stays in registers.
        if not nvidia:
            return Tiled(16, 64, 128, 4, 2) if width == 16 else Tiled(64, 128, 128, 8, 2)
        if not target.has_warp_groups and width > 16:
            return Tiled(64, 128, 128, 8, 3, swap=True)  # Other widths and fewer warps spill.
        return Tiled(width, 128, 128, 8 if width >= 64 else 4, 4 if width == 16 else 3, swap=True)
    # With fewer than 64 tokens on the left, Triton widens e4m3 to fp16.
    swap = target.has_warp_groups and width < 64 and down.element == "e4m3" and down.quantizer is not None
    if width == 16:
        return Tiled(16, 64, 128, 4, stages, swap=swap)
    if down.input_scaling == "group":
        return Tiled(min(width, 64), 128 if target.multiplies_e4m3 else 64, 128, 4, stages, swap=swap)
    if width < 128:
        return Tiled(width, 128, 64, 4, stages, swap=swap)
    wide = target.has_warp_groups and down.element in ("bf16", "fp16")
    return Tiled(128, 256 if wide else 128, 64, 8, stages)


def _on_hopper(plan: Tiled, down: Weights, load: float, few_programs: bool) -> Tiled:
    """Tiles that were tuned on an H200, for 4-bit weights, fp8-block and 16-bit formats. Any format gets `halvings`."""
    width, packed = plan.tokens, down.data.dtype == torch.int32
    plan = replace(plan, halvings=min(2, (width // 16).bit_length() - 1))
    if not (packed or down.input_scaling == "group" or down.element in ("bf16", "fp16")):
        return plan
    if few_programs:
        return Tiled(16, 128, 256 if packed else 128, 8, 4, swap=True)
    if packed:
        spills = width == 128 and (down.zeros is not None or down.input_scaling == "token")  # with four warps
        return replace(plan, warps=8 if width == 64 or spills else 4, stages=3)
    if down.input_scaling == "group":
        if 8 < load <= 36:
            return Tiled(32, 128, 128, 4, 3, swap=True, halvings=1)
        return replace(plan, rows=128, stages=3 if load > 256 else 4)
    if load > 256:
        return replace(plan, stages=4)
    return replace(plan, rows=128, warps=8 if width == 128 else 4, swap=True)


def _spread(plan: Tiled, up: Weights, down: Weights, pairs: int, target: Target) -> Tiled:
    """Shorter tiles, and then splits of the down projection, until each multiprocessor has two programs."""
    experts, hidden, inner = down.shape
    tiles, wanted = max(min(pairs, experts), pairs / plan.tokens), 2 * target.multiprocessors
    rows, splits = plan.rows, 1
    while rows > max(64, 16 * plan.warps) and tiles * up.shape[1] / rows < wanted:
        rows //= 2
    most = min(MOST_SPLITS, inner // (plan.depth * FEWEST_STEPS)) if plan.tokens == 16 else 1
    while 2 * splits <= most and tiles * hidden / rows * splits < wanted:
        splits *= 2
    return replace(plan, rows=rows, splits=splits)


def _fit_stages(plan: Tiled, down: Weights, target: Target) -> Tiled:
    """Inputs count as 16 bits each, and 4-bit weights as 5 with their scales."""
    weight_bytes = 0.625 if down.data.dtype == torch.int32 else 1 if down.element in ("e4m3", "int8") else 2
    step = plan.depth * (2 * plan.tokens + weight_bytes * plan.rows)
    held = int(target.shared_bytes // step)  # steps. Other dots than those of warp groups hold one in registers.
    return replace(plan, stages=max(1, min(plan.stages, held if target.has_warp_groups else held + 1)))
