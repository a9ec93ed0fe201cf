"""Sorts a call's launches into the stages of an MoE layer, by their names and their order."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from moebench.common import LONGEST_LAUNCH_NAME

STAGES = ("route", "sort", "quantize", "gate_up", "activation", "down", "sum")
_MATMUL = "matmul"  # its place in the call says which projection it is
# The first that matches a function's name wins.
_PATTERNS = (
    ("sort", r"problem_sizes|gemm_starts"),
    (_MATMUL, r"gemm|gemv|matmul|marlin|humming|nvjet|^_?fused_moe|w\d+a\d+"),
    (_MATMUL, r"^(_project|device_kernel|_?(grouped_|scaled_|b)?mm)$"),
    ("sort", r"align_block|sort|bitmatrix|combined_routing|first_?token_?offset|input_?rows"),
    ("activation", r"act_and_mul|silu|gelu|swiglu|relu|activation"),
    ("quantize", r"quant"),
    ("route", r"top_?k|softmax|^_?rout"),
    ("sum", r"(^|_)sum(_|$)|reduce|finalize"),
)
_PROJECTIONS = {2: ("gate_up", "down"), 3: ("gate_up", "gate_up", "down")}  # by a call's number of matmuls


def stages_of(launches: Sequence[str], calls: int) -> list[str]:
    """For each launch of several calls, its stage. One that fits none keeps its own name."""
    kinds = [_kind(name) for name in launches]
    per_call, rest = divmod(kinds.count(_MATMUL), calls)
    projections, seen, stages = None if rest else _PROJECTIONS.get(per_call), Counter[str | None](), []
    for name, kind in zip(launches, kinds, strict=True):
        place, seen[kind] = seen[kind], seen[kind] + 1
        stage = kind if kind != _MATMUL else projections and projections[place % per_call]
        stages.append(stage or name[:LONGEST_LAUNCH_NAME])
    return stages


@cache
def _kind(launch: str) -> str | None:
    """Namespaces, template arguments and parameters name other things than the function does."""
    function = re.split(r"[<(]", launch.replace("(anonymous namespace)", ""))[0].rpartition("::")[2]
    function = function.removeprefix("void ").strip().lower()
    if function in STAGES:
        return function
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, function)), None)
