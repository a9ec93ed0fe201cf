"""Humming's layer on a CPU, with the parameters, encodings and tables that its source describes."""

__version__ = "0.1.21"
