"""Keeps Python's collector away from what a process imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """torch and the engines import millions of objects that stay. Walking them takes a quarter of an import's time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
