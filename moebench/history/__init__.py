"""Stored runs in commit order: where each case changed, and whether the newest commit is slower."""
