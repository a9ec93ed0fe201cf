"""Images as the chat API takes them: data URLs."""

import base64
import binascii
import io
import random
import re
from pathlib import Path

from moebench.errors import InputError
from moebench.files import user_path

LONGEST_SIDE = 8192
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_LARGEST_FILE_BYTES = 2**26


def size_of(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"(\d{1,9}) ?[xX×] ?(\d{1,9})", text)
    return (int(match[1]), int(match[2])) if match else None


def generated(size: tuple[int, int], draw: random.Random) -> str:
    """Smooth patches of colour, which take about as many bytes as a photograph."""
    from PIL import Image

    patches = Image.frombytes("RGB", (16, 12), draw.randbytes(16 * 12 * 3))
    out = io.BytesIO()
    patches.resize(size, Image.Resampling.BICUBIC).save(out, "PNG")
    return data_url(out.getvalue(), "a generated image")


def from_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the image {path}: {error.strerror}. Give a file, or a size as 320x240."
        ) from None
    if len(data) > _LARGEST_FILE_BYTES:
        raise InputError(f"the image {path} is larger than 64 MiB. Scale it down.")
    return data_url(data, str(path))


def from_cell(value: object, folder: Path) -> str:
    """From a prompt file: bytes, base64, a data URL, a path, or the `{bytes, path}` of the datasets library."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return data_url(value, "its image")
    text = str(value).strip()
    if text.startswith("data:image/"):
        return text
    if "://" in text[:10]:
        raise InputError("its image is a URL, whose download would count as TTFT. Give a local file.")
    try:
        return data_url(base64.b64decode(text, validate=True), "its image")
    except (binascii.Error, ValueError):
        if len(text) > 4096:
            raise InputError("its image is neither a path nor the base64 of a PNG, JPEG, GIF or WebP file.") from None
        return from_file(folder / user_path(text))


def data_url(data: bytes, what: str) -> str:
    kind = next((kind for signature, kind in _SIGNATURES.items() if data.startswith(signature)), None)
    if kind is None:
        raise InputError(f"{what} is not a PNG, JPEG, GIF or WebP image. Convert it.")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
