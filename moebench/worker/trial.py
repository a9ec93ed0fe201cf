"""One case in one worker: call it eagerly, capture it, sample it, and keep checking what it returns."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moebench.backends.base import Layer
from moebench.specs import TrialSpec
from moebench.worker.check import Checker, WrongResult, check_form
from moebench.worker.fresh import FreshTokens
from moebench.worker.group import LoadedWeights
from moebench.worker.inputs import fingerprint, routed_load, seeded_draws
from moebench.worker.launches import Profiler
from moebench.worker.poison import PoisonedMemory, poison_if_reused
from moebench.worker.provenance import AutotunerWatch
from moebench.worker.replay import GraphReplay, Replay
from moebench.worker.timing import Clock
from moebench.worker.unchanged import bits_of, check_inputs
from moebench.worker.untimed import UntimedCall

# A race that spoils 6% of calls survives 64 of them one time in 50, and 256 one time in 7 million.
# Each step is (calls to have checked, seconds to spend on getting there).
SOAK = ((64, 2.0), (256, 0.05))
CPU_SOAK = ((64, 2.0), (256, 0.5))


class Trial:
    def __init__(self, group: LoadedWeights, spec: TrialSpec, clock: Clock, harness_bytes: int) -> None:
        """`harness_bytes` is the device memory that the worker held before it loaded any backend."""
        self.spec, self._group, self._clock = spec, group, clock
        self._gpu = clock.device == "cuda"
        self._draws = seeded_draws(spec, clock.device, group.layers[0].routes_itself, group.experts.block)
        self._layers = [group.layers[index % len(group.layers)] for index in range(spec.draws)]
        # The kernel only ever sees these buffers, never the tensors that the reference reads.
        self._buffers = [tuple(tensor.clone() for tensor in self._arguments(index)) for index in range(spec.draws)]
        # Replays get these and not a method: a reference cycle would keep the case's memory until the next collection.
        self._operands = (self._layers, self._buffers)
        self._checker = Checker(group.experts, self._draws, self._layers[0].declaration)
        self._fresh = FreshTokens(self._draws, self._buffers, spec.scope == "block")
        self._harness_bytes = harness_bytes
        self._replay_seconds = math.inf
        self._thorough = self.has_run = False
        self.facts: dict[str, Any] = {"draws": spec.draws, "weight_copies": len(group.layers)}
        self.facts["inputs"] = f"{spec.format} {fingerprint([*group.tensors, *self._draws.tensors()])}"
        self.tuned_files: list[str] = []

    def first_call(self) -> None:
        """Compiles whatever the backend compiles. `check_eagerly` or `rehearse` comes next."""
        with AutotunerWatch() as watch:
            _call(self._layers[0], self._buffers[0], keep=True)
        self._clock.synchronize()
        self.has_run, self.facts["autotuned"] = True, watch.choices | self._layers[0].autotuned(self.spec.tokens)

    def check_eagerly(self, reference_cache: Path | None, is_base: bool = False) -> None:
        """For a case's first replicate."""
        self._thorough = True
        check_inputs(self._buffers[:1], [self._arguments(0)])
        self._describe()
        with PoisonedMemory():
            outputs = _call_all(*self._operands, keep=True)
        self._check_inputs_kept()
        self.facts["outputs"] = bits_of(outputs)
        self._share_reference(reference_cache, is_base)
        self._checker.check(outputs)

    def rehearse(self, reference_cache: Path | None) -> None:
        """For later replicates, where only what is captured and timed gets checked."""
        others = slice(1, len(self._group.layers))  # each copy of the layer may set itself up on its first call
        _call_all(self._layers[others], self._buffers[others])
        self._share_reference(reference_cache)

    def capture(self) -> None:
        """Captures with each call on its neighbour's inputs. Later replicates are checked only after their samples."""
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
        if self._thorough:
            self._checked_replay()
        self._timed.renew_inputs = self._fresh.renew
        self._fresh.renew()  # its first run loads kernels, which the other workers would wait for in a sample
        self._clock.synchronize()

    def sample(self) -> float:
        """Microseconds per call."""
        self._replay_seconds = self._clock.sample(self._timed, self._replay_seconds)
        if self._thorough:
            for output in self._timed.outputs:
                self._checker.check_form(output)
            self._fresh.keep_spot(self._timed.outputs, reused=self._checked is not self._timed)
        return self._replay_seconds / self.spec.draws * 1e6

    def start_profiler(self) -> None:
        self._fresh.renew()
        self._clock.synchronize()
        self._profiler = Profiler(self._gpu)

    def profile(self) -> None:
        self._profiler.run(self._timed)

    def stop_profiler(self) -> None:
        self.facts |= self._profiler.stop(self.spec.draws)
        if self.spec.scope == "block":  # no name or order tells the experts' matmuls from the router's and shared ones
            by_launch = {launch["name"]: launch["time_us"] for launch in self.facts["launches"]}
            self.facts |= {"stages_us": by_launch, "stage_order": list(by_launch)}

    def check_again(self, reference_cache: Path | None = None) -> None:
        """After the timed calls, which may have left the kernel in another state."""
        self._share_reference(reference_cache)
        self._fresh.check_spots(self._group.experts, self._layers[0].declaration)
        self._load_inputs(shift=0)
        self._checked_replay()

    def check_untimed(self, passed: Sequence[int] = ()) -> None:
        """For a case's first replicate: the calls that a server makes, and the timed ones do not.

        `passed` are the token counts at which this layer has passed them.
        """
        group, tokens = self._group, self.spec.tokens
        for call in group.untimed.calls(tokens):
            self._call_untimed(call)
        if self.spec.timing == "graph":
            self._replay_untimed(call for call in group.untimed.calls(tokens) if not call.on_second_layer)
        if smaller := [size for size in passed if size < tokens]:
            for size in {min(smaller), max(smaller)}:
                self._call_untimed(group.untimed.after_larger(size, tokens))

    def soak(self) -> None:
        """Hunts for rare faults. It comes after the samples because it heats the GPU."""
        start = time.monotonic()
        for calls, seconds in SOAK if self._gpu else CPU_SOAK:
            while self._checker.calls < calls and time.monotonic() - start + self._replay_seconds < seconds:
                self._checked_replay()
        self._check_inputs_kept()

    def tally(self) -> dict[str, Any]:
        return {"error": self._checker.largest_error, "checked_calls": self._checker.calls}

    def _share_reference(self, reference_cache: Path | None, is_base: bool = False) -> None:
        if reference_cache:
            self._checker.share(reference_cache, self.facts["inputs"], self.facts.get("outputs"), is_base)

    def _arguments(self, index: int) -> tuple[Tensor, ...]:
        return self._layers[0].arguments(self._draws.draw(index))

    def _checked_replay(self) -> None:
        self._checker.check(self._poisoned_replay())

    def _poisoned_replay(self) -> list[Tensor]:
        for replay in {self._timed, self._checked}:
            replay.poison_outputs()
        self._checked.run()
        return self._checked.outputs

    def _call_untimed(self, call: UntimedCall) -> None:
        layer = self._group.second_layer if call.on_second_layer else self._layers[0]
        if layer is None:
            return
        arguments = layer.arguments(call.draw)
        if self.spec.timing == "eager":  # a graph leaves out such work anyway
            self._clock.hold()
        given = tuple(tensor.clone() for tensor in arguments)
        with self._group.harness_memory() if call.on_second_layer else nullcontext():
            with PoisonedMemory():
                output = _call(layer, given, keep=True)
            check_inputs([given], [arguments])
            call.check(output)
            del output  # what stays is the second layer's workspace

    def _replay_untimed(self, calls: Iterator[UntimedCall]) -> None:
        while batch := list(islice(calls, self.spec.draws)):
            for buffers, call in zip(self._buffers, cycle(batch)):
                _copy(buffers, self._layers[0].arguments(call.draw))
            for output, call in zip(self._poisoned_replay(), cycle(batch)):
                call.check(output)

    def _load_inputs(self, shift: int) -> None:
        for index, buffers in enumerate(self._buffers):
            _copy(buffers, self._arguments(index + shift))

    def _check_inputs_kept(self) -> None:
        check_inputs(self._buffers, [self._arguments(index) for index in range(self.spec.draws)])
        for watch in self._group.watches:
            watch.check()

    def _describe(self) -> None:
        spec, layer, draws = self.spec, self._layers[0], self._draws
        own_bytes = sum(tensor.nbytes for tensors in (draws.tensors(), *self._buffers) for tensor in tensors)
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()
        _call(layer, self._buffers[0])  # again, so that a compiler's or an autotuner's memory does not count
        if self._gpu:
            others = self._harness_bytes + self._group.harness_bytes + own_bytes
            self.facts["peak_memory_bytes"] = torch.cuda.max_memory_allocated() - others
        active, pairs = routed_load(draws, spec.experts)
        choice = asdict(layer.choice(spec.tokens))
        self.tuned_files = [*filter(None, [choice["tuned_file"], *choice.pop("other_tuned_files")])]
        self.facts |= choice | {
            "declared": layer.declaration.text if layer.declaration else None,
            "active_experts": active,
            "bytes_moved": active * self._group.expert_bytes + self._group.block_bytes + 2 * draws.x[0].nbytes,
            "flops": 2 * (self._group.expert_elements * pairs + self._group.block_elements * spec.tokens),
            "quantizes_activations": self._checker.activations is not None,
        }


def _call(layer: Layer, arguments: tuple[Tensor, ...], keep: bool = False) -> Tensor:
    """With `keep`, it returns a copy that is taken at once, and poisons a buffer that the kernel reuses."""
    x = arguments[0]
    with layer.calling(x.shape[0]):
        output = layer(*arguments)
    if not keep:
        return output
    check_form(output, x)
    if x.numel() and output.untyped_storage().data_ptr() == x.untyped_storage().data_ptr():
        raise WrongResult("the call returned or overwrote its input x; the caller still needs it")
    kept = output.clone()
    poison_if_reused(output)
    return kept


def _call_all(layers: list[Layer], buffers: list[tuple[Tensor, ...]], keep: bool = False) -> list[Tensor]:
    return [_call(layer, arguments, keep) for layer, arguments in zip(layers, buffers, strict=True)]


def _copy(buffers: tuple[Tensor, ...], values: tuple[Tensor, ...]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        buffer.copy_(value)
