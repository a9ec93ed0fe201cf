"""Any command that serves the OpenAI API on `{port}`. It is split like a shell's, but no shell runs it."""

import re
import shlex
import sys
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from moebench.serving.launchers.base import LaunchCommand, Place, ServerSpec, Traits, Unavailable

_MODULE = re.compile(r"\w[\w.]*")
_IMPORT = re.compile(r"(?:^\s*(?:from|import)|python\S* -m) +(\w+)", re.MULTILINE)  # in Python, or in a shell's script
TRAITS = Traits()


def launch(spec: ServerSpec, place: Place) -> LaunchCommand:
    values = {"port": str(place.port), "model": spec.model or "", "python": place.python, "tp": str(spec.tp)}
    values["profile"] = str(place.profile_folder or "")
    words = [
        re.sub(r"\{(port|model|python|tp|profile)\}", lambda m: values[m[1]], word) for word in shlex.split(spec.server)
    ]
    assignments = list(takewhile(re.compile(r"\w+=").match, words[:-1]))
    name, *arguments = words[len(assignments) :]
    executable = place.executable(name)
    if executable is None:
        raise Unavailable(f"{name} is no executable in the side's folder or on its PATH")
    script = next((place.root / word for word in arguments[:2] if Path(word).suffix in (".py", ".sh")), executable)
    prefix = ["env", *assignments] if assignments else []
    modules = [module for flag, module in pairwise(arguments) if flag == "-m"][:1]
    modules += _IMPORT.findall(script_text(Path(script)))
    packages = {module.partition(".")[0] for module in modules if _MODULE.fullmatch(module)} - sys.stdlib_module_names
    profiled: dict[str, Any] | None = {} if place.profile_folder and "{profile}" in spec.server else None
    return LaunchCommand(
        [*prefix, executable, *arguments, *spec.arguments],
        str(script),
        packages=tuple(sorted(packages)),
        profile_options=profiled,
    )


def script_text(file: Path) -> str:
    """Empty unless it is a script. Without a `#!` line, into which pip writes the path of its own environment."""
    with suppress(OSError), file.open(errors="replace") as stream:
        first = stream.readline(4096)
        if first.startswith("#!") or file.suffix in (".py", ".sh"):
            return ("" if first.startswith("#!") else first) + stream.read()
    return ""
