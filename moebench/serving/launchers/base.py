"""What a launcher is given, and what it gives back."""

import shutil
import subprocess
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from moebench.specs import Speculation

HOST = "127.0.0.1"
_FIND_PACKAGE = "import importlib.util as u, sys; print(getattr(u.find_spec(sys.argv[1]), 'origin', None) or '')"


class Unavailable(Exception):
    """The server is not installed, or cannot do what the case asks. The case is skipped."""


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
    tp: int = 1

    def gives(self, *flags: str) -> bool:
        """Whether the user's arguments have one of these. Engines take _ for -."""
        return any(word.partition("=")[0].replace("_", "-").startswith(flags) for word in self.arguments)

    def value_of(self, flag: str | None) -> str | None:
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return next((value for name, value in reversed(list(pairwise(words))) if name.replace("_", "-") == flag), None)

    @property
    def is_url(self) -> bool:
        return is_url(self.server)


@dataclass(frozen=True)
class Traits:
    """What is known of a kind of server before it starts."""

    gpu_bytes: float | None = None  # beyond its weights and KV cache. If that is unknown, a launch is measured
    host_bytes: float = 0.0
    memory_flags: tuple[str, ...] = ()  # with one of these, the user decides its memory
    context_flag: str | None = None
    sleep: tuple[str, str] | None = None  # the paths that make it give up the GPU's memory, and take it back


@dataclass(frozen=True)
class Limits:
    """What a launch's workloads need, so that it can leave the rest of the GPU to others."""

    context: int  # tokens of one request
    requests: int  # at once
    kv_tokens: int
    kv_bytes: int  # over all its GPUs


@dataclass(frozen=True)
class Place:
    """Where a server is to run."""

    python: str
    root: Path
    variables: dict[str, str]
    port: int
    limits: Limits | None = None
    profile_folder: Path | None = None  # for its traces, if it is to be profiled
    sleeps: bool = False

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
class LaunchCommand:
    command: list[str]
    program: str  # the file that is the server's own code
    variables: dict[str, str] = field(default_factory=dict)  # defaults: the side's own win
    fields: dict[str, Any] = field(default_factory=dict)  # added to every request
    packages: tuple[str, ...] = ()  # of Python, that the server is known to import
    profile_options: dict[str, Any] | None = None  # for /start_profile. None if it cannot be profiled


def is_url(server: str) -> bool:
    return server.lower().startswith(("http://", "https://"))
