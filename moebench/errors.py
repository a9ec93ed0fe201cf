"""Errors that end a command with a message instead of a traceback."""

import difflib
from collections.abc import Iterable

# How the built-in server's last line begins. A run reads the status of its cases from it.
WRONG_KERNEL, UNSUPPORTED = "Error: the kernel is wrong: ", "Error: cannot serve this: "


class InputError(ValueError):
    """Bad usage or input: exit status 2. The message names the cause and the remedy."""


class JobError(RuntimeError):
    """moebench could not do its job: exit status 1."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid word, or all of them when none is near."""
    valid = list(choices)
    nearest = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.55)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(valid)}."
