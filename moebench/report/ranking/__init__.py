"""Backends in the order of their speed, for each layer and format."""
