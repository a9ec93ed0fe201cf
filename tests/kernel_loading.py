"""Imports nothing at the top, since a fresh process must first turn the garbage collector off."""

import gc


def load_for_good():
    """Otherwise every collection would walk all of torch."""
    gc.disable()
    import kernel_cases  # noqa: F401

    gc.freeze()
    gc.enable()
