"""The built-in server outside a run, for `serve` and `trace`. It is planned as a serving case is."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from moebench.errors import InputError, JobError
from moebench.runner.machine import may_have_gpu, probe, start_workers
from moebench.runner.serving_plan import job_of, server_variables
from moebench.runner.side import Side
from moebench.scenario.reader import Given, parse_assignments
from moebench.scenario.sweep import expand
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, Unavailable
from moebench.serving.workload import Workload


def plan_server(
    keys: dict[str, str], overrides: tuple[str, ...], side: Side, port: int, held: ExitStack
) -> tuple[list[str], dict[str, str], Workload]:
    """Its command and variables, and the case's requests. The keys are a scenario's, and `overrides` win."""
    where = "the command line", Path.cwd()
    top = {key: Given(value, *where) for key, value in (keys | {"kind": "serving", "server": "builtin"}).items()}
    settings = parse_assignments("--set", overrides)
    if fixed := sorted(settings.keys() & {"kind", "server"}):
        raise InputError(f"--set {fixed[0]}: this command starts the built-in server. For others, use `moebench run`.")
    first, *others = expand(Given(top, *where), {}, [settings], _has_gpu(side))
    if others:
        raise InputError(f"--set sweeps {', '.join(first.swept)}, and a server has one value of each. Give one.")
    job, variables = job_of("", first.case, side, held), server_variables(side)
    try:
        launch = plan_launch(job.spec, Place(side.python, side.root, variables, port))
    except Unavailable as error:
        raise JobError(f"{error}.") from None
    return launch.command, variables, replace(job.workload, ignore_eos=False)


def _has_gpu(side: Side) -> bool:
    with ExitStack() as held:
        return may_have_gpu() and probe(start_workers([side], held)).first.gpu
