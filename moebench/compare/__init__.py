"""Pairing, intervals and verdicts, as pure functions. docs/statistics.md explains the method."""
