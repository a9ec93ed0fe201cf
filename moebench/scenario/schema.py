"""The JSON Schema of scenarios, from the reader's own keys.

To renew the committed copy: python -m moebench.scenario.schema > scenarios/schema.json
"""

import json
from typing import Any

from pydantic import BeforeValidator

from moebench.backends import BACKENDS
from moebench.formats.facts import NAMES
from moebench.formats.variants import VARIANTS
from moebench.scenario.case import Kind
from moebench.scenario.kernel import Lower
from moebench.scenario.models import PRESETS
from moebench.scenario.routing import ROUTINGS
from moebench.scenario.sweep import KINDS, kind_named

Schema = dict[str, Any]
_SIZES = {"type": "string", "pattern": r"^\d+ ?[kK]?( *, *\d+ ?[kK]?)*$"}
_COMPLETIONS = {
    "kernel": {"model": PRESETS, "variant": VARIANTS, "format": NAMES, "backend": BACKENDS, "routing": ROUTINGS}
}
# pydantic leaves a bound under its own name when a validator stands before it.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def scenario_schema() -> Schema:
    definitions: Schema = {}
    for name in KINDS:
        definitions |= _definitions(name, kind_named(name))
    # Where every entry names one kind, the top level's keys are of that kind too.
    conditions = {
        name: {"anyOf": [_names(name), {"required": ["cases"], "properties": {"cases": {"items": _names(name)}}}]}
        for name in KINDS[1:]
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "moebench scenario",
        **_first_of(conditions, KINDS[0], "scenario"),
        "definitions": definitions,
    }


def _definitions(name: str, kind: Kind) -> Schema:
    model = kind.keys.model_json_schema(ref_template=f"#/definitions/{name}-{{model}}")
    definitions = {f"{name}-{title}": _tidy(nested) for title, nested in model.get("$defs", {}).items()}
    keys: Schema = {"kind": {"enum": list(KINDS)}, "name": {"type": ["string", "number"]}}
    for key, field in model["properties"].items():
        definitions[f"{name}-{key}"] = _value(name, kind, key, _tidy(field))
        one = _reference(name, key)
        swept = {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}
        keys[key] = one if key in kind.unswept else swept
    keys |= {alias: keys[key] for alias, key in kind.aliases.items()}
    definitions[f"{name}-keys"] = {"type": "object", "properties": keys}
    entry = _first_of({other: _names(other) for other in KINDS if other != name}, name, "entry")
    fallback = {"without_gpu": _reference(name, "fallback")}
    cases = {"cases": {"type": "array", "items": entry, "minItems": 1}}
    for layer, own in (("fallback", {}), ("entry", fallback), ("scenario", fallback | cases)):
        definitions[f"{name}-{layer}"] = {
            "allOf": [_reference(name, "keys")],
            "properties": own,
            "propertyNames": {"enum": [*keys, *own]},
        }
    return definitions


def _value(name: str, kind: Kind, key: str, typed: Schema) -> Schema:
    """The key's type, and the other ways of writing it that the reader takes."""
    forms = list(typed.pop("anyOf", None) or [{word: typed.pop(word) for word in list(typed) if word != "default"}])
    if any(form.get("type") == "integer" for form in forms):
        forms.append(_SIZES)
    elif any(isinstance(item, BeforeValidator) and item != Lower for item in kind.keys.model_fields[key].metadata):
        forms.append({"type": ["string", "boolean"]})  # a short form, or `off`
    for form in forms:
        if form.get("items") == {"type": "string"}:
            form["items"] = {"type": ["string", "number", "boolean"]}  # the reader keeps every scalar as text
    examples = list(_COMPLETIONS.get(name, {}).get(key, ()))
    return {"anyOf": forms} | typed | ({"examples": examples} if examples else {})


def _tidy(schema: Any) -> Any:
    if isinstance(schema, dict):
        kept = {word: item for word, item in schema.items() if item is not None and word != "title"}
        return {_BOUNDS.get(word, word): _tidy(item) for word, item in kept.items()}
    return [_tidy(item) for item in schema] if isinstance(schema, list) else schema


def _first_of(conditions: dict[str, Schema], otherwise: str, layer: str) -> Schema:
    schema: Schema = _reference(otherwise, layer)
    for name, condition in conditions.items():
        schema = {"if": condition, "then": _reference(name, layer), "else": schema}
    return schema


def _names(kind: str) -> Schema:
    return {"required": ["kind"], "properties": {"kind": {"const": kind}}}


def _reference(kind: str, name: str) -> Schema:
    return {"$ref": f"#/definitions/{kind}-{name}"}


def schema_text() -> str:
    """A line for each definition, so that a new key is a small diff."""
    schema = scenario_schema()
    definitions = [f"    {json.dumps(name)}: {json.dumps(body)}" for name, body in schema.pop("definitions").items()]
    members = "".join(f"  {json.dumps(name)}: {json.dumps(body)},\n" for name, body in schema.items())
    return "{\n" + members + '  "definitions": {\n' + ",\n".join(definitions) + "\n  }\n}\n"


if __name__ == "__main__":
    print(schema_text(), end="")
