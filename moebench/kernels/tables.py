"""Plans as the flat JSON objects of a tuned table: {"design": "grouped", "tokens": 16, "up_rows": 64, ...}."""

from dataclasses import asdict
from typing import Any

from .hopper.grouped import Grouped, Tile
from .hopper.prefill import Block, Prefill
from .hopper.single import Single, Slice
from .portable.plans import TARGET_FIELDS, target_fields
from .portable.tiled import Tiled
from .target import Target
from .weights import Plan

# By path and name: the plan, and its part for one projection.
DESIGNS: dict[str, dict[str, tuple[Any, Any]]] = {
    "hopper": {"single": (Single, Slice), "grouped": (Grouped, Tile), "prefill": (Prefill, Block)},
    "portable": {"tiled": (Tiled, None)},
}
PROJECTIONS = ("up", "down")


def entry_of(plan: Any) -> dict[str, Any]:
    fields = asdict(plan)
    for name in TARGET_FIELDS:
        fields.pop(name, None)
    parts = {f"{name}_{key}": value for name in PROJECTIONS for key, value in fields.pop(name, {}).items()}
    return {"design": type(plan).__name__.lower(), **fields, **parts}


def plan_of(entry: Any, path: str, target: Target) -> Plan:
    """Raises ValueError or TypeError for an entry that is no plan of that path."""
    fields = dict(entry)
    design = fields.pop("design", None)
    if design not in DESIGNS[path]:
        raise ValueError(f"the design {design!r} is not one of {', '.join(DESIGNS[path])}")
    for key, value in fields.items():
        if not (isinstance(value, int) and value >= 0) and not (value is None and key.endswith("registers")):
            raise ValueError(f"{key} is {value!r}, not a whole number")
    make, part = DESIGNS[path][design]
    for name in PROJECTIONS if part else ():
        own = [key for key in fields if key.startswith(f"{name}_")]
        fields[name] = part(**{key.partition("_")[2]: fields.pop(key) for key in own})
    plan: Plan = make(**fields) if part else make(**fields, **target_fields(target))
    return plan
