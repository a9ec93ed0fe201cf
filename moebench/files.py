"""Reads text files as people save them, and writes files so that a reader never sees half of one."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from moebench.errors import InputError


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            # In parts, since `read` reserves as much memory as it is asked for.
            parts = iter(partial(file.read, max(size, 2**20)), b"")
            data = b"".join(islice(parts, limit_mib + 1)) if size <= limit_mib * 2**20 else b""
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}. Check the path.") from None
    if max(size, len(data)) > limit_mib * 2**20:
        raise InputError(f"{path}: larger than the limit of {limit_mib} MiB. Check that it is the right file.")
    return data


def read_text(path: Path, limit_mib: int) -> str:
    """The file's text with Unix line ends, from UTF-8, UTF-16 or UTF-32."""
    data = read_bytes(path, limit_mib)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text (it holds NUL bytes). Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit_mib: int) -> Any:
    values = list(islice(json_values(path, read_text(path, limit_mib)), 2))
    if not values:
        raise InputError(f"{path}: not valid JSON: the file is empty. Replace it.")
    if len(values) > 1:
        raise InputError(f"{path}:{values[1][0]}: not valid JSON: a second value starts here. Keep one.")
    return values[0][1]


def json_values(path: Path, text: str, line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value of a text that holds one or many, with the line on which it starts."""
    decoder, position, above = json.JSONDecoder(object_pairs_hook=_without_doubles), 0, line - 1
    while True:
        while text[position : position + 1].isspace() or text[position : position + 1] == "\ufeff":
            line += text[position] == "\n"
            position += 1
        if position >= len(text):
            return
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cause = _json_mistake(text, error)
            raise InputError(f"{path}:{above + error.lineno}: not valid JSON: {cause}") from None
        except (RecursionError, ValueError) as error:
            cause = str(error) if isinstance(error, InputError) else "nested too deeply, or with too long a number"
            raise InputError(f"{path}:{line}: {cause}. Mend or replace the file.") from None
        yield line, value
        line, position = line + text.count("\n", position, end), end


def _json_mistake(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :]
    if after.startswith(("//", "/*", "#", "```")):
        return "it allows no comment and no code fence. Remove it."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("}", "]"))):
        return "a comma follows the last item. Remove it."
    return f"{error.msg}. Mend or replace the file."


def _without_doubles(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise InputError(f"'{Counter(key for key, _ in pairs).most_common(1)[0][0]}' is given twice")
    return content


def write_whole(path: Path, content: str | bytes) -> None:
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def user_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded as a shell does: an unknown user's is left as it is, where pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
