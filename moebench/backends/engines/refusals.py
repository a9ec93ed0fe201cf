"""Tells a configuration that an engine declines from a fault in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

_REFUSAL = re.compile(
    r"\bnot support|\bunsupported\b|\bonly\b.*\bsupport|disabled for this configuration|unknown moe_backend"
    r"|\bno supported\b|\bno \w+ MoE backends available|\bno longer support|\bhas been removed"
    r"|\bmust be divisible by|\bweights require\b.*\bactivations\b"
    r"|\brequires group_size=|\bsupports --moe-runner-backend",
    re.I,
)


@contextmanager
def refusals_skip(engine: str) -> Iterator[None]:
    """Engines have no exception type for that, so their words decide. For selection only."""
    try:
        yield
    except NotImplementedError as error:
        if not str(error):  # a method that someone forgot to write
            raise RuntimeError(f"{engine} raised NotImplementedError without a reason") from error
        raise
    except (ValueError, AssertionError, RuntimeError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        if _REFUSAL.search(reason):
            raise NotImplementedError(f"{engine} refuses this: {reason.removeprefix('Value error, ')}") from error
        raise
