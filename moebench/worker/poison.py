"""Fills fresh tensors with 0xFF bytes, NaN in every float type, so that what a kernel leaves unwritten shows."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)
_returned = WeakSet[torch.UntypedStorage]()


class PoisonedMemory(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and function in _ALLOCATORS and type(result) is Tensor:
            _fill(result)
        return result


def poison(output: Tensor) -> None:
    """What else shares its storage is left alone."""
    with torch.inference_mode():  # or a kernel that runs in that mode would return tensors that we may not fill
        output.fill_(torch.nan)


def poison_if_reused(output: Tensor) -> None:
    """A buffer that came back twice is an output buffer. One that came back once may be other state of the kernel."""
    if (storage := output.untyped_storage()) in _returned:
        poison(output)
    _returned.add(storage)


def _fill(tensor: Tensor) -> None:
    if tensor.layout == torch.strided and not tensor.is_meta:
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xFF)
