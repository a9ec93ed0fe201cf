"""The sizes and the variant of a model's routed experts, from its config.json. Needs no torch.

Nothing is guessed. What cannot be read becomes a doubt about one scenario key, which the user can then set.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from moebench.common import counted
from moebench.errors import InputError
from moebench.formats.detect import (
    DENSE_WIDTH_FIELDS,
    LATENT_FIELDS,
    SIZE_FIELDS,
    Config,
    family_of,
    moe_layers_of,
    text_config,
    usual_layers,
)
from moebench.formats.facts import Format
from moebench.formats.families import Family, family_named
from moebench.formats.variants import SWIGLU, Variant, variant_named

_ACTIVATION_FIELDS = (  # the most specific first
    *("expert_activation", "moe_activation", "moe_hidden_act", "mlp_hidden_act", "ffn_act_fn", "dense_act_fn"),
    *("mlp_activation", "hidden_activation", "hidden_act", "activation_function", "activation_func"),
    *("activation_type", "activation"),
)
_GATED = {  # by the config's word for the gate's function
    **dict.fromkeys(("silu", "swish", "swiglu"), "swiglu"),
    **dict.fromkeys(("gelu", "gelu_python", "geglu"), "geglu"),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "geglu-tanh"
    ),
    "swigluoai": "swigluoai",
    "situ": "situ",
}
_UNGATED = {"relu": "relu", "relu2": "relu2", "squared_relu": "relu2"}
_CONSTANT_FIELDS = {
    "swiglu_limit": ("swiglu_limits", "expert_swiglu_limit_list", "swiglu_limit"),
    "swiglu_alpha": ("swiglu_alpha",),
    "situ_beta": ("activation_situ_beta", "mlp_gate_softcap"),
    "situ_linear_beta": ("activation_situ_linear_beta", "mlp_up_softcap"),
}
_SWITCHES = ("enable_moe_block", "use_moe", "is_moe")
_ON_INPUT, _ZERO_EXPERTS = "moe_apply_router_weight_on_input", "zero_expert_num"
_READ = {
    *(name for names in (*SIZE_FIELDS.values(), *_CONSTANT_FIELDS.values()) for name in names),
    *(*LATENT_FIELDS, *_ACTIVATION_FIELDS, *_SWITCHES, _ON_INPUT, _ZERO_EXPERTS),
    *("zero_expert_type", "expert_dtype", "moe", "moe_config"),
}
_ABOUT_EXPERTS = re.compile(r"expert|moe|glu|^activation_|(^|_)situ(_|$)|^(mlp|ffn)_.*(cap|clamp|limit|act|gated)")
_BESIDE_EXPERTS = re.compile(
    r"router|routing|gating|moe_gate(_|$)|hard_gate|gate_logits|selection|policy|scor(e|ing)|expert_bias|_groups?(_|$)"
    r"|normalize|norm_expert|moe_norm_min|_factor$|capacity"  # the router
    r"|shared?_|shared$|mixed_mlp|residual|latent_moe|before_up_proj|layers?(_|$)|_freq$"  # the rest of the model
    r"|mova_|mtp|dspark|draft|vision|audio|multimodal|token_type"  # other experts than the language model's
    r"|loss|aux|balanc|jitter|drop|init|checkpoint|recompute"  # training
    r"|parallel|world_size|redundant|impl|backend|dispatch|deepep|_combine|_fus(e|ion)|gemm"  # how an engine runs it
)
_KEY_BY_WORD = (  # the scenario key that an unknown field bears on
    ("format", "dtype|quant|bits|precision"),
    ("top_k", "top_?k|per_tok|activ(e|ated)|selected"),
    ("intermediate", "inter|inner|ffn"),
    ("hidden", "size|dim|width|latent|rank"),
    ("experts", "^n_|num|count"),
)


@dataclass(frozen=True)
class ModelLayer:
    sizes: dict[str, int]  # by the keys of SIZE_FIELDS; a config may lack some
    variant: Variant = SWIGLU
    doubts: dict[str, str] = field(default_factory=dict)  # by scenario key, why the config does not settle it
    notes: tuple[str, ...] = ()  # what else a reader of the results must know
    model_hidden: int | None = None  # of a latent MoE, whose experts see a narrower state
    fields: Config = field(default_factory=dict, compare=False, repr=False)  # all that the config says of this layer

    def certain(self, *keys: str) -> "ModelLayer":
        if key := next((key for key in keys or self.doubts if key in self.doubts), None):
            raise InputError(f"the model's config.json {self.doubts[key]}.")
        return self


def usual_layer(config: Config, formats: dict[int, Format | str]) -> tuple[int, str | None]:
    """The first of the commonest kind of layer with experts, and a note if there are other kinds."""
    layers = {index: layer_of(config, index) for index in formats}
    kinds = {index: repr((layer, formats[index])) for index, layer in layers.items()}
    likeliest = usual_layers(formats)
    kind = Counter(kinds[index] for index in likeliest).most_common(1)[0][0]
    alike = [index for index in kinds if kinds[index] == kind]
    other = next((index for index in kinds if kinds[index] != kind), None)
    if other is None:
        return alike[0], None
    own, others = layers[alike[0]].fields, layers[other].fields
    differing = [name for name in sorted(_READ) if own.get(name) != others.get(name)] or ["format"]
    return alike[0], (
        f"the layers differ in {' and '.join(differing)}: this is layer {alike[0]}, "
        f"like {len(alike)} of {len(kinds)}, and the key layer picks another"
    )


def layer_of(config: Config, index: int | None = None) -> ModelLayer:
    """The default is the first layer with experts."""
    index = next(iter(moe_layers_of(config)), 0) if index is None else index
    name = family_of(config)
    family, doubts = family_named(name), dict[str, str]()
    fields = _fields_of_layer(config, family, index)
    sizes = {}
    for key in SIZE_FIELDS:
        try:
            sizes[key] = _size(fields, key, family)
        except _Unreadable as problem:
            doubts[key] = str(problem)
    try:
        variant = _variant(fields, family)
    except _Unreadable as problem:
        variant, doubts["variant"] = SWIGLU, str(problem)
    for unknown in _unknown_fields(fields):
        key = next((key for key, words in _KEY_BY_WORD if re.search(words, unknown)), "variant")
        doubts[key] = f"has {unknown}: {fields[unknown]!r:.60}, which is about the experts and is not understood"
    if family.lacking:
        doubts = {"variant": f"is of {name}, whose experts have {family.lacking}"} | _without(doubts, "variant")
    if off := next((switch for switch in _SWITCHES if fields.get(switch) is False), None):
        doubts = {"experts": f"has {off}: false, so the model has no routed experts"} | _without(doubts, "experts")
    elif not any(fields.get(each) for each in SIZE_FIELDS["experts"]) and not family.lacking:
        doubts = {"experts": doubts["experts"]} | doubts  # the likeliest cause comes first

    notes, model_hidden = [], None
    if latent := next((name for name in LATENT_FIELDS if fields.get(name)), None):
        model_hidden = sizes.pop("hidden", None)
        try:
            sizes["hidden"] = _whole(fields, latent)
        except _Unreadable as problem:
            doubts["hidden"] = str(problem)
    if type(zeros := fields.get(_ZERO_EXPERTS)) is int and zeros:
        notes.append(f"its {counted(zeros, 'zero expert')} are left out, so every choice goes to a real expert")
    if name and not family.known and not any(fields.get(each) for each in _ACTIVATION_FIELDS):
        notes.append("the config names no activation")
    return ModelLayer(sizes, variant, doubts, tuple(notes), model_hidden, fields)


class _Unreadable(Exception):
    """Holds the rest of a sentence that starts with the file."""


def _without(doubts: dict[str, str], key: str) -> dict[str, str]:
    return {other: doubt for other, doubt in doubts.items() if other != key}


def _fields_of_layer(config: Config, family: Family, index: int) -> Config:
    """With that layer's value of each list that has one for every layer."""
    text = text_config(config)
    overrides, blocks = text.get("per_layer_config"), text.get("block_configs")
    own = overrides.get(str(index)) if isinstance(overrides, dict) else None
    own = blocks[index] if isinstance(blocks, list) and index < len(blocks) else own
    given = {name: value for name, value in text.items() if value is not None}
    fields = {**family.defaults, **given, **(own if isinstance(own, dict) else {}), **family.fixed}
    count, by_modality = text.get("num_hidden_layers"), family_of(config).startswith("ernie4_5_vl")
    for name in _READ.union(DENSE_WIDTH_FIELDS) & fields.keys():
        values = fields[name]
        if isinstance(values, list) and values:
            if by_modality or values.count(values[0]) == len(values):  # ERNIE's text experts come first
                fields[name] = values[0]
            elif type(count) is int and len(values) >= max(count, index + 1):  # those of an MTP head may follow
                fields[name] = values[index]
    return fields


