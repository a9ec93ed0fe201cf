"""The rows of a JSONL, JSON, CSV or Parquet file, told apart by content where that is possible."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from moebench.errors import InputError
from moebench.files import json_values, read_text

Rows = Iterator[tuple[str, Any]]  # where each row stands, and the row
LIMIT_MIB = 1024
_DELIMITERS = ",;\t|"
_TITLE_LINES = 10
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average):?", re.IGNORECASE)
_THOUSANDS_POINTS = re.compile(r"[-−]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_DECIMAL_COMMA = re.compile(r"[-−]?(\d+,(\d{1,2}|\d{4,})|0,\d+)")


@dataclass(frozen=True)
class Columns:
    """Tells a CSV file's columns by their names."""

    is_text: Callable[[str], bool]  # the header is the line that has one
    is_answer: Callable[[str], bool]


def read_rows(path: Path, columns: Columns) -> Rows:
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    if is_parquet:
        return _parquet(path)
    text = read_text(path, LIMIT_MIB)
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip()[:1] in ("{", "[")
    return _json(path, text) if is_json else _csv(path, text, columns)


def _json(path: Path, text: str) -> Rows:
    for line, value in json_values(path, text):
        if isinstance(value, dict):  # a list of rows may be wrapped
            value = next((value[key] for key in ("data", "rows", "prompts") if isinstance(value.get(key), list)), value)
        if isinstance(value, list):
            yield from ((f"{path}: row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"{path}:{line}", value


def _csv(path: Path, text: str, columns: Columns) -> Rows:
    csv.field_size_limit(2**27)  # a cell may hold an image
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        headers = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        known = [mark for mark, header in headers.items() if any(map(columns.is_text, header))]
        if known:
            mark = max(known, key=lambda mark: len(headers[mark]))
            for where, row in _csv_rows(path, lines, mark, headers[mark], number):
                if not _is_total(row, columns):
                    yield where, _with_decimal_points(where, row, columns) if mark == ";" else row
            return
    if text.strip():
        first = text.strip().partition("\n")[0][:80]
        raise InputError(f"{path}: no column of prompts in '{first}'. Name one 'prompt', 'question' or 'problem'.")


def _csv_rows(path: Path, lines: io.StringIO, mark: str, header: list[str], above: int) -> Rows:
    names = [name.strip().lower() for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}:{above}: the column '{twice[0]}' is given twice. Keep one.")
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=mark != "\t", strict=True)
    while True:
        where = f"{path}:{above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            raise InputError(f"{where}: a quote is not closed. Inside quotes, write one as two.") from None
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{where}: more cells than the header has. Put quotes around text that holds '{mark}'.")
        if any(cell.strip() for cell in cells) and cells not in (header, ["```"]):  # as pasted from Markdown
            yield where, dict(zip(names, cells, strict=False))


def _is_total(row: dict[str, str], columns: Columns) -> bool:
    """A spreadsheet's row of sums has that word in place of a prompt, or beside an empty one."""
    texts = [cell for name, cell in row.items() if columns.is_text(name) and cell.strip()]
    return bool(_TOTAL.fullmatch(next(filter(None, map(str.strip, texts or row.values())), "")))


def _with_decimal_points(where: str, row: dict[str, str], columns: Columns) -> dict[str, str]:
    """Spreadsheets separate with semicolons where the comma is the decimal mark."""
    answers = {name: cell.strip() for name, cell in row.items() if columns.is_answer(name)}
    if unclear := next(filter(_THOUSANDS_POINTS.fullmatch, answers.values()), None):
        raise InputError(
            f"{where}: among semicolons, the answer '{unclear}' is ambiguous. "
            "Leave out thousands separators, or save the file with commas between its cells."
        )
    return row | {name: cell.replace(",", ".") for name, cell in answers.items() if _DECIMAL_COMMA.fullmatch(cell)}


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet  # slow to import

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{path}: row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: damaged Parquet file: {error}. Fetch it again.") from None
