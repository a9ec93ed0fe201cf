"""Brings the sides' code to nodes that share no disk with this machine, and says where it lies there.

A checkout goes to the node's cache under its own name. All other files go to a mirror: a folder of that cache in which
each has the path that it has here.
"""

import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from moebench.cluster.agent import AgentClient, GpuAgent
from moebench.cluster.archives import Archive, deliver, mirror_of
from moebench.cluster.needs import Needs, argument_files, local_drafter, named_files
from moebench.cluster.pool import AgentPool
from moebench.errors import InputError
from moebench.host.cache import cache_folder
from moebench.scenario.case import Case, SideCase
from moebench.sides.side import HARNESS, Side


class SharedDisk:
    """For the GPUs of this machine, where every path holds as it is."""

    def __init__(self, sides: list[Side]) -> None:
        self._sides = {side.name: side for side in sides}

    def sides(self, gpu: AgentClient) -> list[Side]:
        return list(self._sides.values())

    def cases(self, gpu: AgentClient, cases: list[Case]) -> list[Case]:
        return cases

    def path(self, gpu: AgentClient, path: Path) -> Path:
        return path


@dataclass(frozen=True)
class _Node:
    cache: Path
    python: str
    harness: Path


class FileSync(SharedDisk):
    def __init__(self, sides: list[Side], cases: list[Case], pool: AgentPool, say: Callable[[str], None]) -> None:
        super().__init__(sides)
        self._needs, self._cache = Needs(), cache_folder()
        self._needs.expected |= {Path(side.python) for side in sides if side.python != sys.executable}
        for side in sides:
            self._needs.add_side(side)
            for case in (case.sides[side.name] for case in cases if side.name in case.sides):
                self._needs.add_case(case, side)
        self._needs.check_size()
        self._nodes: dict[AgentClient, _Node] = pool.each(
            dict.fromkeys(pool.gpus, partial(_look, self._needs.expected)), drop_failing=True
        )
        if self._needs.left_out:
            folders = ", ".join(sorted(map(str, self._needs.left_out)))
            say(f"Too large to send: {folders}. If the code reads there, make it a package or use `ab` in a repository")
        say("Sending the code to the cluster")
        self._mirror = mirror_of(self._needs.sent)
        for entry in (self._mirror, *(Archive("checkouts", side.root.name) for side in sides if side.repository)):
            deliver(entry, pool)

    def sides(self, gpu: AgentClient) -> list[Side]:
        node, there = self._nodes[gpu], partial(self.path, gpu)
        return [
            replace(
                side,
                python=node.python if side.python == sys.executable else side.python,
                root=there(side.root),
                variables={name: self._variable(gpu, value) for name, value in side.variables.items()},
                repository=side.repository and there(side.repository),
                foreign=tuple(map(there, side.foreign)),
                caches=side.caches and there(side.caches),
                harness=node.harness,
                mirror=there(Path("/")),
            )
            for side in self._sides.values()
        ]

    def cases(self, gpu: AgentClient, cases: list[Case]) -> list[Case]:
        return [
            replace(case, sides={name: self._case(gpu, own, self._sides[name]) for name, own in case.sides.items()})
            for case in cases
        ]

    def path(self, gpu: AgentClient, path: Path) -> Path:
        cache = self._nodes[gpu].cache
        if path.is_relative_to(self._cache):
            return cache / path.relative_to(self._cache)
        return cache / self._mirror.kind / self._mirror.name / path.relative_to("/")

    def _case(self, gpu: AgentClient, case: SideCase, side: Side) -> SideCase:
        files = named_files(case)
        moved: dict[str, Any] = {
            key: str(path if key == "model" else self.path(gpu, path)) for key, path in files.items()
        }
        source, _, name = side.backend_of(case).rpartition(":")
        if source.endswith(".py") and Path(source).is_absolute():
            moved["backend"] = f"{self.path(gpu, Path(source))}:{name}"
        if (drafter := local_drafter(case)) and case.serving.speculative:
            moved["speculative"] = replace(case.serving.speculative, model=str(drafter))
        if named := {word: path for word, path in argument_files(case, side).items() if path in self._needs.sent}:
            words = case.serving.server_args
            moved["server_args"] = tuple(str(self.path(gpu, named[w])) if w in named else w for w in words)
        folders = {key: self.path(gpu, folder.resolve()) for key, folder in case.folders.items()}
        return replace(case, spec=replace(case.spec, **moved), folders=folders)

    def _variable(self, gpu: AgentClient, value: str) -> str:
        def moved(part: str) -> str:
            path = Path(os.path.normpath(part))
            return str(self.path(gpu, path)) if path in self._needs.sent or path.is_relative_to(self._cache) else part

        return os.pathsep.join(map(moved, value.split(os.pathsep)))


def _look(expected: set[Path], agent: GpuAgent) -> _Node:
    if absent := sorted(str(path) for path in expected if not path.exists()):
        raise InputError(
            f"the node {socket.gethostname()} lacks {', '.join(absent)}. Programs, local models and large files are "
            "not sent: put them at the same path on every node, or name a model by its hub id."
        )
    return _Node(cache_folder(), sys.executable, HARNESS)
