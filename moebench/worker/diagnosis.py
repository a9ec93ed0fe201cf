"""Says how a wrong output is wrong. Tensors are [draws, M, H] unless marked."""

from collections.abc import Iterator

import torch
from torch import Tensor


def relative_errors(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The relative L2 error of the whole, and of each token, [draws, M]."""
    distance, size = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    return distance.norm() / size.norm().clamp_min(1e-20), distance / token_scales(size)


def token_scales(size: Tensor) -> Tensor:
    """From each right output's norm. A token with a small or zero one is judged on the scale of a typical one."""
    typical = (size.square().sum() / (size > 0).sum().clamp_min(1)).sqrt().clamp_min(1e-20)
    return torch.maximum(size, typical)


def diagnose(
    actual: Tensor, expected: Tensor, unquantized: Tensor | None, ids: Tensor, limit: float, token_factor: float
) -> str:
    actual = actual.float()
    if not actual.isfinite().all():
        return _not_finite(actual, ids)
    whole, by_token = relative_errors(actual, expected)
    if whole > limit:
        summary = f"relative error {whole:.3g} exceeds {limit:g}"
    else:
        summary = f"one token's relative error {by_token.max():.3g} exceeds {limit * token_factor:g}"
    cause = next(_known_causes(actual, expected, unquantized, limit), None)
    bad = by_token > max(limit, min(float(by_token.max()) / 8, limit * token_factor))
    return "; ".join([summary, *([cause] if cause else _places(actual, expected, ids, bad))])


def _not_finite(actual: Tensor, ids: Tensor) -> str:
    broken = ~actual.isfinite()
    bad = broken.any(-1)
    if actual.isnan().all(-1)[bad].all():
        summary = "whole rows are NaN, as unwritten memory is during the check"
    else:
        summary = f"{int(actual.isnan().sum())} NaN and {int(actual.isinf().sum())} infinite values"
        summary += " (unwritten memory is NaN during the check)"
    return "; ".join([summary, *_tokens(bad), *_experts(ids, bad), *_columns(broken.flatten(0, 1).any(0))])


def _known_causes(actual: Tensor, expected: Tensor, unquantized: Tensor | None, limit: float) -> Iterator[str]:
    def matches(left: Tensor, right: Tensor, within: float = limit) -> bool:
        return bool(relative_errors(left, right)[0] <= within)

    if not actual.any():
        yield "the output is all zeros"
    if unquantized is not None and matches(actual, unquantized, limit / 3):
        yield "it matches the reference without activation quantization"
    stale = matches(actual, expected[:1].expand_as(actual)) or any(
        matches(actual, expected.roll(step, 0)) for step in (-1, 1)
    )
    if len(actual) > 1 and (stale or torch.equal(actual[0], actual[-1])):
        yield "it is the answer of an earlier call: new inputs are ignored, or work runs on another stream"
    scale = float((actual * expected).sum() / expected.square().sum().clamp_min(1e-30))
    if abs(scale - 1) > limit and scale and matches(actual / scale, expected):
        yield f"the output is {scale:.3g} times the right one"


def _places(actual: Tensor, expected: Tensor, ids: Tensor, bad: Tensor) -> list[str]:
    by_column = (actual - expected)[bad].norm(dim=0)
    # With few tokens one column's error is noisy, so only a sharp split between columns counts.
    faulty = by_column > by_column.max() / 16
    sharp = bool(by_column[~faulty].norm() < by_column.norm() / 32) and float(faulty.float().mean()) < 0.6
    zeros = ["those rows are all zeros"] if not actual[bad].any() else []
    return [*_tokens(bad), *zeros, *_experts(ids, bad), *(_columns(faulty) if sharp else [])]


def _tokens(bad: Tensor) -> Iterator[str]:
    draws, tokens = bad.shape
    calls = int(bad.any(1).sum())
    where = "every token" if bad.any(0).all() else f"tokens {_ranges(bad.any(0))} of {tokens}"
    yield where if calls == draws else f"{where}, in {calls} of {draws} calls"


def _experts(ids: Tensor, bad: Tensor) -> Iterator[str]:
    """Names the experts whose tokens are all wrong, if they account for every wrong token. ids: [draws, M, k]."""
    slots = ids.long() + 1  # slot 0 is the id -1
    in_bad, in_good = (torch.bincount(slots[rows].flatten(), minlength=int(slots.max()) + 1) for rows in (bad, ~bad))
    suspects = (in_bad >= 2) & (in_good == 0)
    if in_good.any() and (slots[bad] == 0).any(-1).all() and (slots[~bad] > 0).all(-1).any():
        yield "only tokens with an id of -1"
    elif in_good.any() and suspects[1:].any() and suspects[slots[bad]].any(-1).all():
        yield f"all use experts {_ranges(suspects[1:])}"


def _columns(faulty: Tensor) -> Iterator[str]:
    if not faulty.all():
        yield f"columns {_ranges(faulty)} of {len(faulty)}"


def _ranges(mask: Tensor, most: int = 6) -> str:
    runs: list[list[int]] = []
    for index in mask.nonzero().flatten().tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    return text if len(runs) <= most else f"{text}, ... ({int(mask.sum())} in all)"
