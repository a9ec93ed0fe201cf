"""Reads `records.jsonl`. A parsed record takes ten times the memory of its line, so a case is parsed when asked for."""

import codecs
import json
import re
import string
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from moebench.errors import InputError
from moebench.files import json_values, read_bytes, read_text
from moebench.results.records import Record, without_retried

LIMIT_MIB = 4096
_CASE_FIRST = re.compile(rb'\{"case":"([^"\\]*)"')
_DIGITS = string.hexdigits.encode()


class RecordLines(Mapping[str, list[Record]]):
    """Records by case, in the order written. A last line that was cut short is left out."""

    def __init__(self, path: Path, cases: Collection[str]) -> None:
        self._path = path
        self._numbers: dict[str, list[int]] = {}  # case to its lines
        self._shapes: set[bytes] = set()
        data = read_bytes(path, LIMIT_MIB) if path.exists() else b""
        self.recoded = json.detect_encoding(data) in ("utf-16", "utf-32")  # the names that mean a byte order mark
        self._lines = (read_text(path, LIMIT_MIB).encode() if self.recoded else data).splitlines(keepends=True)
        self.whole_bytes = len(data) - (len(self._lines.pop()) if self._is_torn() else 0)
        names = {name.encode(errors="replace"): name for name in cases}
        for number, line in enumerate(self._lines):
            match = _CASE_FIRST.match(line)
            if match and (name := names.get(match[1])):
                self._check_keys(number, line[match.end() :])
            elif text := line.removeprefix(codecs.BOM_UTF8).strip():
                self._lines[number] = text
                name = self._parse(number).case
                self._check_keys(number, text)
            else:
                continue
            self._numbers.setdefault(name, []).append(number)

    def __getitem__(self, case: str) -> list[Record]:
        return without_retried([self._parse(number) for number in self._numbers[case]])

    def __contains__(self, case: object) -> bool:
        return case in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def _is_torn(self) -> bool:
        if not self._lines or self._lines[-1].endswith((b"\n", b"\r")):
            return False
        try:
            Record.model_validate_json(self._lines[-1].removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            return error.errors()[0]["type"] == "json_invalid"
        return False

    def _parse(self, number: int) -> Record:
        try:
            record: Record = Record.__pydantic_validator__.validate_json(self._lines[number])
        except ValidationError as error:
            raise InputError(
                f"{self._path}:{number + 1}: damaged record: {first_problem(error)}. "
                "Delete that line; --resume measures it again."
            ) from None
        return record

    def _check_keys(self, number: int, text: bytes) -> None:
        """pydantic lets the last of two like keys win. Lines that differ only in numbers and hashes need one check."""
        if (shape := text.translate(None, _DIGITS)) not in self._shapes:
            self._shapes.add(shape)
            self._parse(number)
            list(json_values(self._path, self._lines[number].decode(), line=number + 1))


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"])))
