"""Routing traces: safetensors files whose tensor `ids` is [tokens, MoE layers, top_k]. Needs no torch."""

from pathlib import Path
from typing import Any

from moebench.files import write_whole

IDS, SUFFIX = "ids", ".safetensors"
SHIPPED = {file.name.removesuffix(SUFFIX): file for file in Path(__file__).with_name("recorded").glob(f"*{SUFFIX}")}


def trace_file(routing: str) -> Path | None:
    """None for a seeded routing."""
    return Path(routing) if routing.endswith(SUFFIX) else SHIPPED.get(routing)


def write_trace(file: Path, ids: Any, experts: int, source: str) -> None:
    """From a numpy array. An earlier file is replaced only by a whole one."""
    from safetensors.numpy import save

    narrow = ids.astype("uint8" if experts <= 256 else "int32", order="C")
    write_whole(file, save({IDS: narrow}, {"experts": str(experts), "source": source}))
