"""Making and watching the calls of an engine's layer."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Draw

UNCHOSEN_LOGIT = -100.0


def start_only_rank() -> None:
    """It never communicates, and a store in memory needs neither a port nor a file."""
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """The engines' own contexts would keep the 16-bit default after a refusal."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def blank_draw(x: Tensor, experts: int, top_k: int) -> Draw:
    """Whose tokens visit the experts in turn."""
    ids = (torch.arange(len(x) * top_k, dtype=torch.int32, device=x.device) % experts).view(len(x), top_k)
    return Draw(x, torch.full(ids.shape, 1 / top_k, dtype=torch.float32, device=x.device), ids, ids)


def router_logits(draw: Draw, experts: int) -> Tensor:
    """fp32 [M, E] from which softmax, top-k and renormalizing give the draw's ids and weights."""
    weights = draw.topk_weights
    if (draw.global_ids < 0).any() or (weights < 0).any() or ((weights.sum(1) - 1).abs() > 1e-3).any():
        raise NotImplementedError("this kernel does its own routing, which has no padding and weights that sum to 1")
    # The largest logit is 0, where 16 bits round least.
    chosen = (weights / weights.amax(1, keepdim=True)).log().clamp_min(UNCHOSEN_LOGIT / 2)
    return weights.new_full((len(weights), experts), UNCHOSEN_LOGIT).scatter_(1, draw.global_ids.long(), chosen)


@contextmanager
def watching(note: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Tells `note` of each call and return, so that no code of the engine's needs replacing."""
    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(previous)


def tuned_file_read_in(frame: FrameType) -> str | None:
    """Both engines read theirs in a function of this name."""
    if frame.f_code is json.load.__code__ and frame.f_back and frame.f_back.f_code.co_name == "get_moe_configs":
        return str(frame.f_locals["fp"].name)
    return None
