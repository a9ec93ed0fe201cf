"""Learns how an engine's Triton kernel asks for its tiles. SGLang's functions descend from vLLM's, names and all."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from moebench.backends.engines.calls import watching


@dataclass
class ConfigLookup:
    """One call of `try_get_optimal_moe_config`."""

    arguments: dict[str, Any]  # all but the batch size
    file: str  # the name of the first that it looks for
    table_key: dict[str, Any]  # the arguments of `get_moe_configs` for that file
    caller: str | None


class _LookedUp(Exception):
    """Ends the watched call before it launches with the config, which may be one that cannot run."""


def first_lookup(call: Callable[[], object]) -> ConfigLookup | None:
    """None if the call looks for no file. The engine must have forgotten its tables."""
    seen: dict[str, Any] = {}

    def arguments(frame: FrameType) -> dict[str, Any]:
        return {name: frame.f_locals[name] for name in inspect.getargs(frame.f_code).args}

    def note(frame: FrameType, event: str, result: Any) -> None:
        name = frame.f_code.co_name
        if (event, name) == ("call", "get_moe_configs"):
            seen.setdefault("table_key", arguments(frame))
        elif (event, name) == ("return", "get_config_file_name"):
            seen.setdefault("file", result)
        elif (event, name) == ("return", "try_get_optimal_moe_config"):
            seen["arguments"] = {key: value for key, value in arguments(frame).items() if key != "M"}
            seen["caller"] = frame.f_back and frame.f_back.f_code.co_name
            raise _LookedUp

    with suppress(_LookedUp), watching(note):
        call()
    return ConfigLookup(**seen) if "file" in seen else None
