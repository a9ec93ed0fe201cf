from functools import partial

import click

from moebench.cli.options import python_option


@click.command()
@click.argument("backends", metavar="[BACKEND]...", nargs=-1)
@python_option
def doctor(backends: tuple[str, ...], python: str | None) -> None:
    """Show what works here, and why the rest does not.

    Each backend is imported in a process of its own, and checked on a small layer. Name your own to try it too.
    """
    from moebench.runner.kernel.checkup import examine
    from moebench.sides.versions import only_side

    facts, outcomes = examine(only_side(python), backends, partial(click.echo, err=True))
    verdicts = {
        backend: "ok" if outcome.status == "ok" else f"{outcome.status} ({outcome.phase}): {outcome.reason}"
        for backend, outcome in outcomes.items()
    }
    for title, entries in (("Machine", facts), ("Backends", verdicts)):
        click.echo(title)
        for name, text in entries.items():
            click.echo(f"  {name:<14}{'' if len(name) < 14 else ' '}{text}")
