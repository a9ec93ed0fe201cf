from functools import partial

import click

from moebench.cli.options import python_option


@click.command()
@click.argument("backends", metavar="[BACKEND]...", nargs=-1)
@python_option
@click.option("--self-test", is_flag=True, help="Check moebench's own measuring here, for a bug report.")
def doctor(backends: tuple[str, ...], python: str | None, self_test: bool) -> None:
    """Show what works here, and why the rest does not.

    Each backend is imported in a process of its own, and checked on a small layer. Name your own to try it too.
    """
    from moebench.backends import BACKENDS
    from moebench.runner.kernel.checkup import examine
    from moebench.sides.versions import only_side

    if self_test and backends:
        raise click.UsageError("--self-test measures a kernel of its own. Try your backends without it.")
    if self_test:
        raise click.exceptions.Exit(_self_test(python))
    facts, outcomes = examine(only_side(python), backends, partial(click.echo, err=True))
    verdicts = {
        backend: "ok" if outcome.status == "ok" else f"{outcome.status} ({outcome.phase}): {outcome.reason}"
        for backend, outcome in outcomes.items()
    }
    for backend, info in BACKENDS.items():
        if info.library and info.library.untested:
            verdicts[backend] += f" (This backend {info.library.untested}.)"
    width = max(12, *map(len, verdicts))
    for title, entries in (("Machine", facts), ("Backends", verdicts)):
        click.echo(title)
        for name, text in entries.items():
            click.echo(f"  {name:<{width}}  {text}")


def _self_test(python: str | None) -> int:
    """Returns the exit status."""
    from moebench.cli.progress import ProgressDisplay
    from moebench.self_test.checks import findings_of
    from moebench.self_test.measure import measure
    from moebench.self_test.summary import summary_of
    from moebench.sides.side import find_interpreter

    with ProgressDisplay() as progress:
        measurement = measure(find_interpreter("--python", python), progress)
    findings = dict(findings_of(measurement))
    click.echo(summary_of(measurement, findings))
    statuses = {finding.status for finding in findings.values()}
    return 3 if "failed" in statuses else 4 if "unresolved" in statuses else 0
