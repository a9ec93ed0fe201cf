"""What a launcher is given, and what it gives back."""

import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
_FIND_PACKAGE = "import importlib.util as u, sys; print(getattr(u.find_spec(sys.argv[1]), 'origin', None) or '')"


class Unavailable(Exception):
    """The server is not installed, or cannot do what the case asks. The case is skipped."""


@dataclass(frozen=True)
class Speculation:
    method: str  # eagle3, mtp, draft or ngram
    tokens: int
    model: str | None = None
    acceptance: float | None = None  # a synthetic acceptance length


@dataclass(frozen=True, kw_only=True)
class EngineKeys:
    """The options that only the built-in server has. Each is a flag, which its launcher writes and it reads."""

    backend: str = "torch"  # with the side's own copy of a kernel file
    format: str | None = None  # of the experts; by default the model's own
    routing: str | None = None  # given, the weights are seeded
    lm_head: str = "bf16"
    timing: str = "eager"
    batch: int = 1
    context: int = 4096


@dataclass(frozen=True)
class EngineSpec(EngineKeys):
    """With what its launcher needs."""

    boot: tuple[str, ...] = ()  # the harness's boot script and its argument, which name the side's code
    name: str | None = None  # of the model, in replies
    refusal: str | None = None  # why it cannot serve the case


@dataclass(frozen=True)
class ServerSpec:
    """Cases with equal specs share a launch."""

    server: str
    model: str | None = None  # an absolute path, a hub id, or the name that a server knows it by
    dummy: bool = False
    prefix_cache: bool = False
    speculation: Speculation | None = None
    arguments: tuple[str, ...] = ()  # the user's, which come last and so win
    engine: EngineSpec | None = None

    @property
    def is_url(self) -> bool:
        return is_url(self.server)


@dataclass(frozen=True)
class Place:
    """Where a server is to run."""

    python: str
    root: Path
    variables: dict[str, str]
    port: int

    def executable(self, name: str) -> str | None:
        found = shutil.which(self.root / name if "/" in name else name, path=self.variables.get("PATH"))
        return str(found) if found else None

    def package(self, name: str) -> str:
        """The file that importing it would load. It is not imported."""
        if not (file := self.ask(_FIND_PACKAGE, name)):
            raise Unavailable(f"{name} is not installed: install it, or name its environment with --python")
        return file

    def ask(self, code: str, *arguments: str) -> str:
        """The last line that the code prints under this interpreter. Empty if it fails."""
        command = [self.python, "-c", code, *arguments]
        asked = subprocess.run(command, cwd=self.root, env=self.variables, capture_output=True, text=True, check=False)
        return "" if asked.returncode else asked.stdout.strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Launch:
    command: list[str]
    program: str  # the file that is the server's own code
    variables: dict[str, str] = field(default_factory=dict)  # defaults: the side's own win
    fields: dict[str, Any] = field(default_factory=dict)  # added to every request
    packages: tuple[str, ...] = ()  # of Python, that the server is known to import


def is_url(server: str) -> bool:
    return server.lower().startswith(("http://", "https://"))
