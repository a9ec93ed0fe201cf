"""Copies folders into the caches of a cluster's nodes, unless they are there already."""

import hashlib
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from moebench.runner import strays
from moebench.runner.cache import cache_folder, cached
from moebench.runner.cards.pool import Pool
from moebench.runner.cards.station import Card, Station

PIECE_BYTES = 2**25


@dataclass(frozen=True)
class Parcel:
    """An entry of the cache. Its name covers its content."""

    kind: str
    name: str
    archive: Path | None = None  # without one, it is the entry of that name in this machine's cache


def mirror_of(paths: Iterable[Path]) -> Parcel:
    """These files and folders as they are now, each under its absolute path. Folders come without their content."""
    archive, content = strays.scratch_folder() / "mirror.tar", hashlib.sha256()
    with tarfile.open(archive, "w", dereference=True) as tar:
        for path in sorted(set(paths) - {Path("/")}):
            tar.add(path, recursive=False)
            content.update(repr((path, path.is_file() and hashlib.sha256(path.read_bytes()).digest())).encode())
    return Parcel("mirrors", content.hexdigest()[:16], archive)


def deliver(parcel: Parcel, pool: Pool) -> None:
    """One card of each host takes it in. Every card then holds it, so that it is not pruned."""
    hold = partial(_hold, parcel.kind, parcel.name)
    archive = parcel.archive
    while lacking := [card for card, held in pool.each(dict.fromkeys(pool.cards, hold)).items() if not held]:
        archive = archive or _packed(cache_folder(parcel.kind) / parcel.name)
        takers: dict[Card, Path] = pool.each(dict.fromkeys({card.host: card for card in lacking}.values(), _new_file))
        with archive.open("rb") as stream:
            while piece := stream.read(PIECE_BYTES):
                pool.each({card: partial(_append, file, piece) for card, file in takers.items()})
        pool.each({card: partial(_unpack, parcel.kind, parcel.name, file) for card, file in takers.items()})
    if archive:
        archive.unlink()


def _packed(folder: Path) -> Path:
    archive = strays.scratch_folder() / "checkout.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(folder, ".", filter=lambda entry: None if entry.name.endswith("/__pycache__") else entry)
    return archive


class _Absent(Exception):
    pass


def _hold(kind: str, name: str, station: Station) -> bool:
    def absent(_: Path) -> None:
        raise _Absent

    try:
        cached(kind, name, absent, station.held)
    except _Absent:
        return False
    return True


def _new_file(station: Station) -> Path:
    return strays.scratch_folder() / "parcel.tar"


def _append(file: Path, piece: bytes, station: Station) -> None:
    with file.open("ab") as stream:
        stream.write(piece)


def _unpack(kind: str, name: str, file: Path, station: Station) -> None:
    with tarfile.open(file) as tar:
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)  # the default of newer Pythons refuses some links
        cached(kind, name, tar.extractall, station.held)
    file.unlink()
