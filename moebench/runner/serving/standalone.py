"""The built-in server outside a run, for `serve` and `trace`. It is planned as a serving case is."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from moebench.errors import InputError, JobError
from moebench.host.machine import may_have_gpu
from moebench.runner.local import LocalExecutor
from moebench.runner.serving.plan import plan_of, server_variables
from moebench.scenario.reader import Given, parse_assignments
from moebench.scenario.sweep import expand
from moebench.serving.launchers import plan_launch
from moebench.serving.launchers.base import Place, Unavailable
from moebench.serving.workload import Workload
from moebench.sides.side import Side


def plan_server(
    keys: dict[str, str], overrides: tuple[str, ...], side: Side, port: int, exit_stack: ExitStack
) -> tuple[list[str], dict[str, str], Workload]:
    """Its command and variables, and the case's requests. The keys are a scenario's, and `overrides` win."""
    where = "the command line", Path.cwd()
    top = {key: Given(value, *where) for key, value in (keys | {"kind": "serving", "server": "builtin"}).items()}
    settings = parse_assignments("--set", overrides)
    if fixed := sorted(settings.keys() & {"kind", "server"}):
        raise InputError(f"--set {fixed[0]}: this command starts the built-in server. For others, use `moebench run`.")
    with ExitStack() as workers:
        gpu = may_have_gpu() and LocalExecutor([side], workers).describe_machine().first.gpu
    first, *others = expand(Given(top, *where), {}, [settings], gpu)
    if others:
        raise InputError(f"--set sweeps {', '.join(first.swept)}, and a server has one value of each. Give one.")
    plan, variables = plan_of("", first.case, side, exit_stack), server_variables(side)
    try:
        launch = plan_launch(plan.server, Place(side.python, side.root, variables, port))
    except Unavailable as error:
        raise JobError(f"{error}.") from None
    return launch.command, variables, Workload("", replace(plan.workload.spec, ignore_eos=False))
