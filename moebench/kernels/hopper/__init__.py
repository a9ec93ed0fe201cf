"""Kernels for Hopper: inline PTX, TMA and overlapped launches."""
