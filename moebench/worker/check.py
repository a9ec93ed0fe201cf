"""Holds a kernel's outputs to the fp32 reference.

An A/B run checks each case in dozens of processes. The first computes the reference and leaves a sketch of it: each
token's output projected on random signs, which keeps distances and involves every element. The others compare with the
sketch, and compute the reference only if that comparison is not clearly fine. So `wrong` never rests on a sketch.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from moebench.backends.base import Declaration
from moebench.formats.facts import error_limit, rule_named
from moebench.formats.weights import Experts
from moebench.worker.diagnosis import diagnose, relative_errors
from moebench.worker.inputs import Draws
from moebench.worker.reference import block_reference, roundings_of

TOKEN_FACTOR = 4  # one token may be this many times further off than the whole output
SKETCH_COLUMNS = 128  # estimates a distance to about 6%
CLEARLY_FINE = 0.75  # of a limit


class WrongResult(Exception):
    def __init__(self, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.error = error


class Checker:
    def __init__(self, experts: Experts, draws: Draws, declaration: Declaration | None) -> None:
        self.experts, self.draws, self.declaration = experts, draws, declaration
        self.activations = activations_of(experts, declaration)
        self.limit = error_limit(self.activations)
        self.largest_error: float | None = None  # of the comparisons with the reference itself
        self.calls = 0
        self._sketch: Tensor | None = None

    def share(self, folder: Path, inputs: str, outputs: str | None = None, is_base: bool = False) -> None:
        """Takes the sketch that another process left for these inputs, or leaves one.

        A first replicate gives a hash of its `outputs`, and needs their exact error. The base always measures it.
        Another side takes the sketch only if the base has had the same outputs, whose error is then its own too.
        """
        layer = self.experts.activation, self.experts.weight_on_input
        key = f"{inputs} {layer} {self.activations} {self.declaration and self.declaration.text}"
        file = folder / hashlib.sha256(key.encode()).hexdigest()
        measured = file.with_suffix(f".of-{outputs}") if outputs else file
        if measured.exists() and not (outputs and is_base):
            self._sketch = torch.load(file, map_location=self.draws.x.device, weights_only=True)
        else:
            partial = file.with_suffix(f".{os.getpid()}")
            torch.save(self._project(self.expected), partial)
            partial.replace(file)
            if is_base:
                measured.touch()

    def check(self, outputs: Sequence[Tensor]) -> None:
        """One output per draw. Raises WrongResult."""
        for output in outputs:
            self.check_form(output)
        self.calls += len(outputs)
        if not self.draws.x.numel():
            return
        if self._sketch is not None:
            estimate = torch.stack([self._project(output.float()) for output in outputs])
            if self._within(*_worst(estimate, self._sketch), CLEARLY_FINE):
                return
            self._sketch = None
        actual = torch.stack(list(outputs))
        whole, token = _worst(actual, self.expected)
        if not self._within(whole, token, 1.0):
            whole = self._match_rounding(actual, whole)
        self.largest_error = max(whole, self.largest_error or 0.0)

    def _match_rounding(self, actual: Tensor, error: float) -> float:
        """Adopts a reference that rounds as the kernel does and returns the error against it, or raises WrongResult."""
        for rounding in roundings_of(self.experts) if self.activations and error < math.inf else ():
            expected = self._reference(self.activations, rounding)
            whole, token = _worst(actual, expected)
            if self._within(whole, token, 1.0):
                self.expected = expected
                return whole
        unquantized = self._reference(None) if self.activations else None
        reason = diagnose(actual, self.expected, unquantized, self.draws.topk_ids, self.limit, TOKEN_FACTOR)
        raise WrongResult(reason, error if error < math.inf else None)

    def check_form(self, output: object) -> None:
        check_form(output, self.draws.x[0])

    @cached_property
    def expected(self) -> Tensor:
        """fp32 [draws, M, H]."""
        return self._reference(self.activations)

    def _reference(self, activations: str | None, rounding: tuple[str, ...] = ()) -> Tensor:
        return expected_outputs(self.experts, self.declaration, self.draws, activations, rounding)

    def _within(self, whole: float, token: float, share: float) -> bool:
        return whole <= share * self.limit and token <= share * self.limit * TOKEN_FACTOR  # False for NaN

    def _project(self, values: Tensor) -> Tensor:
        return values if values.shape[-1] <= 2 * SKETCH_COLUMNS else values @ self._signs

    @cached_property
    def _signs(self) -> Tensor:
        device, hidden = self.draws.x.device, self.draws.x.shape[-1]
        generator = torch.Generator(device).manual_seed(0)
        return torch.randn(hidden, SKETCH_COLUMNS, generator=generator, device=device, dtype=torch.float32).sign()


def activations_of(experts: Experts, declaration: Declaration | None) -> str | None:
    return declaration.activations if declaration else experts.format.activations


def expected_outputs(
    experts: Experts,
    declaration: Declaration | None,
    draws: Draws,
    activations: str | None,
    rounding: tuple[str, ...] = (),
) -> Tensor:
    """fp32 [draws, M, H]."""
    experts = declaration.experts(experts) if declaration else experts
    # Tokens are independent, so all draws go in one batch, unless a scale is taken over a whole call's input.
    together = 1 if activations and rule_named(activations).scaling == "tensor" else len(draws)
    batches = zip(*(tensor.split(together) for tensor in draws.tensors()[:3]), strict=True)
    precision = torch.get_float32_matmul_precision()  # a backend may have switched to TF32
    torch.set_float32_matmul_precision("highest")
    try:
        parts = [
            block_reference(experts, x.flatten(0, 1), weights.flatten(0, 1), ids.flatten(0, 1), activations, rounding)
            for x, weights, ids in batches
        ]
    finally:
        torch.set_float32_matmul_precision(precision)
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(draws.x.shape)


def check_form(output: object, x: Tensor) -> None:
    if not isinstance(output, Tensor):
        raise WrongResult(f"returned {type(output).__name__}, not a tensor of shape {list(x.shape)}")
    if type(output) not in (Tensor, torch.nn.Parameter):
        raise WrongResult(
            f"returned a {type(output).__name__}, not a plain tensor: it could compute after the timer stops"
        )
    if output.shape != x.shape:
        raise WrongResult(f"returned shape {list(output.shape)}, not [tokens, hidden] = {list(x.shape)}")
    if output.device != x.device or not output.is_floating_point():
        raise WrongResult(f"returned {output.dtype} on {output.device}, not {x.dtype} on {x.device}")


def _worst(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The error of all draws together, and of the worst token."""
    whole, by_token = relative_errors(actual, expected)
    first, second = torch.stack([whole, by_token.max()]).tolist()
    return first, second
