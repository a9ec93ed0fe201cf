from typing import Any

import click

from moebench.cli.options import measuring_options, placement_options


@click.command()
@measuring_options
@placement_options
def run(**options: Any) -> None:
    """Check and time every case, store the run and print it.

    A SCENARIO is a YAML file or a shipped name (see `moebench list`). The default is `quick`.
    """
    from moebench.cli.measuring import measure, read_invocation, show_plan
    from moebench.cli.outcome import conclude
    from moebench.cli.progress import ProgressDisplay
    from moebench.results.records import ONLY
    from moebench.runner.request import RunRequest
    from moebench.sides.versions import only_side

    asked, python = read_invocation("run", options), options["python"]
    command = [*asked.words, *(["--python", python] if python else [])]
    request = RunRequest(asked.scenarios, asked.overrides, {ONLY: {}}, command, placement=options["placement"])
    request.possible_cases()  # a mistake shows before any process starts
    sides = [only_side(python)]
    if options["dry_run"]:
        show_plan(request, sides, options["to"])
        return
    with ProgressDisplay() as progress:
        report = measure(asked, request, sides, progress)
    conclude(report, options["to"])
