"""Finds the cause of a failure in a server's output."""

import re

_LOG_LINES, _LONGEST_LINE = 14, 500
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*(?:Error|Exception)(?:: .+|$)")
_COMPLAINT = re.compile(r"\berror\b|\bfailed\b|\bfatal\b|assert|out of memory", re.IGNORECASE)
# What a parent process says once its engine has died of something else.
_ECHO = re.compile(r"WARNING|root cause|EngineDeadError|initialization failed|Received sigquit|CancelledError")


def find_cause(output: str) -> tuple[str | None, str]:
    """The line that names it, if there is one, and the output that leads up to it."""
    lines = _lines(output)
    telling = [(index, line) for index, line in enumerate(lines) if not _ECHO.search(line)]
    raised = [(index, match[0]) for index, line in telling if (match := _EXCEPTION.search(line))]
    complaints = [(index, line.strip()) for index, line in telling[-_LOG_LINES:] if _COMPLAINT.search(line)]
    end, cause = raised[-1] if raised else complaints[0] if complaints else (None, None)
    return cause, "\n".join(lines[: end + 1 if raised and end is not None else None][-_LOG_LINES:])


def last_line(output: str) -> str:
    return next(reversed(_lines(output)), "none yet")


def _lines(output: str) -> list[str]:
    return [_shortened(line.rstrip()) for line in _COLOURS.sub("", output).splitlines() if line.strip()]


def _shortened(line: str) -> str:
    """Between words: half of a secret could not be scrubbed."""
    return line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE].rpartition(' ')[0]} …"
