"""Reads the routed experts that vLLM returns when it runs with --enable-return-routed-experts."""

import base64
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moebench.errors import InputError
from moebench.files import json_values, read_bytes, read_text

_LIMIT_MIB = 1024


def read_routed_experts(file: Path) -> Any:
    """[tokens, MoE layers, top_k], from saved replies of the OpenAI API or from one array saved by numpy."""
    try:
        arrays = [np.load(source, allow_pickle=False) for source in _sources(file)]
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, EOFError, OSError) as error:
        cause = f"a reply has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{file} holds no routed experts in vLLM's form ({cause}). Save its replies unchanged."
        ) from None
    if not arrays:
        raise InputError(
            f"no reply in {file} has routed_experts. Start vLLM with --enable-return-routed-experts, and do not stream."
        )
    shapes = {array.shape[1:] if isinstance(array, np.ndarray) and array.dtype.kind in "iu" else () for array in arrays}
    if [len(shape) for shape in shapes] != [2]:
        raise InputError(f"{file} should hold integers, [tokens, layers, top_k], of one model. Save its replies apart.")
    ids = np.concatenate(arrays).astype(np.int64)
    ids = ids[:, (ids > 0).any((0, 2))]  # a dense layer has a place, which stays empty
    whole = (ids >= 0).all((1, 2)) & (np.diff(np.sort(ids, 2), axis=2) > 0).all((1, 2))  # so does an uncomputed token
    if not ids[whole].size:
        raise InputError(f"{file} holds no token with routed experts. Check that the model has experts.")
    return ids[whole]


def _sources(file: Path) -> Iterator[io.BytesIO]:
    if file.suffix == ".npy":
        yield io.BytesIO(read_bytes(file, _LIMIT_MIB))
        return
    for _, value in json_values(file, read_text(file, _LIMIT_MIB)):
        for reply in value if isinstance(value, list) else [value]:
            encoded = (choice.get("routed_experts") for choice in reply["choices"])
            yield from (io.BytesIO(base64.b64decode(text)) for text in encoded if text)
