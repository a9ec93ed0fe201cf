"""The router, shared experts and latent projections around a model's routed experts, from its config. Needs no torch.

A config leaves much of this to the model's code, so only the families of block_families.py are read. Nothing is
guessed: what cannot be read becomes a doubt about a scenario key.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moebench.common import counted
from moebench.formats.block_families import GROUPS, SHARED, BlockFamily, block_family, why_inexpressible
from moebench.formats.detect import Config, family_of, moe_layers_of
from moebench.formats.model_layer import ModelLayer
from moebench.specs import BlockConfig

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
_FIELDS = {  # our key to the config's fields
    "scoring": ("scoring_func", "moe_router_activation_func"),
    "router_bias": ("topk_method", "use_routing_bias"),
    "expert_groups": ("n_group", "num_expert_group"),
    "top_groups": ("topk_group",),
    "renormalize": ("norm_topk_prob", "moe_renormalize"),
    "routed_scale": ("routed_scaling_factor",),
    "latent_norm": ("latent_moe_use_norm",),
}
_WORDS: dict[str, Mapping[object, object]] = {  # for the keys that are no numbers, what each value of a field means
    "scoring": {name: name for name in SCORINGS},
    "router_bias": dict.fromkeys(("noaux_tc", True), "scores")
    | dict.fromkeys(("greedy", "group_limited_greedy", False), "none"),
    "renormalize": {True: True, False: False},
    "latent_norm": {True: True, False: False},
}
_FIELD_WORDS: dict[str, Mapping[object, object]] = {  # of fields with words of their own
    "moe_router_use_sigmoid": {True: "sigmoid"},
    "moe_normalize_expert_weights": {1: True},  # the order of a norm
}
_SHARED_FIELDS = {  # shared_intermediate follows from these two
    "shared_count": ("n_shared_experts", "num_shared_experts"),
    "shared_width": (
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
    ),
}
_READ = {*(name for names in (_FIELDS | _SHARED_FIELDS).values() for name in names), "use_grouped_topk"}
_ABOUT_BLOCK = re.compile(r"router|routing|^route_|gating|scoring|score_func|expert_bias|shared?_(exp|inter|mlp|moe)")
_HARMLESS = re.compile(r"loss|output_router|jitter|dtype|overlap|on_input")  # training, an engine's way, the variant
_DESCRIBING = ("scoring", "router_bias", "expert_groups", "renormalize", "routed_scale", "shared_intermediate")


@dataclass(frozen=True)
class ModelBlock:
    config: BlockConfig = field(default_factory=BlockConfig)
    doubts: dict[str, str] = field(default_factory=dict)  # by scenario key, why the config does not settle it
    notes: tuple[str, ...] = ()


def unknown_block(why: str, model_hidden: int | None = None) -> ModelBlock:
    """The user can still describe it."""
    return ModelBlock(BlockConfig(model_hidden=model_hidden or 0), dict.fromkeys(_DESCRIBING, why))


def block_of(layer: ModelLayer, chosen_layer: int | None = None) -> ModelBlock:
    """`chosen_layer` is the index of the layer, if the user asked for that very one."""
    name = family_of(layer.fields)
    family, hashed = block_family(name), _hash_layers(layer.fields)
    if why := why_inexpressible(name) or _why_unknown(layer.fields, family, chosen_layer in hashed):
        return unknown_block(why, layer.model_hidden)
    assert family
    fields = {each: value for each, value in layer.fields.items() if each not in family.ignores}
    layer = replace(layer, fields=fields)
    values: dict[str, Any] = vars(family.usual) | {"model_hidden": layer.model_hidden or 0}
    notes = [f"{len(hashed)} layers route by token id, and this is the router of the others"] if hashed else []
    doubts = {}
    for key in (*_FIELDS, *SHARED):
        try:
            values[key] = _settled(key, name, family, layer)
            if key in SHARED and values[key]:
                notes += _shared_limit_notes(layer, family, chosen_layer)
        except _Unreadable as problem:
            doubts[key] = str(problem)
    if fields.get("topk_method") == "greedy" or fields.get("use_grouped_topk") is False:
        values |= dict.fromkeys(GROUPS, 1)
    elif values["expert_groups"] > 1 and "topk_group" not in fields:
        doubts["top_groups"] = "has no topk_group"
    return ModelBlock(BlockConfig(**values), doubts, tuple(notes))


class _Unreadable(Exception):
    """Holds the rest of a sentence that starts with the file."""


def _hash_layers(fields: Config) -> list[int]:
    kinds, count = fields.get("mlp_layer_types"), fields.get("num_hash_layers")
    if isinstance(kinds, list):
        return [index for index, kind in enumerate(kinds) if kind == "hash_moe"]
    return list(range(min(count, 4096))) if type(count) is int else []


def _why_unknown(fields: Config, family: BlockFamily | None, hashed: bool) -> str | None:
    if family is None:
        return f"has model_type: {fields.get('model_type')!r:.60}, and that family's router is not known"
    if hashed:
        return "routes this layer by token id (num_hash_layers), which hidden states do not tell"
    if fields.get("mlp_bias"):
        return "has mlp_bias: true, and a block's shared expert has no biases"
    if why := family.refusal(fields):
        return why
    known = _READ.union(*family.names.values(), family.ignores, family.shared_limits)
    for each, value in fields.items():
        if value and each not in known and _ABOUT_BLOCK.search(each) and not _HARMLESS.search(each):
            return f"has {each}: {value!r:.60}, which is about the block and is not understood"
    return None


def _shared_limit_notes(layer: ModelLayer, family: BlockFamily, chosen_layer: int | None) -> list[str]:
    """A block has one activation. Unless a layer was chosen, the first with experts must have one too."""
    if not family.shared_limits:
        return []
    fields, routed = layer.fields, layer.variant.activation.limit
    name = next((name for name in family.shared_limits if fields.get(name)), None)
    indices = (moe_layers_of(fields) or (0,)) if chosen_layer is None else (chosen_layer,)
    limits = fields[name] if name else [0] * (max(indices) + 1)
    if not isinstance(limits, list) or len(limits) <= max(indices):
        raise _Unreadable(f"has {name}: {limits!r:.60}, which is not one value for each layer")
    others = [index for index in indices if (limits[index] or 0) != routed]
    if indices[0] in others:
        raise _Unreadable(
            f"gives the shared expert another activation than the routed ones: its SwiGLU limit is "
            f"{limits[indices[0]] or 'none'!s:.60}, and theirs is {routed or 'none'}"
        )
    return [f"the shared expert has another limit in {counted(len(others), 'layer')}"] if others else []


def _names(key: str, family: BlockFamily) -> tuple[str, ...]:
    return (*family.names.get(key, ()), *(_FIELDS | _SHARED_FIELDS)[key])


def _said(key: str, layer: ModelLayer, family: BlockFamily) -> dict[str, Any]:
    """What each field of the config says of the key, by the field and its value as a message quotes them."""
    fields = layer.fields

    def read(part: str) -> dict[str, Any]:
        names = (name for name in _names(part, family) if name in fields)
        return {f"{name}: {fields[name]!r:.60}": _value(key, name, fields[name]) for name in names}

    if key not in SHARED:
        return read(key)
    widths, counts = read("shared_width"), read("shared_count")
    if widths and counts and family.width_of_each:
        return {f"{text} and {other}": width * counts[other] for text, width in widths.items() for other in counts}
    if widths:
        # Beside a width, engines and transformers disagree on what a count means.
        if odd := next((text for text, count in counts.items() if count != 1 and any(widths.values())), None):
            raise _Unreadable(f"has {odd} beside {next(iter(widths))}, which leaves the shared expert's width open")
        return widths
    if family.shared_count:
        counts = {"its code": family.shared_count} | counts
    if counts and "intermediate" not in layer.sizes:
        raise _Unreadable("gives no width for the experts, from which the shared one's follows")
    return {text: count * layer.sizes["intermediate"] for text, count in counts.items()}


def _value(key: str, name: str, value: Any) -> object:
    if name in _FIELD_WORDS:
        if type(value) in (bool, int, float) and value in _FIELD_WORDS[name]:
            return _FIELD_WORDS[name][value]
    elif key in _WORDS:
        if type(value) in (str, bool) and value in _WORDS[key]:
            return _WORDS[key][value]
    elif key == "routed_scale":
        if type(value) in (int, float) and 0 < value < math.inf:
            return float(value)
    elif type(value) in (int, float) and int(key in GROUPS) <= value < 2**31 and not value % 1:
        return int(value)
    raise _Unreadable(f"has {name}: {value!r:.60}, which is not understood")


def _settled(key: str, name: str, family: BlockFamily, layer: ModelLayer) -> object:
    usual, said, own = getattr(family.usual, key), _said(key, layer, family), family.names.get(key)
    # A common field that the family's code does not read can only agree.
    followed = any(each in layer.fields for each in own) if own else bool(said)
    if key in family.needs and not followed:
        shared = (_names("shared_count", family)[0], *_names("shared_width", family))
        raise _Unreadable(f"has no {' or '.join(own or _FIELDS.get(key) or shared)}")
    if not said:
        return usual
    (text, value), *others = said.items()
    if rival := next((other for other, its in others if its != value), None):
        raise _Unreadable(f"has {rival}, which disagrees with {text}")
    free = (*family.needs, *family.takes, *(SHARED if family.shared_count else ()))
    if value != usual and not (followed and key in free):
        raise _Unreadable(f"has {text}, which not every implementation of {name} follows")
    return value
