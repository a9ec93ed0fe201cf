"""The router, shared experts and latent projections around a model's routed experts, from its config. Needs no torch.

A config leaves much of this to the model's code, so only the families below are read. Nothing is guessed: what cannot
be read becomes a doubt about a scenario key. tests/formats/test_blocks.py holds the table to transformers' modules.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moebench.formats.detect import Config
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
_SHARED_WIDTHS = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_SHARED_COUNTS = ("n_shared_experts", "num_shared_experts")
_READ = {*(name for names in _FIELDS.values() for name in names), *_SHARED_WIDTHS, *_SHARED_COUNTS, "use_grouped_topk"}
_ABOUT_BLOCK = re.compile(r"router|routing|^route_|gating|scoring|score_func|expert_bias|shared?_(exp|inter|mlp|moe)")
_HARMLESS = re.compile(r"loss|output_router|jitter|dtype|overlap|on_input")  # training, an engine's way, the variant
_DESCRIBING = ("scoring", "router_bias", "expert_groups", "renormalize", "routed_scale", "shared_intermediate")


class _Family(NamedTuple):
    usual: BlockConfig  # what its code does, or the default of a field that its code reads
    needs: tuple[str, ...] = ()  # keys that the config must give
    takes: tuple[str, ...] = ()  # keys that it may give. Any other must agree with `usual`
    shared_count: int | None = None  # where the code fixes how many experts' width the shared one has


@dataclass(frozen=True)
class ModelBlock:
    config: BlockConfig = field(default_factory=BlockConfig)
    doubts: dict[str, str] = field(default_factory=dict)  # by scenario key, why the config does not settle it
    notes: tuple[str, ...] = ()


_BIASED = BlockConfig(scoring="sigmoid", router_bias="scores")
_GROUPS, _SHARED = ("expert_groups", "top_groups"), ("shared_intermediate",)
_DEEPSEEK = (*_GROUPS, "renormalize", "routed_scale", *_SHARED)
_FAMILIES = {  # by a pattern for the whole model_type
    "mixtral|minimax|granitemoe|qwen3_vl_moe": _Family(BlockConfig()),
    "granitemoeshared|granitemoehybrid": _Family(BlockConfig(), _SHARED),
    "gpt_oss": _Family(BlockConfig(router_bias="logits")),
    "qwen3_moe|qwen3_omni_moe|olmoe|flex_olmo": _Family(BlockConfig(renormalize=False), takes=("renormalize",)),
    "qwen2_moe|qwen3_next": _Family(BlockConfig(shared_gate=True), ("renormalize", *_SHARED)),
    "qwen3_5_moe": _Family(BlockConfig(shared_gate=True), _SHARED),
    "deepseek_v2": _Family(BlockConfig(renormalize=False), ("routed_scale", *_SHARED), _GROUPS),
    "deepseek_v3|deepseek_v32|kimi_k2|glm4_moe|glm4_moe_lite|glm4v_moe|glm_moe_dsa|glm5_next|dots1|solar_open"
    "|exaone_moe|nemotron_h": _Family(_BIASED, _DEEPSEEK),
    "kimi_linear": _Family(_BIASED, _DEEPSEEK, ("latent_norm",)),
    "deepseek_v4": _Family(
        BlockConfig(scoring="sqrtsoftplus", router_bias="scores"), ("routed_scale",), ("scoring",), shared_count=1
    ),
    "minimax_m2": _Family(_BIASED),
    "minimax_m3|minimax_m3_vl": _Family(_BIASED, ("routed_scale", *_SHARED)),
    "llama4": _Family(BlockConfig(scoring="sigmoid", renormalize=False), shared_count=1),
}
GEMMA_ROUTER = "has a router with a norm and a learned scale for each expert, which no block has"


def unknown_block(why: str, model_hidden: int | None = None) -> ModelBlock:
    """The user can still describe it."""
    return ModelBlock(BlockConfig(model_hidden=model_hidden or 0), dict.fromkeys(_DESCRIBING, why))


def block_of(layer: ModelLayer, chosen_layer: int | None = None) -> ModelBlock:
    """`chosen_layer` is the index of the layer, if the user asked for that very one."""
    fields = layer.fields
    name = str(fields.get("model_type", "")).removesuffix("_text")
    family = next((family for pattern, family in _FAMILIES.items() if re.fullmatch(pattern, name)), None)
    hashed = _hash_layers(fields)
    if why := _why_unknown(fields, name, family is not None, chosen_layer in hashed):
        return unknown_block(why, layer.model_hidden)
    assert family
    values: dict[str, Any] = vars(family.usual) | {"model_hidden": layer.model_hidden or 0}
    doubts = {}
    for key in (*_FIELDS, *_SHARED):
        try:
            values[key] = _settled(key, name, family, _said(key, layer, family))
        except _Unreadable as problem:
            doubts[key] = str(problem)
    if fields.get("topk_method") == "greedy" or fields.get("use_grouped_topk") is False:
        values |= dict.fromkeys(_GROUPS, 1)
    notes = [f"{len(hashed)} layers route by token id, and this is the router of the others"] if hashed else []
    return ModelBlock(BlockConfig(**values), doubts, tuple(notes))


class _Unreadable(Exception):
    """Holds the rest of a sentence that starts with the file."""


def _hash_layers(fields: Config) -> list[int]:
    kinds, count = fields.get("mlp_layer_types"), fields.get("num_hash_layers")
    if isinstance(kinds, list):
        return [index for index, kind in enumerate(kinds) if kind == "hash_moe"]
    return list(range(min(count, 4096))) if type(count) is int else []


def _why_unknown(fields: Config, name: str, known: bool, hashed: bool) -> str | None:
    if re.match("gemma4|diffusion_gemma", name):
        return GEMMA_ROUTER
    if not known:
        return f"has model_type: {fields.get('model_type')!r:.60}, and that family's router is not known"
    if hashed:
        return "routes this layer by token id (num_hash_layers), which hidden states do not tell"
    if fields.get("mlp_bias"):
        return "has mlp_bias: true, and a block's shared expert has no biases"
    for each, value in fields.items():
        if value and each not in _READ and _ABOUT_BLOCK.search(each) and not _HARMLESS.search(each):
            return f"has {each}: {value!r:.60}, which is about the block and is not understood"
    return None


def _said(key: str, layer: ModelLayer, family: _Family) -> dict[str, Any]:
    """What each field of the config says of the key, by the field and its value as a message quotes them."""
    fields = layer.fields

    def read(names: tuple[str, ...]) -> dict[str, Any]:
        return {f"{name}: {fields[name]!r:.60}": _value(key, name, fields[name]) for name in names if name in fields}

    if key not in _SHARED:
        return read(_FIELDS[key])
    widths, counts = read(_SHARED_WIDTHS), read(_SHARED_COUNTS)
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
    if key in _WORDS:
        if type(value) in (str, bool) and value in _WORDS[key]:
            return _WORDS[key][value]
    elif key == "routed_scale":
        if type(value) in (int, float) and 0 < value < math.inf:
            return float(value)
    elif type(value) in (int, float) and int(key in _GROUPS) <= value < 2**31 and not value % 1:
        return int(value)
    raise _Unreadable(f"has {name}: {value!r:.60}, which is not understood")


def _settled(key: str, name: str, family: _Family, said: dict[str, Any]) -> object:
    usual = getattr(family.usual, key)
    if not said:
        if key in family.needs:
            raise _Unreadable(f"has no {' or '.join(_FIELDS.get(key) or (*_SHARED_COUNTS[:1], *_SHARED_WIDTHS))}")
        return usual
    (text, value), *others = said.items()
    if rival := next((other for other, its in others if its != value), None):
        raise _Unreadable(f"has {rival}, which disagrees with {text}")
    if value != usual and key not in (*family.needs, *family.takes, *(_SHARED if family.shared_count else ())):
        raise _Unreadable(f"has {text}, which not every implementation of {name} follows")
    return value
