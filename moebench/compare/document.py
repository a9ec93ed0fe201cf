"""Everything that a report says, before it is given a form."""

from dataclasses import dataclass, field, replace
from typing import Any

from moebench.common import grouped
from moebench.errors import InputError
from moebench.formats.variants import variant_named
from moebench.results.records import Environment, Header, Roofline, SideRecord
from moebench.specs import BlockConfig, Keys, block_config

Row = dict[str, Any]


@dataclass(frozen=True)
class Document:
    """The rows are those of `--to json`; docs/results.md lists their keys."""

    is_comparison: bool
    headline: str  # one line of plain text: the verdict, or a count of statuses
    rows: list[Row]
    sides: list[SideRecord]
    environment: Environment | None
    roofline: Roofline | None = None
    warnings: list[str] = field(default_factory=list)  # plain text that must stand beside the table
    notes: list[str] = field(default_factory=list)  # plain text on the method, below the table
    command: str | None = None  # a shell line that repeats the measurement
    margin: float | None = None
    geomean: dict[str, float | None] | None = None  # delta, low, high and rows, over the timed kernel rows
    scenarios: dict[str, str] = field(default_factory=dict)  # the text of the files that `command` names
    details: list[Row] = field(default_factory=list)  # finer than the rows, with a 5% of error of their own
    layers: list[str] = field(default_factory=list)  # a line for each MoE layer that the kernel cases measure
    missed_the_repository: bool = False  # the sides differ in git, but neither loaded those changes from the repository

    @classmethod
    def heading(cls, header: Header) -> "Document":
        """What a stored run's report says apart from its rows and findings."""
        margin, about = header.rule.margin if header.rule else None, (header.sides, header.environment, header.roofline)
        heading = cls(bool(header.rule), "", [], *about, command=header.shell_line, margin=margin)
        layers = _layers(header)
        remarked = [line for line, has_remark in layers.items() if has_remark]
        return replace(heading, scenarios=header.scenarios, layers=list(layers), notes=remarked)


def _layers(header: Header) -> dict[str, bool]:
    """Each one's line, and whether it ends in a remark on the model's config."""
    described = (keys for case in header.cases for keys in case.sides.values() if "layer_note" in keys)
    return {
        f"{layer}, {' or '.join(dict.fromkeys(str(keys.get('format')) for keys in alike))}{remark}": bool(remark)
        for (layer, remark), alike in grouped(described, _layer).items()
    }


def _layer(keys: Keys) -> tuple[str, str]:
    """The words before its formats, and those after them. Sizes are those of the whole layer."""
    try:
        variant = str(variant_named(keys["variant"], keys))
        experts, width = keys["experts"] * keys["ep"], keys["intermediate"] * keys["tp"]
        remarks = [_block(block_config(keys), keys["tp"])] if keys.get("scope") == "block" else []
    except (InputError, AttributeError, KeyError, TypeError, ValueError):  # from a later version, or edited
        return str(keys.get("model") or "unknown"), ""
    remarks += [keys["layer_note"]] if keys["layer_note"] else []
    name = ", layer ".join(str(keys[key]) for key in ("model", "layer") if keys.get(key) is not None)
    sizes = f"top {keys.get('top_k')} of {experts} experts, hidden {keys.get('hidden')}, intermediate {width}"
    return f"{name}{': ' if name else ''}{sizes}, {variant}", "".join(f"; {remark}" for remark in remarks)


def _block(block: BlockConfig, tp: int) -> str:
    shared = f"a {'gated ' * block.shared_gate}16-bit shared expert of {block.shared_intermediate * tp}"
    parts = {
        f"a {block.scoring} router": True,
        f"a bias on its {block.router_bias}": block.router_bias != "none",
        f"top {block.top_groups} of {block.expert_groups} groups": block.expert_groups > 1,
        "renormalized" if block.renormalize else "not renormalized": True,
        f"scaled by {block.routed_scale:g}": block.routed_scale != 1,
        shared if block.shared_intermediate else "no shared expert": True,
        f"latent projections from and to {block.model_hidden}": block.model_hidden,
        "a latent norm": block.latent_norm,
    }
    return f"the whole block, with {', '.join(part for part, present in parts.items() if present)}"
