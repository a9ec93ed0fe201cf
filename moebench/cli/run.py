from pathlib import Path
from typing import TYPE_CHECKING

import click

from moebench.cli.options import measuring_options, placement_options

if TYPE_CHECKING:
    from moebench.runner.cards.placement import Placement


@click.command()
@measuring_options
@placement_options
def run(
    scenarios: tuple[str, ...],
    overrides: tuple[str, ...],
    python: str | None,
    out: Path | None,
    resume: bool,
    dry_run: bool,
    to: str,
    placement: "Placement",
) -> None:
    """Check and time every case, store the run and print it.

    A SCENARIO is a YAML file or a shipped name (see `moebench list`). The default is `quick`.
    """
    from moebench.cli.measuring import find_target, measure
    from moebench.cli.outcome import conclude, show
    from moebench.cli.progress import ProgressDisplay
    from moebench.report.build import document_of
    from moebench.results.records import ONLY
    from moebench.runner import execute
    from moebench.runner.side import find_interpreter
    from moebench.runner.sides import only_side

    target = find_target("run", scenarios, overrides, None if dry_run else out, resume and not dry_run)
    command = [*target.words, *(["--python", python] if python else [])]
    order = execute.Order(target.scenarios, target.overrides, {ONLY: {}}, command, placement=placement)
    order.check()
    sides = [only_side(find_interpreter("--python", python))]
    if dry_run:
        show(document_of(execute.dry_run(order, sides)), to)
        return
    with ProgressDisplay() as progress:
        report = measure(target, order, sides, progress)
    conclude(report, to)