def _size(fields: Config, key: str, family: Family) -> int:
    names = SIZE_FIELDS[key]
    if key == "intermediate":
        own = tuple(name for name in names if name not in DENSE_WIDTH_FIELDS)
        plain = family.width == "plain" or fields.get("dense_intermediate_size")
        names = (*DENSE_WIDTH_FIELDS, *own) if plain else own if family.width == "own" else names
    present = [name for name in names if fields.get(name) is not None]
    if not present:
        raise _Unreadable(f"has no {' or '.join(names[:3])}" + ", so it may be no MoE model" * (key == "experts"))
    size = _whole(fields, present[0])
    rivals = present if key in ("experts", "top_k") else ()
    if rival := next((name for name in rivals if fields[name] != size), None):
        raise _Unreadable(f"has {present[0]}: {size}, but {rival}: {fields[rival]!r:.60}")
    return size


def _whole(fields: Config, name: str) -> int:
    value = fields[name]
    if isinstance(value, list):
        raise _Unreadable(f"has {name}: {value!r:.60}, which is not one value for each layer")
    if type(value) not in (int, float) or not 1 <= value < 2**31 or value % 1:
        raise _Unreadable(f"says that {name} is {value!r:.60}, but it should be a positive whole number")
    return int(value)


def _variant(fields: Config, family: Family) -> Variant:
    constants = {key: _constant(fields, names) for key, names in _CONSTANT_FIELDS.items()}
    name = family.variant or _activation(fields, family)
    if name == "swiglu" and constants["swiglu_limit"]:
        name = family.clamp
    if name == "situ":  # as vLLM reads a config without them
        constants["situ_beta"] = constants["situ_beta"] or 1.0
        constants["situ_linear_beta"] = constants["situ_linear_beta"] or 0.0
    variant = variant_named(name, constants)
    if unused := [key for key, value in constants.items() if value and key not in variant.activation.constants]:
        source = next(each for each in _CONSTANT_FIELDS[unused[0]] if fields.get(each))
        raise _Unreadable(f"has {source}, which the activation {name} does not take")
    if not family.known and (biased := next((each for each in ("mlp_bias", "use_bias") if fields.get(each)), None)):
        raise _Unreadable(f"has {biased}: true, and only the variant gpt-oss has biases")
    if fields.get(_ON_INPUT) and name != "swiglu":
        raise _Unreadable(f"applies the routing weight to the input of {name}, and only SwiGLU's variant llama4 does")
    return variant_named("llama4") if fields.get(_ON_INPUT) else variant


