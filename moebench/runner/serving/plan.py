"""From a serving case's keys to the server that one side starts, and the requests that it gets."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from moebench.files import user_path
from moebench.runner.serving.builtin import builtin_spec, written
from moebench.scenario.case import SideCase, local_path
from moebench.scenario.serving import is_weightless
from moebench.serving import weightless
from moebench.serving.launchers import MODULES
from moebench.serving.launchers.base import ServerSpec, is_url
from moebench.serving.prompts import read_prompts
from moebench.serving.workload import Workload
from moebench.sides.side import Side, process_environment


@dataclass(frozen=True)
class ServingPlan:
    """One case on one side."""

    server: ServerSpec
    workload: Workload


def plan_of(name: str, case: SideCase, side: Side, exit_stack: ExitStack) -> ServingPlan:
    prompts, image = _located(case.serving.prompts, case, "prompts"), _located(case.serving.image, case, "image")
    case = replace(case, spec=replace(case.serving, prompts=prompts, image=image))
    if prompts:
        read_prompts(prompts, case.serving.requests)  # a download must not wait until a server is up
    server = (builtin_spec if case.serving.server == "builtin" else _server)(case, side, exit_stack)
    return ServingPlan(server, Workload(name, case.serving))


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


def _server(case: SideCase, side: Side, exit_stack: ExitStack) -> ServerSpec:
    spec = case.serving
    server, model, speculation = spec.server, spec.model, spec.speculative
    if is_url(server):
        return ServerSpec(server, model, prefix_cache=spec.prefix_cache)
    drafter = _located(speculation.model, case, "speculative") if speculation else None
    if is_weightless(server, model, spec.weights):
        preset = str(model).lower()
        if speculation and speculation.method == "eagle3" and not drafter:
            drafter = written(weightless.eagle3_files(weightless.SHAPES[preset](None)), exit_stack)
        model = written(
            weightless.model_files(preset, spec.layers, spec.format, spec.lm_head, spec.experts), exit_stack
        )
    elif server in MODULES or "{model}" in server:
        model = _located(model, case, "model")
    if server not in MODULES:
        server = shlex.join(_own_file(word, side, case.folders["server"]) for word in shlex.split(server))
    speculation = speculation and replace(speculation, model=drafter)
    return ServerSpec(
        server, model, spec.weights == "dummy", spec.prefix_cache, speculation, spec.server_args, tp=spec.tp
    )


def _located(text: str | None, case: SideCase, key: str) -> str | None:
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
