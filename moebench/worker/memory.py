"""The device memory that torch's allocator holds."""

import torch

IDLE_LIMIT_BYTES = 2**29


def allocated_bytes() -> int:
    return torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0


def release_idle_memory() -> None:
    """Leaves room for other workers and for graphs' own pools. Small amounts are kept, since freeing is slow."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() - allocated_bytes() > IDLE_LIMIT_BYTES:
        torch.cuda.empty_cache()
