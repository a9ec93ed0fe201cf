"""The key `routing`: a seeded distribution, or a recorded trace."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator
from safetensors import SafetensorError, safe_open

from moebench.errors import InputError, suggest
from moebench.scenario.case import SideCase, local_path
from moebench.scenario.reader import Given
from moebench.worker.traces import IDS, SHIPPED, SUFFIX

ROUTINGS = ("uniform", "balanced", "zipf-1.2", "last", *SHIPPED)


def _routing(name: str) -> str:
    if name.endswith(SUFFIX):
        return name
    spelling = "zipf-1.2" if name.lower() == "zipf" else name.lower()
    if match := re.fullmatch(r"zipf-(\d{1,2}(\.\d+)?)", spelling):
        return f"zipf-{float(match[1]):g}"
    if spelling not in ROUTINGS:
        trace = f"A trace is a {SUFFIX} file, which `moebench trace` writes."
        raise InputError(f"unknown routing '{name}'. {suggest(spelling, ROUTINGS)} {trace}")
    return spelling


Routing = Annotated[str, AfterValidator(_routing)]


@dataclass(frozen=True)
class Found:
    label: str
    trace: str | None = None  # a hash of its ids
    shape: tuple[int, int] | None = None  # a trace's experts and top_k

    def misfit(self, experts: int, top_k: int) -> str | None:
        if self.shape is None or self.shape == (experts, top_k):
            return None
        return f"the trace chooses {self.shape[1]} of {self.shape[0]} experts, and the layer {top_k} of {experts}"


def find_routing(name: str, given: Given | None) -> Found:
    if given is None or not (name.endswith(SUFFIX) or name in SHIPPED):
        return Found(name)
    file = SHIPPED.get(name) or local_path(name, given.folder)
    if file is None:
        raise given.error(f"the trace '{name}' does not exist. Paths start at {given.folder}.")
    try:
        digest, shape = _read(file, file.stat().st_mtime_ns)
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise given.error(f"{file} is no routing trace ({error}). Write one with `moebench trace`.") from None
    return Found(file.name.removesuffix(SUFFIX), digest, shape)


def located_routing(case: SideCase) -> str | None:
    """The key as another process needs it. A case keeps a path as written, so that runs from two checkouts compare."""
    name = case.spec.routing
    file = name and name.endswith(SUFFIX) and local_path(name, case.folders["routing"])
    return str(file) if file else name


@cache
def _read(file: Path, modified: int) -> tuple[str, tuple[int, int]]:
    """A kernel may fault on an id that is out of range or repeated, so each is checked here."""
    with safe_open(file, framework="numpy") as opened:
        experts, ids = int((opened.metadata() or {}).get("experts", 0)), opened.get_tensor(IDS)
    if ids.ndim != 3 or ids.dtype.kind not in "iu" or not ids.size:
        raise ValueError(f"{IDS} should hold integers, [tokens, layers, top_k]")
    if ids.min() < 0 or ids.max() >= experts:
        raise ValueError(f"its metadata says {experts} experts, and its ids run from {ids.min()} to {ids.max()}")
    ordered = ids.copy()
    ordered.sort(2)
    if (ordered[..., 1:] == ordered[..., :-1]).any():
        raise ValueError("a token names an expert twice")
    return hashlib.sha256(ids.tobytes()).hexdigest()[:16], (experts, ids.shape[2])
