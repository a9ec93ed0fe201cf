"""Where a model's tensors come from: a checkpoint, or a seed. Only experts keep a quantized format."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from moebench.engine.architecture import Architecture
from moebench.errors import InputError
from moebench.formats.checkpoints.layouts import FLOATS
from moebench.formats.checkpoints.load import load_experts, load_linear
from moebench.formats.checkpoints.locate import Checkpoint, open_checkpoint, tensor_files
from moebench.formats.facts import Format
from moebench.formats.seeded import seeded_experts
from moebench.formats.weights import Experts


class Weights(ABC):
    def __init__(self, format: Format, dtype: torch.dtype, device: str) -> None:
        self.format, self.dtype, self.device = format, dtype, device

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def norm(self, module: str, size: int) -> Tensor: ...

    @abstractmethod
    def linear(self, module: str, rows: int, columns: int) -> Tensor: ...

    @abstractmethod
    def offsets(self, name: str, size: int) -> Tensor: ...

    @abstractmethod
    def experts(self, architecture: Architecture, stack: str, layer: int) -> Experts:
        """The caller's own copy. `stack` is what the names of the layers start with: `model` or `mtp`."""

    def first_of(self, *modules: str) -> str:
        """Checkpoints differ in what they call a module."""
        return next((module for module in modules if self.has(f"{module}.weight")), modules[0])


class Stored(Weights):
    def __init__(self, folder: Path, format: Format, dtype: torch.dtype, device: str) -> None:
        super().__init__(format, dtype, device)
        self._folder, self._files = folder, tensor_files(folder)
        self._opened = {file: safe_open(file, framework="pt") for file in set(self._files.values())}

    def has(self, name: str) -> bool:
        return name in self._files

    def norm(self, module: str, size: int) -> Tensor:
        return self._read(f"{module}.weight", size).to(self.device, self.dtype)

    def linear(self, module: str, rows: int, columns: int) -> Tensor:
        name = f"{module}.weight"
        plain = self.has(name) and self._opened[self._files[name]].get_tensor(name).dtype in FLOATS
        if not plain and any(self.has(f"{module}.{part}") for part in ("weight", "weight_packed", "qweight")):
            return load_linear(self._quantized, self._files, module, (rows, columns), self.device).to(self.dtype)
        return self._read(name, rows, columns).to(self.device, self.dtype)

    def offsets(self, name: str, size: int) -> Tensor:
        return self._read(name, size).to(self.device, torch.int64)

    def experts(self, architecture: Architecture, stack: str, layer: int) -> Experts:
        return load_experts(self._folder, layer, self.format, self.device, drafter=stack == "mtp")

    @cached_property
    def _quantized(self) -> Checkpoint:
        return open_checkpoint(self._folder)

    def _read(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise InputError(f"{self._folder} lacks the tensor {name}. Check that the checkpoint is complete.")
        tensor: Tensor = self._opened[self._files[name]].get_tensor(name)
        if tensor.shape != shape:
            raise InputError(
                f"{self._folder}: the tensor {name} has shape {list(tensor.shape)}, but the config says {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        return tensor


class Seeded(Weights):
    """Every layer gets its own copy of the same experts: time depends on where weights lie, not on their values."""

    def __init__(self, seed: int, format: Format, dtype: torch.dtype, device: str) -> None:
        super().__init__(format, dtype, device)
        self._seed, self._generator = seed, torch.Generator(device).manual_seed(seed)
        self._experts: Experts | None = None

    def has(self, name: str) -> bool:
        return False

    def norm(self, module: str, size: int) -> Tensor:
        return torch.ones(size, dtype=self.dtype, device=self.device)

    def linear(self, module: str, rows: int, columns: int) -> Tensor:
        values = torch.empty(rows, columns, dtype=self.dtype, device=self.device)
        return values.normal_(std=columns**-0.5, generator=self._generator)

    def offsets(self, name: str, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64, device=self.device)

    def experts(self, architecture: Architecture, stack: str, layer: int) -> Experts:
        sizes = architecture.experts, architecture.hidden, architecture.expert_width
        self._experts = self._experts or seeded_experts(
            self.format, *sizes, self._seed, self.device, architecture.variant
        )
        return self._experts.clone()
