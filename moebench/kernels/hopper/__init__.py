"""Kernels for Hopper and sizes that are multiples of 128: inline PTX, TMA and overlapped launches."""