def _activation(fields: Config, family: Family) -> str:
    source = next((name for name in _ACTIVATION_FIELDS if fields.get(name)), None)
    word: Any = fields[source] if source else "silu"
    word = word.get("name", "silu") if isinstance(word, dict) else word  # DBRX's
    gated = family.gated and not (source == "mlp_hidden_act" and word == "relu2")  # as Nemotron writes it
    if name := (_GATED if gated else _UNGATED).get(str(word).lower()):
        return name
    kind = "with" if gated else "without"
    raise _Unreadable(f"has {source}: {word!r:.60}, and no variant is that activation {kind} a gate")


def _constant(fields: Config, names: tuple[str, ...]) -> float | None:
    """Configs write 0 or null for none."""
    name = next((name for name in names if fields.get(name)), None)
    if name and not (type(fields[name]) in (int, float) and 0 < fields[name] < math.inf):
        raise _Unreadable(f"says that {name} is {fields[name]!r:.60}, but it should be a positive number")
    return float(fields[name]) if name else None


def _unknown_fields(fields: Config) -> list[str]:
    """Those that are switched on. A gate that is switched off counts too."""
    return [
        name
        for name, value in fields.items()
        if name not in _READ and _ABOUT_EXPERTS.search(name) and not _BESIDE_EXPERTS.search(name)
        if value or (value is False and re.search("glu|gated", name))
    ]
