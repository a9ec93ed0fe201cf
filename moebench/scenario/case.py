"""What every kind of scenario has in common: a case, and the rules that make one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from moebench.errors import suggest
from moebench.files import user_path
from moebench.scenario.reader import Given
from moebench.specs import KernelSpec, ServingSpec, Spec

KeysT = TypeVar("KeysT", bound=BaseModel)


@dataclass(frozen=True)
class SideCase:
    """One point of a sweep on one side, fully resolved. Only its spec is stored."""

    spec: Spec
    labels: dict[str, str] = field(default_factory=dict)  # key to its word in the case's name; no defaults
    folders: dict[str, Path] = field(default_factory=dict)  # key to where its relative path starts
    skip: str | None = None  # why the case cannot exist, such as a size that its format cannot store
    checkpoint: str | None = None  # the folder or hub id of real weights

    @property
    def kernel(self) -> KernelSpec:
        assert isinstance(self.spec, KernelSpec)
        return self.spec

    @property
    def serving(self) -> ServingSpec:
        assert isinstance(self.spec, ServingSpec)
        return self.spec


@dataclass(frozen=True)
class Case:
    """The same on every side, but for the keys that were set per side."""

    name: str
    sides: dict[str, SideCase]

    @property
    def kind(self) -> str:
        return next(iter(self.sides.values())).spec.kind


def of_kind(kind: str, cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.kind == kind]


@dataclass(frozen=True)
class Kind:
    """A value of the `kind` key."""

    keys: type[BaseModel]
    build: Callable[[Mapping[str, Given], bool], SideCase]  # from one value per key, and whether there is a GPU
    aliases: Mapping[str, str] = field(default_factory=dict)
    unswept: frozenset[str] = frozenset()  # keys whose list is one value
    numeric: frozenset[str] = frozenset()  # keys where `1,2,4` is a list


def local_path(text: str, folder: Path) -> Path | None:
    """A relative path starts beside the scenario, or else where moebench was started."""
    paths = (start / user_path(text) for start in (folder, Path.cwd()))
    return next((path.absolute() for path in paths if len(text) < 256 * (1 + text.count("/")) and path.exists()), None)


def _read_size(value: object) -> object:
    match = re.fullmatch(r"(\d{1,12}) ?[kK]", value) if isinstance(value, str) else None
    return int(match[1]) * 1024 if match else value


Size = Annotated[int, BeforeValidator(_read_size)]  # `4k` is 4096


def validate(keys: type[KeysT], values: Mapping[str, Given]) -> KeysT:
    """Reads the values by their keys' types. An error names the line of the value at fault."""
    try:
        return keys.model_validate({key: given.plain for key, given in values.items()})
    except ValidationError as error:
        problem = error.errors()[0]
    given = values.get(str(problem["loc"][0])) if problem["loc"] else None
    given = given or next(iter(values.values()))
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "value_error":
        raise given.error(str(problem["ctx"]["error"]))
    if problem["type"] == "missing":
        raise given.error(f"'{key}' is missing. Add it.")
    if value is None:
        raise given.error(f"'{key}' has no value. Give one, or remove the key.")
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        raise given.error(f"unknown {key} '{value}'. {suggest(str(value), choices)}")
    expectation = problem["msg"].split(",")[0].replace("Input should", "it should")
    raise given.error(f"{key} is {value!r}, but {expectation}.")
