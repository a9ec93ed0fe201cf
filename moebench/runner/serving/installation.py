"""Describes a server's installation by its content, so that the description means the same on every machine."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from moebench.backends.tuned import content_hash
from moebench.host.cache import digest
from moebench.results.records import Loaded
from moebench.runner.serving.plan import ServingPlan, server_variables
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import LaunchCommand, Place, Unavailable
from moebench.serving.launchers.command import script_text
from moebench.sides.origins import origin
from moebench.sides.side import Side

_PACKAGE_SUFFIXES = (".py", ".so", ".json")  # code, and tuned configs
_LIST_VERSIONS = r"""
import importlib.metadata as metadata, json, re, sys
wanted, versions = sys.argv[1:], {}
while wanted:
    name = re.sub(r"[-_.]+", "-", wanted.pop()).lower()
    for found in [] if name in versions else list(metadata.distributions(name=name))[:1]:
        versions[name] = found.version
        wanted += [re.match(r"[\w.-]*", line)[0] for line in found.requires or () if not re.search(";.*extra", line)]
print(json.dumps(versions))
"""


def installation(side: Side, launch: LaunchCommand, place: Place) -> Loaded:
    """One hash of the server's own files, and the versions of its packages and of all that those require."""
    program = Path(launch.program)
    files = {origin(side, launch.program): _hash(program, side)} if program.is_file() else {}
    return Loaded(files=files, packages=_versions(launch.packages, place))


def survey_servers(sides: list[Side], cases: dict[str, dict[str, ServingPlan]]) -> dict[str, dict[str, str]]:
    """Each server that the cases would start here, under a name that other machines give it too. Empty if absent."""
    found, seen = {}, set()
    for name, plans in cases.items():
        for side in (side for side in sides if side.name in plans):
            spec = plans[side.name].server
            if spec.is_url or (spec.engine and spec.engine.refusal) or (side.name, spec.server) in seen:
                continue
            seen.add((side.name, spec.server))
            place, facts = Place(side.python, side.root, server_variables(side), port=0), {}
            with suppress(Unavailable):  # with the keys that a server may refuse taken out, only for being absent
                own = installation(side, plan_launch(replace(spec, dummy=False, speculation=None), place), place)
                facts = own.packages | {"its files": "".join(own.files.values())}
            found[f"the {side.name} side's server for '{name}'"] = facts
    return found


def _hash(program: Path, side: Side) -> str:
    if side.repository and program.is_relative_to(side.root):  # the side's own hash covers its checkout
        return _file_hash(program)
    if program.name == "__init__.py":
        files = [file for file in program.parent.rglob("*") if file.suffix in _PACKAGE_SUFFIXES]
    elif script := script_text(program):
        return digest(script)
    else:
        program = program.resolve()
        files = [program, *program.parent.glob("lib*.so*")]
    return digest([(file.name, _file_hash(file)) for file in sorted(files) if file.is_file()])


def _file_hash(file: Path) -> str:
    return _remembered_hash(file, (status := file.stat()).st_size, status.st_mtime_ns)


@cache
def _remembered_hash(file: Path, size: int, modified: int) -> str:
    """An engine's binaries take seconds to read, and it is launched many times."""
    return content_hash(file)


def _versions(packages: tuple[str, ...], place: Place) -> dict[str, str]:
    """Empty if the interpreter fails, which the server's own start will report."""
    answer = place.ask(_LIST_VERSIONS, *packages) if packages else None
    return dict(json.loads(answer)) if answer else {}
