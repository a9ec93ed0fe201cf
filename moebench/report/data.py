"""JSON and CSV, for programs."""

import csv
import io
import json
import math
from dataclasses import fields
from typing import Any

from pydantic import BaseModel

from moebench.report.document import Document
from moebench.report.text import lines


def to_json(document: Document) -> str:
    content = {field.name: getattr(document, field.name) for field in fields(document)}
    return json.dumps(_strict(content), indent=2, allow_nan=False) + "\n"


def to_csv(document: Document) -> str:
    keys = list(dict.fromkeys(key for row in document.rows for key in row)) or ["case"]
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, keys))
    writer.writerows([_cell(_strict(row.get(key))) for key in keys] for row in document.rows)
    return out.getvalue()


def _strict(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _strict(value.model_dump())
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = lines(value)
    # A spreadsheet would run these as formulas; the apostrophe marks them as text.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
