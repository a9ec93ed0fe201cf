"""Any command that serves the OpenAI API on `{port}`. It is split like a shell's, but no shell runs it."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

from moebench.serving.launchers.base import Launch, Place, ServerSpec, Unavailable


def launch(spec: ServerSpec, place: Place) -> Launch:
    values = {"port": str(place.port), "model": spec.model or "", "python": place.python}
    words = [re.sub(r"\{(port|model|python)\}", lambda m: values[m[1]], word) for word in shlex.split(spec.server)]
    assignments = list(takewhile(re.compile(r"\w+=").match, words[:-1]))
    name, *arguments = words[len(assignments) :]
    executable = place.executable(name)
    if executable is None:
        raise Unavailable(f"{name} is no executable in the side's folder or on its PATH")
    script = next((place.root / word for word in arguments[:2] if Path(word).suffix in (".py", ".sh")), executable)
    prefix = ["env", *assignments] if assignments else []
    return Launch([*prefix, executable, *arguments, *spec.arguments], str(script))
