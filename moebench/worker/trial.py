"""One case in one worker: call it eagerly, capture it, sample it, and keep checking what it returns."""

import math
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Layer
from moebench.specs import TrialSpec
from moebench.worker.check import Checker, WrongResult
from moebench.worker.group import LoadedWeights
from moebench.worker.inputs import fingerprint, routed_load, seeded_draws
from moebench.worker.launches import list_launches
from moebench.worker.poison import PoisonedMemory
from moebench.worker.provenance import AutotunerWatch
from moebench.worker.replay import GraphReplay, Replay
from moebench.worker.timing import Clock

# A race that spoils 6% of calls survives 64 of them one time in 50, and 256 one time in 7 million.
# Each step is (calls to have checked, seconds to spend on getting there).
SOAK = ((64, 2.0), (256, 0.05))
CPU_SOAK = ((64, 2.0), (256, 0.5))
ARGUMENT_NAMES = ("x", "topk_weights", "topk_ids")


class Trial:
    def __init__(self, group: LoadedWeights, spec: TrialSpec, clock: Clock, harness_bytes: int) -> None:
        """`harness_bytes` is the device memory that the worker held before it loaded any backend."""
        self.spec, self._group, self._clock = spec, group, clock
        self._gpu = clock.device == "cuda"
        self._draws = seeded_draws(spec, clock.device, normalized=group.layers[0].routes_itself)
        self._layers = [group.layers[index % len(group.layers)] for index in range(spec.draws)]
        # The kernel only ever sees these buffers, never the tensors that the reference reads.
        self._buffers = [tuple(tensor.clone() for tensor in self._arguments(index)) for index in range(spec.draws)]
        # Replays get these and not a method: a reference cycle would keep the case's memory until the next collection.
        self._operands = (self._layers, self._buffers, spec.tokens)
        self._checker = Checker(group.experts, self._draws, self._layers[0].declaration)
        self._harness_bytes = harness_bytes
        self._replay_seconds = math.inf
        self._thorough = self.has_run = False
        self.facts: dict[str, Any] = {"draws": spec.draws, "weight_copies": len(group.layers)}

    def first_call(self) -> None:
        """Compiles whatever the backend compiles."""
        layer = self._layers[0]
        with layer.calling(self.spec.tokens), AutotunerWatch() as watch:
            self._checker.check_form(layer(*self._buffers[0]))
        self._clock.synchronize()
        self.has_run, self.facts["autotuned"] = True, watch.choices

    def check_eagerly(self, reference_cache: Path | None) -> None:
        """For a case's first replicate."""
        self._thorough = True
        self.first_call()
        self._check_inputs_kept()
        self._describe()
        with PoisonedMemory():
            outputs = _call_all(*self._operands, keep=True)
        self._check_inputs_kept()
        self._share_reference(reference_cache)
        self._checker.check(outputs)

    def rehearse(self, reference_cache: Path | None) -> None:
        """For later replicates, where only what is captured and timed gets checked."""
        self.first_call()
        _call_all(*self._operands)  # each copy of the layer may set itself up on its first call
        self._share_reference(reference_cache)

    def capture(self) -> None:
        """Captures with each call on its neighbour's inputs, then checks replays on those and on its own."""
        make = GraphReplay if self.spec.timing == "graph" else Replay
        self._load_inputs(shift=1)
        self._timed = self._checked = make(partial(_call_all, *self._operands))
        self._replay_seconds = self._clock.sample(self._timed, math.inf)  # sizes the samples, and leaves stale data
        if len({output.data_ptr() for output in self._timed.outputs}) < self.spec.draws:
            # The kernel reuses one output buffer, so only copies taken between its calls can be checked.
            self._checked = make(partial(_call_all, *self._operands, keep=True))
        if self._thorough:  # these values have never been at these addresses
            self._checked.run()
            self._checker.check(self._checked.outputs[-1:] + self._checked.outputs[:-1])
        self._load_inputs(shift=0)
        self._checked_replay()

    def sample(self) -> float:
        """Microseconds per call."""
        self._replay_seconds = self._clock.sample(self._timed, self._replay_seconds)
        if self._checked is self._timed:
            self._checker.check(self._timed.outputs)
        return self._replay_seconds / self.spec.draws * 1e6

    def profile(self) -> None:
        self.facts["launches"] = list_launches(self._timed, self.spec.draws, self._gpu)

    def soak(self) -> None:
        """Hunts for rare faults. It comes after the samples because it heats the GPU."""
        start = time.monotonic()
        for calls, seconds in SOAK if self._gpu else CPU_SOAK:
            while self._checker.calls < calls and time.monotonic() - start + self._replay_seconds < seconds:
                self._checked_replay()
        self._check_inputs_kept()

    def tally(self) -> dict[str, Any]:
        return {"error": self._checker.largest_error, "checked_calls": self._checker.calls}

    def _share_reference(self, reference_cache: Path | None) -> None:
        self.facts["inputs"] = f"{self.spec.format} {fingerprint([*self._group.tensors, *self._draws.tensors()])}"
        if reference_cache:
            self._checker.share(reference_cache, self.facts["inputs"])

    def _arguments(self, index: int) -> tuple[Tensor, ...]:
        return self._layers[0].arguments(self._draws.draw(index))

    def _checked_replay(self) -> None:
        self._checked.poison_outputs()
        self._checked.run()
        self._checker.check(self._checked.outputs)

    def _load_inputs(self, shift: int) -> None:
        for index, buffers in enumerate(self._buffers):
            for buffer, value in zip(buffers, self._arguments(index + shift), strict=True):
                buffer.copy_(value)

    def _check_inputs_kept(self) -> None:
        for position, (buffer, value) in enumerate(zip(self._buffers[0], self._arguments(0), strict=True)):
            if not torch.equal(buffer, value):
                name = ARGUMENT_NAMES[position] if len(self._buffers[0]) == 3 else f"argument {position}"
                raise WrongResult(f"the call overwrote its input {name}; the caller still needs it")

    def _describe(self) -> None:
        spec, layer, draws = self.spec, self._layers[0], self._draws
        own_bytes = sum(tensor.nbytes for tensors in (draws.tensors(), *self._buffers) for tensor in tensors)
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()
        self.first_call()  # again, so that a compiler's or an autotuner's memory does not count
        if self._gpu:
            others = self._harness_bytes + self._group.harness_bytes + own_bytes
            self.facts["peak_memory_bytes"] = torch.cuda.max_memory_allocated() - others
        active, pairs = routed_load(draws, spec.experts)
        self.facts |= asdict(layer.choice(spec.tokens)) | {
            "declared": layer.declaration.text if layer.declaration else None,
            "active_experts": active,
            "bytes_moved": active * self._group.expert_bytes + 2 * draws.x[0].nbytes,
            "flops": 2 * self._group.expert_elements * pairs,
            "quantizes_activations": self._checker.activations is not None,
        }


def _call_all(layers: list[Layer], buffers: list[tuple[Tensor, ...]], tokens: int, keep: bool = False) -> list[Tensor]:
    outputs = []
    for layer, arguments in zip(layers, buffers, strict=True):
        with layer.calling(tokens):
            output = layer(*arguments)
        outputs.append(output.clone() if keep else output)
    return outputs
