"""Kernels in plain Triton, for any GPU and any size."""
