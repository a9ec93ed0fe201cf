from functools import partial
from pathlib import Path

import click


@click.command(short_help="Put a stored run's report and plots on the PR.")
@click.argument("run")
@click.argument("more", metavar="[RUN]...", nargs=-1)
@click.option("--pr", "number", metavar="N", type=click.IntRange(1), help="[default: the current branch's]")
@click.option("--description", is_flag=True, help="Write into the PR's description, and not a comment.")
@click.option("--dry-run", is_flag=True, help="Print the text, and post nothing. It needs no gh and no PR.")
def post(run: str, more: tuple[str, ...], number: int | None, description: bool, dry_run: bool) -> None:
    """Put a stored run's report and plots on the PR, through GitHub's gh command.

    Posting again replaces the earlier report, and nothing else. Several runs are joined into one table.
    """
    from moebench.github import post as posting
    from moebench.github.gh import PullRequest
    from moebench.report.render import Report
    from moebench.report.sources import read_document, read_joined

    report = Report(read_joined([run, *more]) if more else read_document(run))
    if dry_run:
        click.echo(posting.marked(report))
    else:
        pull_request = PullRequest.find(Path.cwd(), number)
        click.echo(posting.post(report, pull_request, description, partial(click.echo, err=True)))
