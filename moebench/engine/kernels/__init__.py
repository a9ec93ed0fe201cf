"""Triton kernels for everything around the experts. They belong to the harness: both sides run the same ones."""
