"""From a serving case's keys to the server that one side starts, and the requests that it gets."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path

from moebench.files import user_path
from moebench.runner.builtin_server import builtin_spec, written
from moebench.runner.side import Side, process_environment
from moebench.scenario.case import Case, local_path
from moebench.scenario.serving import is_weightless
from moebench.serving import weightless
from moebench.serving.launchers import MODULES
from moebench.serving.launchers.base import ServerSpec, Speculation, is_url
from moebench.serving.prompts import read_prompts
from moebench.serving.workload import Workload


@dataclass(frozen=True)
class Job:
    """One case on one side."""

    spec: ServerSpec
    workload: Workload
    timeout: float


def job_of(name: str, case: Case, side: Side, held: ExitStack) -> Job:
    settings = case.settings
    keys = {field.name: settings[field.name] for field in fields(Workload) if field.name != "name"}
    keys |= {key: _located(settings[key], case, key) for key in ("prompts", "image")}
    workload = Workload(name, **keys)
    if workload.prompts:
        read_prompts(workload.prompts, workload.requests)  # a download must not wait until a server is up
    is_builtin = settings["server"] == "builtin"
    spec = builtin_spec(case, workload, side, held) if is_builtin else _spec(case, side, held)
    return Job(spec, workload, settings["timeout"])


def server_variables(side: Side) -> dict[str, str]:
    """With the side's checkout ahead of whatever is installed, as it is for a kernel worker."""
    variables = process_environment(side.python, side.variables)
    own = [side.root, side.root / "src", side.root / "python"]
    path = [
        side.variables.get("PYTHONPATH"),
        *(str(each) for each in own if each.is_dir()),
        variables.get("PYTHONPATH"),
    ]
    return {"PYTHONUNBUFFERED": "1"} | variables | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, path)))}


def _spec(case: Case, side: Side, held: ExitStack) -> ServerSpec:
    settings, server, model = case.settings, case.settings["server"], case.settings["model"]
    if is_url(server):
        return ServerSpec(server, model, prefix_cache=settings["prefix_cache"])
    drafter = settings["speculative"] and _located(settings["speculative"]["model"], case, "speculative")
    if is_weightless(server, model, settings["weights"]):
        preset = model.lower()
        if settings["speculative"] and settings["speculative"]["method"] == "eagle3" and not drafter:
            drafter = written(weightless.eagle3_files(weightless.SHAPES[preset](None)), held)
        model = written(weightless.model_files(preset, *map(settings.get, ("layers", "format", "lm_head"))), held)
    elif server in MODULES or "{model}" in server:
        model = _located(model, case, "model")
    if server not in MODULES:
        server = shlex.join(_own_file(word, side, case.folders["server"]) for word in shlex.split(server))
    return ServerSpec(
        server,
        model,
        settings["weights"] == "dummy",
        settings["prefix_cache"],
        settings["speculative"] and Speculation(**settings["speculative"] | {"model": drafter}),
        tuple(settings["server_args"]),
    )


def _located(text: str | None, case: Case, key: str) -> str | None:
    """Models and prompts are data: both sides read them in place."""
    return text and str(local_path(text, case.folders[key]) or text)


def _own_file(word: str, side: Side, folder: Path) -> str:
    """A script is code: the side's own copy, unless it lies outside the repository."""
    path = user_path(word) if word.startswith("~/") else Path(word)
    if not (path.suffix in (".py", ".sh") or word.startswith(("./", "../", "~/"))):
        return word
    if not path.is_absolute() and (side.root / path).exists():
        return word
    original = local_path(str(path), folder)
    if original and side.repository and original.resolve().is_relative_to(side.repository):
        copy = side.root / original.resolve().relative_to(side.repository)
        return str(copy if copy.exists() else original)
    return str(original or word)
