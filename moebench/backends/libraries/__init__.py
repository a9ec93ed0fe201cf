"""Adapters for kernel libraries, which are called without an engine around them."""
