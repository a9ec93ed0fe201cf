"""Reads what is plainly valid, several times as fast as pydantic and `json` do.

Anything else gives None and is left to them, so they alone decide what is refused, and in which words.
"""

import operator
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Union, cast, get_args, get_origin, get_type_hints

import msgspec
from pydantic.fields import FieldInfo

from moebench.results.records import Record, Stored

_NOT_PLAIN = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def plain_json(data: bytes) -> Any:
    """A key that is given twice shows as quotation marks that the parsed value no longer has."""
    try:
        value = msgspec.json.decode(data)
        whole = msgspec.json.encode(value).count(b'"') == data.count(b'"') and rb"\u0022" not in data
    except _NOT_PLAIN:
        return None
    return value if whole else None


def view_of(line: bytes) -> Record | None:
    """A struct with a record's attributes and none of its methods. A server's replies never count as plain."""
    try:
        view: Record = _DECODER.decode(line)
    except _NOT_PLAIN:
        return None
    return view


def _struct(model: type[Stored]) -> type[msgspec.Struct]:
    """Derived from the model, so that the schema is written once. Only types, defaults and `gt` carry over."""
    hints = get_type_hints(model, include_extras=True)
    fields = [(name, _translated(hints[name]), _default(field)) for name, field in model.model_fields.items()]
    return msgspec.defstruct(model.__name__, fields, kw_only=True, gc=False)


def _translated(hint: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        (bound,) = parts[1].metadata
        return Annotated[parts[0], msgspec.Meta(gt=bound.gt)]
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_translated, parts))
    if origin in (list, dict, tuple):
        return origin[tuple(map(_translated, parts))]
    return _struct(hint) if isinstance(hint, type) and issubclass(hint, Stored) else hint


def _default(field: FieldInfo) -> Any:
    if field.default_factory:
        return msgspec.field(default_factory=cast(Any, field.default_factory))
    return msgspec.NODEFAULT if field.is_required() else field.default


_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(_struct(Record))
