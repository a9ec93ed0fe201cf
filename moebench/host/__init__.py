"""This machine: its processes, folders and GPUs."""
