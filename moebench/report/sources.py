"""Finds and reads what a command names: a stored run, or another tool's result file."""

import glob
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from moebench.compare.build import document_of
from moebench.compare.document import Document
from moebench.compare.joined import joined
from moebench.compare.ranking import UNRANKED, differ_in_backends, ranked
from moebench.compare.separate import Results
from moebench.errors import InputError
from moebench.files import user_path
from moebench.privacy import scrub
from moebench.results import store
from moebench.results.importers import read_results


def run_folder(path: str | os.PathLike[str]) -> Path:
    """Accepts a run's folder, one of its two files, or its name under `results/`."""
    given = user_path(path)
    if given.name in (store.HEADER, store.RECORDS):
        return given.parent
    for folder in (given, store.DEFAULT_PARENT / given):
        if os.path.exists(folder):  # noqa: PTH110 - pathlib raises on a name that is too long
            return folder
    raise InputError(f"{given} does not exist. `moebench list` shows the stored runs.")


def is_peer_file(path: str | os.PathLike[str]) -> bool:
    """A file that is no part of a stored run may be another tool's result."""
    given = user_path(path)
    is_file = os.path.exists(given) and not given.is_dir()  # noqa: PTH110 - as above; a pipe counts too
    return is_file and not (given.name in (store.HEADER, store.RECORDS) and store.is_run(given.parent))


def read_source(path: str | os.PathLike[str]) -> Results:
    return read_results(user_path(path)) if is_peer_file(path) else store.read_run(run_folder(path))


def read_document(path: str | os.PathLike[str]) -> Document:
    return document_of(read_source(path))


def read_sources(pattern: str) -> list[Results]:
    """One side of `compare`."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 - a pattern is no path
    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)) or [pattern]  # noqa: PTH110, PTH207
    sources = [read_source(path) for path in paths]
    for path, source in zip(paths, sources, strict=True):
        if isinstance(source, store.Run) and source.header.rule:
            raise InputError(f"{path} already compares two sides. Show it with `moebench report {path}`.")
    return sources


def read_joined(paths: Sequence[str]) -> Document:
    if peer := next(filter(is_peer_file, paths), None):
        raise InputError(f"{peer} is no stored run, and only those can be joined. Report it on its own.")
    runs = {path: store.read_run(run_folder(path)) for path in paths}
    of_one_side = not any(run.header.rule for run in runs.values())
    documents = {scrub(path): document_of(run) for path, run in runs.items() if of_one_side}
    if documents and (ranking := ranked(documents)):
        return ranking
    try:
        whole = joined(runs)
    except InputError as error:
        raise InputError(f"{error} {UNRANKED}") if differ_in_backends(documents.values()) else error from None
    lines = (run.header.shell_line for run in runs.values())
    return replace(document_of(whole), command="\n".join(f"({line})" if "&&" in line else line for line in lines))
