"""Finds a scenario by path or by shipped name."""

import os
from dataclasses import dataclass
from pathlib import Path

from moebench.errors import InputError, suggest
from moebench.files import read_text, user_path
from moebench.privacy import scrub
from moebench.scenario.reader import Given, parse

DEFAULT = "quick"
_IN_WHEEL = Path(__file__).with_name("shipped")
SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "scenarios"


@dataclass(frozen=True)
class Scenario:
    name: str  # as typed
    text: str
    root: Given


def shipped_scenarios() -> dict[str, str]:
    """Each shipped name, with the comment on its first line."""
    files = sorted(SHIPPED.glob("*.yaml"))
    return {file.stem: read_text(file, limit_mib=1).partition("\n")[0].lstrip("# ") for file in files}


def open_scenario(name: str, resumed: str | None = None) -> Scenario:
    """`resumed` is the text that a run stored. That stands for a shipped scenario which an upgrade has changed."""
    path = user_path(name)
    if not os.path.exists(path) or path.is_dir():  # noqa: PTH110 - pathlib raises on a name that is too long
        shipped = name.strip().lower()
        if shipped not in shipped_scenarios():
            beside = path.parent.glob("*.y*ml") if os.path.isdir(path.parent) else ()  # noqa: PTH112
            near = [*shipped_scenarios(), *map(str, beside)]
            hint = suggest(path.stem if path.stem in near else name, near)
            raise InputError(f"scenario '{name}' is neither a file nor a shipped name. {hint}")
        path = SHIPPED / f"{shipped}.yaml"
    text = read_text(path, limit_mib=4)
    if resumed and path != user_path(name) and resumed != scrub(text):
        text = resumed
    return Scenario(name, text, parse(text, name, path.absolute().parent))
