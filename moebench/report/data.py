"""JSON and CSV, for programs."""

import csv
import io
import json
import math
from dataclasses import fields
from itertools import chain
from typing import Any

from pydantic import BaseModel

from moebench.compare.document import Document
from moebench.report.text import lines

_ENCODER = json.JSONEncoder(allow_nan=False, default=BaseModel.model_dump)


def to_json(document: Document) -> str:
    """A line for each row, which suits grep. Python also writes that several times faster than indented JSON."""
    rows = ",\n".join(f"    {_json(row)}" for row in document.rows)
    members = {field.name: _json(getattr(document, field.name)) for field in fields(document) if field.name != "rows"}
    body = "".join(f'  "{name}": {text},\n' for name, text in members.items())
    return f'{{\n{body}  "rows": [\n{rows}\n  ]\n}}\n'


def to_csv(document: Document) -> str:
    keys = list(dict.fromkeys(chain.from_iterable(document.rows))) or ["case"]
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, keys))
    writer.writerows(map(_cell, map(row.get, keys)) for row in document.rows)
    return out.getvalue()


def _json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except ValueError:  # JSON has no NaN and no infinity
        return _ENCODER.encode(_strict(value))


def _strict(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _strict(value.model_dump())
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: object) -> object:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return _as_text(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return str(value) if value in ([], {}) else _json(value)  # most are empty, and the encoder is slow to start


def _as_text(value: str) -> str:
    """A spreadsheet would run some as formulas; the apostrophe marks them as text."""
    text = lines(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
