"""Spreads a command over several cards: of this machine, or of a Ray cluster."""
