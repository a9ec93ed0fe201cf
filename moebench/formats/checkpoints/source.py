"""A checkpoint's tensors, each checked against the layout that its config promises before it is read."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from moebench.errors import InputError
from moebench.formats.checkpoints.locate import Checkpoint


class Source(ExitStack):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self._opened: dict[Path, Any] = {}

    def has(self, name: str) -> bool:
        return self.checkpoint.prefix + name in self.checkpoint.files

    def error(
        self, name: str, problem: str, remedy: str = "Check that config.json belongs to these weights."
    ) -> InputError:
        return InputError(f"{self.checkpoint.folder}: the tensor {self.checkpoint.prefix}{name} {problem}. {remedy}")

    def read(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """On the CPU. A shape of () asks for a per-tensor scale, which comes back with shape (1,)."""
        checkpoint = self.checkpoint
        layout = f"{checkpoint.format.name} from {checkpoint.producer}"
        if not self.has(name):
            raise self.error(name, f"is missing, and {layout} needs it", "Check that the checkpoint is complete.")
        file = checkpoint.files[checkpoint.prefix + name]
        if file not in self._opened:
            self._opened[file] = self.enter_context(safe_open(file, framework="pt"))
        tensor: Tensor = self._opened[file].get_tensor(checkpoint.prefix + name)
        found = tuple(tensor.shape)
        if not shape and tensor.numel() != 1:
            raise self.error(name, f"has shape {list(found)}, but a per-tensor scale is 0-D or has shape [1]")
        # Producers differ in whether a vector of scales is [N] or [N, 1].
        if shape and found != shape and (*found, 1) != shape and found != (*shape, 1):
            transposed = len(shape) > 1 and found == (*shape[:-2], shape[-1], shape[-2])
            hint = ", its transpose (N-first and K-first are mixed up)" if transposed else ""
            raise self.error(name, f"has shape {list(found)}, but {layout} stores {list(shape)}{hint}")
        if tensor.dtype not in dtypes:
            raise self.error(name, f"is {tensor.dtype}, but {layout} stores {dtypes[0]}")
        return tensor.reshape(shape or (1,))
