"""Fills fresh tensors with 0xFF bytes, NaN in every float type, so that what a kernel leaves unwritten shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)


class PoisonedMemory(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and function in _ALLOCATORS and type(result) is Tensor:
            _fill(result)
        return result


def _fill(tensor: Tensor) -> None:
    if tensor.layout == torch.strided and not tensor.is_meta:
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
