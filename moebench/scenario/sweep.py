"""Layers a scenario's keys and expands its lists into cases."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module

from moebench.errors import suggest
from moebench.scenario.case import Kind, SideCase
from moebench.scenario.kernel import KERNEL
from moebench.scenario.reader import Given

KINDS = ("kernel", "serving")  # each is a module here, imported when used, with its Kind under the name in capitals
MAX_CASES = 200_000
_WORDS = frozenset({"format", "backend", "routing", "timing", "producer"})  # `a, b` is a list, as `1,2` is
Values = dict[str, Given]


@dataclass(frozen=True)
class Point:
    case: SideCase
    name: str | None  # of its entry in `cases`
    swept: dict[str, str]  # the keys that its entry sweeps, with this point's value as written
    where: str


def expand(
    root: Given, defaults: Values, overrides: list[Values], gpu: bool, in_use: Collection[str] = ()
) -> Iterator[Point]:
    """Later layers win: `defaults`, the top level, an entry of `cases`, their `without_gpu`, then `overrides`.

    `in_use` names the keys of all kinds in the command: an override for another of those kinds passes this one by.
    """
    top = _mapping(root, "a scenario")
    entries = top.pop("cases", None)
    if entries is not None and not (isinstance(entries.content, list) and entries.content):
        raise entries.error("'cases' should be a list of entries, each starting with '- '.")
    written = entries.content if entries and isinstance(entries.content, list) else [replace(root, content={})]
    sweeps, total = [], 0
    for entry in _of_chosen_kind(written, overrides):
        layers = [dict(top), _mapping(entry, "an entry of 'cases'")]
        fallbacks = [_mapping(layer.pop("without_gpu"), "'without_gpu'") for layer in layers if "without_gpu" in layer]
        kind = _kind([*layers, *overrides])
        foreign = set(in_use) - {*kind.keys.model_fields, *kind.aliases}
        own = [{key: given for key, given in layer.items() if key not in foreign} for layer in overrides]
        checked = [_known(layer, kind) for layer in (*layers, *fallbacks, *own)]
        values: Values = {}
        for layer in (*checked[:2], *checked[2 + len(fallbacks) :]) if gpu else checked:
            values |= layer
        values |= {
            key: given for key, given in defaults.items() if key in kind.keys.model_fields.keys() - values.keys()
        }
        if "backend" in values:  # wherever it was named, a kernel file is looked for beside the scenario
            values["backend"] = replace(values["backend"], folder=root.folder)
        name, choices = _sweep(kind, values, entry)
        if (total := total + math.prod(map(len, choices.values()))) > MAX_CASES:
            raise entry.error(f"the sweep has {total:,} cases, and the limit is {MAX_CASES:,}. Shorten its lists.")
        sweeps.append((kind, name, choices, entry.where))
    for sweep in sweeps:  # only now, so that a sweep beyond the limit is refused at once
        yield from _points(*sweep, gpu)


def keys_in_use(root: Given, overrides: list[Values]) -> set[str]:
    """The keys of each kind that a scenario holds."""
    top = _mapping(root, "a scenario")
    entries = top["cases"].content if "cases" in top else None
    layers = (
        [entry.content for entry in entries if isinstance(entry.content, dict)] if isinstance(entries, list) else []
    )
    kinds = (_kind([top, layer, *overrides]) for layer in layers or [{}])
    return {key for kind in kinds for key in (*kind.keys.model_fields, *kind.aliases)}


def canonical_key(key: str) -> str:
    return KERNEL.aliases.get(key, key)


def _of_chosen_kind(entries: list[Given], overrides: list[Values]) -> list[Given]:
    """Where entries state different kinds, an override of `kind` chooses among them."""
    chosen = [_kind([_mapping(entry, "an entry of 'cases'"), *overrides]) for entry in entries]
    stated = [_kind([*overrides, _mapping(entry, "an entry of 'cases'")]) for entry in entries]
    return [entry for entry, one, other in zip(entries, chosen, stated, strict=True) if one is other] or entries


def kind_named(name: str) -> Kind:
    kind: Kind = getattr(import_module(f"moebench.scenario.{name}"), name.upper())
    return kind


def _sweep(kind: Kind, values: Values, entry: Given) -> tuple[str | None, dict[str, list[Given]]]:
    """The entry's name, and each key's values."""
    values.pop("kind", None)
    name = values.pop("name", None)
    if name is not None and not (isinstance(name.content, str) and name.content):
        raise name.error("'name' should be one piece of text.")
    if not values:
        raise entry.error("nothing to measure. Start with a line such as 'model: qwen3-30b-a3b'.")
    return name.plain if name else None, {key: _choices(key, given, kind) for key, given in values.items()}


def _points(kind: Kind, name: str | None, choices: dict[str, list[Given]], where: str, gpu: bool) -> Iterator[Point]:
    # Tokens vary fastest, as they do in every table.
    keys = sorted(choices, key=lambda key: key == "tokens")
    for combination in itertools.product(*(choices[key] for key in keys)):
        chosen = dict(zip(keys, combination, strict=True))
        swept = {key: str(chosen[key].plain) for key in keys if len(choices[key]) > 1}
        yield Point(kind.build(chosen, gpu), name, swept, where)


def _mapping(given: Given, what: str) -> Values:
    if not isinstance(given.content, dict):
        raise given.error(f"{what} should hold lines of 'key: value', such as 'model: qwen3-30b-a3b'.")
    return dict(given.content)


def _kind(layers: list[Values]) -> Kind:
    given = next((layer["kind"] for layer in reversed(layers) if "kind" in layer), None)
    name = str(given.plain or "").lower() if given else "kernel"
    if given and name not in KINDS:
        raise given.error(f"unknown kind '{given.plain or ''}'. {suggest(name, KINDS)}")
    return kind_named(name)


def _known(layer: Mapping[str, Given], kind: Kind) -> Values:
    """The layer with aliases resolved."""
    valid = [*kind.keys.model_fields, "kind", "name"]
    values: Values = {}
    for written, given in layer.items():
        key = kind.aliases.get(written, written)
        if key in ("cases", "without_gpu"):
            raise given.error(f"'{key}' cannot stand here. Move it to the top level of a scenario file.")
        if key not in valid:
            hint = suggest(written, [*valid, *kind.aliases, "cases", "without_gpu"])
            if owner := next((name for name in KINDS if key in kind_named(name).keys.model_fields), None):
                hint = f"It belongs to 'kind: {owner}'. Add that line, or remove the key."
            raise given.error(f"unknown key '{written}'. {hint}")
        if key in values:
            raise given.error(f"'{key}' is also given at {values[key].where}, under another name. Keep one.")
        values[key] = given
    return values


def _choices(key: str, given: Given, kind: Kind) -> list[Given]:
    choices = [given]
    if isinstance(given.content, list) and key not in kind.unswept:
        choices = [replace(item, folder=given.folder) for item in given.content]
    elif isinstance(text := given.content, str) and "," in text and (key in kind.numeric or key in _WORDS):
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
            raise given.error(f"{key} '{text}' is ambiguous. Write {text.replace(',', '')} or [{text}].")
        choices = [replace(given, content=part.strip()) for part in text.split(",") if part.strip()]
    if not choices:
        raise given.error(f"'{key}' is an empty list, which leaves nothing to run. Add a value.")
    for choice in choices if key in kind.numeric else ():
        # [1,024] would be read as 1 and 24, and 1.000 as 1.
        if isinstance(choice.content, str) and re.fullmatch(r"0\d\d|[1-9]\d{0,2}(\.\d{3})+", choice.content):
            raise choice.error(f"{key} '{choice.content}' is ambiguous. Write sizes without a thousands separator.")
    return choices
