"""Checks and times one plan: a CUDA graph over several routing draws and at least 1 GB of weights."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import torch
from tile_candidates import SHAPES
from torch import Tensor

from moebench.backends.builtin import kernel_weights
from moebench.formats.facts import error_limit, format_named
from moebench.formats.seeded import seeded_experts
from moebench.formats.weights import Experts
from moebench.kernels import FusedMoE, find_target
from moebench.kernels.weights import Plan
from moebench.layer.reference import reference

Inputs = tuple[Tensor, Tensor, Tensor]


def measure(shape: str, format: str, tokens: int, plan: Plan) -> dict[str, object]:
    _, layers = _layers(shape, format)
    draws, expected = _draws(shape, format, tokens)
    outputs = [torch.empty_like(x) for x, _, _ in draws]

    def calls(count: int = len(draws)) -> None:
        for at in range(count):
            layer = layers[at % len(layers)]
            plan(*draws[at], layer.up, layer.down, outputs[at])

    calls(1)
    replay = _captured(calls) if outputs[0].is_cuda else calls
    replay()
    first = torch.stack(outputs)
    for out in outputs:
        out.fill_(torch.nan)
    microseconds = _microseconds(replay, 3 if tokens > 512 else 7) / len(draws) if first.is_cuda else replay()
    errors = torch.stack([(out - want).norm() / want.norm() for out, want in zip(outputs, expected, strict=False)])
    error = errors.nan_to_num(torch.inf).max().item()
    if error > error_limit(format_named(format).activations):
        status = "wrong"
    else:
        status = "ok" if torch.equal(first, torch.stack(outputs)) else "replays differ"
    return {"status": status, "us": microseconds and round(microseconds, 2), "error": round(error, 4)}


@cache
def _layers(shape: str, format: str) -> tuple[Experts, list[FusedMoE]]:
    """Copies of one layer, enough of them that no weight is served from the cache."""
    hidden, inner, count, top_k = SHAPES[shape]
    target, device = find_target(), "cuda" if torch.cuda.is_available() else "cpu"
    experts = seeded_experts(format_named(format), count, hidden, inner, 0, device)
    copies = min(16, int(1e9 // (count * experts.format.weight_bytes(3 * inner, hidden))) + 1)
    clones = (experts.clone() if copy else experts for copy in range(copies))
    return experts, [FusedMoE(kernel_weights(one.w1), kernel_weights(one.w2), top_k, target) for one in clones]


@cache
def _draws(shape: str, format: str, tokens: int) -> tuple[list[Inputs], list[Tensor]]:
    """Inputs with uniform routing, and the right answers to the first few."""
    hidden, _, count, top_k = SHAPES[shape]
    experts, _ = _layers(shape, format)
    torch.manual_seed(tokens)
    draws = []
    for _ in range(1 if experts.device.type == "cpu" else 16 if tokens <= 512 else 4):
        scores, ids = torch.rand(tokens, count, device=experts.device).topk(top_k)
        draws.append((torch.randn(tokens, hidden, device=experts.device).bfloat16(), scores.softmax(1), ids.int()))
    return draws, [reference(experts, *one, experts.format.activations) for one in draws[: 4 if tokens == 1 else 1]]


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _captured(calls: Callable[[], None]) -> Callable[[], None]:
    """Without `torch.cuda.graph`, which empties the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > 0.6 * torch.cuda.get_device_properties(0).total_memory:
        torch.cuda.empty_cache()  # the pools of earlier graphs
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        calls()
        graph.capture_end()
    return graph.replay


def _microseconds(replay: Callable[[], None], samples: int) -> float:
    torch.cuda.synchronize()
    time.sleep(0.02)  # lets the clock recover from the work before
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * events[at].elapsed_time(events[at + 1]) for at in range(samples))
