"""Options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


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
python_option = click.option(
    "--python", metavar="PATH", help="The engine's interpreter or virtual environment. It needs torch, not moebench."
)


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
