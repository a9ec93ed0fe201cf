"""Seeded or recorded choices of experts. A token's ids are always distinct."""

from pathlib import Path

import torch
from torch import Tensor

from moebench.worker.traces import IDS, trace_file


def route(routing: str, draws: int, tokens: int, experts: int, top_k: int, generator: torch.Generator) -> Tensor:
    """int32 [draws, tokens, top_k]. Each draw has its own popular experts, as each layer of a model does."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float32)

    if file := trace_file(routing):
        return _replayed(file, draws, tokens, generator)
    slots = torch.arange(tokens * top_k, device=generator.device)
    if routing == "last":
        return (experts - 1 - slots % top_k).repeat(draws).view(draws, tokens, top_k).int()
    order = uniform(draws, experts).argsort(dim=1, stable=True)
    if routing == "balanced":
        return order[:, slots % experts].view(draws, tokens, top_k).int()
    exponent = 0.0 if routing == "uniform" else float(routing.removeprefix("zipf-"))
    # The top k of log-weights plus Gumbel noise is a weighted sample without replacement.
    gumbel = -torch.log(-torch.log(uniform(draws, tokens, experts).clamp_min(1e-20)))
    return (gumbel - exponent * torch.log(order.float() + 1)[:, None, :]).topk(top_k).indices.int()


def _replayed(file: Path, draws: int, tokens: int, generator: torch.Generator) -> Tensor:
    """Each draw is a run of consecutive tokens in one layer. The layers are spread over the model's depth."""
    from safetensors.torch import load_file  # which a side may lack

    device = generator.device
    ids = load_file(file)[IDS].to(device, torch.int32)
    length, layers, _ = ids.shape
    starts = torch.randint(length, (draws, 1), generator=generator, device=device)
    depths = (2 * torch.arange(draws, device=device)[:, None] + 1) * layers // (2 * draws)
    return ids[(starts + torch.arange(tokens, device=device)) % length, depths]
