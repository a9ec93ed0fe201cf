"""Records which experts a model's routers choose."""

import torch
from torch import Tensor

from moebench.engine.scheduler import Request, Scheduler


def record_routing(scheduler: Scheduler, requests: list[Request]) -> Tensor:
    """int32 [tokens, MoE layers, k]: each prompt, then its reply. The decoder must be eager, and must not speculate."""
    layers = scheduler.decoder.model.stack.sparse
    seen: list[list[Tensor]] = [[] for _ in layers]
    for layer, own in zip(layers, seen, strict=True):
        layer.observe = own.append
    for request in requests:
        scheduler.complete(request)
    return torch.stack([torch.cat(own) for own in seen], 1).cpu()
