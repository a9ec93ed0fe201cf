"""Copies folders into the caches of a cluster's nodes, unless they are there already."""

import hashlib
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from moebench.cluster.agent import AgentClient, GpuAgent
from moebench.cluster.pool import AgentPool
from moebench.host.cache import cache_folder, cached
from moebench.host.scratch import scratch_folder

PIECE_BYTES = 2**25


@dataclass(frozen=True)
class Archive:
    """An entry of the cache. Its name covers its content."""

    kind: str
    name: str
    file: Path | None = None  # without one, it is the entry of that name in this machine's cache


def mirror_of(paths: Iterable[Path]) -> Archive:
    """These files and folders as they are now, each under its absolute path. Folders come without their content."""
    archive, content = scratch_folder() / "mirror.tar", hashlib.sha256()
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in sorted(set(paths) - {Path("/")}):
            tar.add(path, recursive=False)
            content.update(repr((path, path.is_file() and hashlib.sha256(path.read_bytes()).digest())).encode())
    return Archive("mirrors", content.hexdigest()[:16], archive)


def deliver(entry: Archive, pool: AgentPool) -> None:
    """One GPU of each host takes it in. Every GPU then holds it, so that it is not pruned."""
    hold = partial(_hold, entry.kind, entry.name)
    archive = entry.file
    while lacking := [gpu for gpu, has in pool.each(dict.fromkeys(pool.gpus, hold)).items() if not has]:
        archive = archive or _packed(cache_folder(entry.kind) / entry.name)
        takers: dict[AgentClient, Path] = pool.each(
            dict.fromkeys({gpu.host: gpu for gpu in lacking}.values(), _new_file)
        )
        with archive.open("rb") as stream:
            while piece := stream.read(PIECE_BYTES):
                pool.each({gpu: partial(_append, file, piece) for gpu, file in takers.items()})
        pool.each({gpu: partial(_unpack, entry.kind, entry.name, file) for gpu, file in takers.items()})
    if archive:
        archive.unlink()


def _packed(folder: Path) -> Path:
    archive = scratch_folder() / "checkout.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(folder, ".", filter=lambda entry: None if entry.name.endswith("/__pycache__") else entry)
    return archive


class _Absent(Exception):
    pass


def _hold(kind: str, name: str, agent: GpuAgent) -> bool:
    def absent(_: Path) -> None:
        raise _Absent

    try:
        cached(kind, name, absent, agent.exit_stack)
    except _Absent:
        return False
    return True


def _new_file(agent: GpuAgent) -> Path:
    return scratch_folder() / "archive.tar"


def _append(file: Path, piece: bytes, agent: GpuAgent) -> None:
    with file.open("ab") as stream:
        stream.write(piece)


def _unpack(kind: str, name: str, file: Path, agent: GpuAgent) -> None:
    with tarfile.open(file) as tar:
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)  # the default of newer Pythons refuses some links
        cached(kind, name, tar.extractall, agent.exit_stack)
    file.unlink()
