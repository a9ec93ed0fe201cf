"""A case as the worker sees it."""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Job:
    hidden: int
    intermediate: int  # of this rank
    experts: int  # of this rank
    top_k: int
    tp: int
    ep: int
    format: str
    variant: str
    checkpoint: str | None  # a local folder; without one the weights are seeded
    layer: int | None
    producer: str | None
    scale_shape: str | None
    routing: str
    padding: float
    seed: int
    timing: str
    tokens: int
    draws: int  # calls per replay, each with its own inputs and routing

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Job":
        return cls(**{field.name: settings[field.name] for field in fields(cls)})
