"""Spreads a command over several GPUs: of this machine, or of a Ray cluster."""
