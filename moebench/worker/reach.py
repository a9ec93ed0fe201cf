"""Runs a worker, and notes when it executes changed lines: `python reach.py FOLDER boot.py SETUP_JSON`.

FOLDER holds `watched.json`, which maps files to spans of lines. A file's path is appended to `reached` there when one
of those lines runs. Tracing would slow an engine's import severalfold, so it starts only at SIGUSR2.
"""

import inspect
import json
import os
import runpy
import signal
import sys
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

WATCHED, REACHED = "watched.json", "reached"


def _watch(folder: Path) -> None:
    watched, reached = json.loads((folder / WATCHED).read_text()), (folder / REACHED).open("ab", buffering=0)
    real_path = cache(os.path.realpath)

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED  # and no module or class that is being imported
        return on_line if is_function and real_path(frame.f_code.co_filename) in watched else None

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        file = real_path(frame.f_code.co_filename)
        if event == "line" and any(first <= frame.f_lineno <= last for first, last in watched[file]):
            reached.write(os.fsencode(file) + b"\0")
            frame.f_trace_lines = False
        return on_line

    signal.signal(signal.SIGUSR2, lambda *_: sys.settrace(on_call))


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
