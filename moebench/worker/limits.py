"""What bounds a Triton tile on this device."""

import importlib
from typing import Any

import torch

HOPPER_SHARED_BYTES = 227 * 1024


def tile_limits() -> dict[str, Any]:
    """Without a GPU, Triton's interpreter stands in for a Hopper."""
    if not torch.cuda.is_available():
        return {"shared_bytes": HOPPER_SHARED_BYTES, "arch": "90"}
    driver = importlib.import_module("triton").runtime.driver.active
    properties = driver.utils.get_device_properties(torch.cuda.current_device())
    return {"shared_bytes": properties["max_shared_mem"], "arch": str(driver.get_current_target().arch)}
