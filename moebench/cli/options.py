"""Options that several commands share."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import click

Command = TypeVar("Command", bound=Callable[..., Any])
Arguments = dict[str, Any]  # as click hands them to a command


def finite(context: click.Context, parameter: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("give a number.")
    return value


to_option = click.option(
    "--to",
    type=click.Choice(["table", "markdown", "json", "csv", "html"], case_sensitive=False),
    default="table",
    show_default=True,
    help="Form of the result on stdout.",
)
margin_option = click.option(
    "--margin",
    metavar="PERCENT",
    type=click.FloatRange(0, 100, max_open=True),
    callback=finite,
    default=1.0,
    show_default=True,
    help="Changes smaller than this count as the same.",
)
strict_option = click.option("--strict", is_flag=True, help="Exit with 4 if a row is unresolved.")
_DETAILS = (
    *("stage_us", "tokens_per_second", "step_ms", "gpu_step_ms", "gpu_prompt_ms"),
    *("kernel_us", "replaced_us", "accuracy"),
)
gate_option = click.option(
    "--gate",
    "gates",
    metavar="METRIC",
    multiple=True,
    type=click.Choice(_DETAILS),
    help="Also exit with 3 if a detail of this metric is slower or worse.",
)
python_option = click.option(
    "--python", metavar="PATH", help="The engine's interpreter or virtual environment. It needs torch, not moebench."
)


def _read_looks(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    looks = tuple(int(part) for part in parts if part.isdecimal())
    if len(looks) < len(parts) or looks[0] < 2 or list(looks) != sorted(set(looks)):
        raise click.BadParameter("give rising numbers of pairs from 2 up, such as 8,16,24.")
    return looks


looks_option = click.option(
    "--looks", metavar="N,...", callback=_read_looks, help="Pairs at which to judge.  [default: 8,16,24]"
)


def budget_option(help: str) -> Callable[[Command], Command]:
    return click.option(
        "--budget", metavar="SECONDS", type=click.FloatRange(0, min_open=True), callback=finite, help=help
    )


def _read_gpus(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    gpus = tuple(int(part) for part in parts if part.isdecimal() and len(part) < 5)
    if len(set(gpus)) < len(parts):
        raise click.BadParameter("give the numbers of different GPUs, such as 0,1.")
    return gpus


def placement_options(command: Command) -> Command:
    """The command gets them as one argument, `placement`."""

    @functools.wraps(command)
    def placed(gpus: tuple[int, ...], ray: str | None, ray_gpu: str | None, **options: Any) -> Any:
        from moebench.runner.executor import Placement

        if ray is not None and (gpus or not ray):
            raise click.UsageError("give either --gpus, for this machine's GPUs, or --ray with a cluster's address.")
        if ray_gpu and not ray:
            raise click.UsageError("--ray-gpu chooses among a cluster's GPUs. Add --ray ADDRESS, or use --gpus.")
        return command(placement=Placement(gpus, ray, ray_gpu), **options)

    for option in (
        click.option("--ray-gpu", metavar="NAME", help="Use the cluster's GPUs that have this in their name."),
        click.option("--ray", metavar="ADDRESS", help="Spread the cases over the free GPUs of this Ray cluster."),
        click.option("--gpus", metavar="N,...", callback=_read_gpus, help="Spread the cases over these local GPUs."),
    ):
        placed = option(placed)
    return cast(Command, placed)


def measuring_options(command: Command) -> Command:
    for option in (
        to_option,
        click.option("--dry-run", is_flag=True, help="List the cases, and measure nothing."),
        click.option("--resume", is_flag=True, help="Measure only what the run in --out, or the newest, lacks."),
        click.option(
            "--out",
            metavar="DIR",
            type=click.Path(file_okay=False, path_type=Path),
            help="The run's folder.  [default: a new one under results/]",
        ),
        python_option,
        click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a scenario key (YAML)."),
        click.argument("scenarios", metavar="[SCENARIO]...", nargs=-1),
    ):
        command = option(command)
    return command
