from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from moebench.cli.options import margin_option, to_option
from moebench.errors import InputError

if TYPE_CHECKING:
    from moebench.history.timeline import History, Revision
    from moebench.sides.commits import Commits


@click.command(short_help="Line stored runs up by commit, and find where cases changed.")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option(
    "--repo",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The repository that knows the commits' order.  [default: the current one]",
)
@click.option("--repo-url", metavar="URL", help="Where the page's commits lead.  [default: the repository's origin]")
@margin_option
@to_option
def history(runs: tuple[str, ...], repo: Path | None, repo_url: str | None, margin: float, to: str) -> None:
    """Line stored runs up by commit, and find the commits where a case changed.

    A RUN is a run of `moebench run`, a folder of them, or a glob. The default is results/.
    The exit status is 3 if the newest commit is slower or broke.
    """
    if repo_url and not repo_url.startswith(("https://", "http://")):
        raise InputError(f"--repo-url {repo_url}: give the repository's address on the web, starting with https://.")
    from moebench.history.runs import read_runs
    from moebench.history.timeline import REGRESSIONS, build_history
    from moebench.results.store import DEFAULT_PARENT

    found, left_out = read_runs(runs or [str(DEFAULT_PARENT)])
    repository, ancestry = _ask_git(repo, {run.commit for run in found if run.commit})
    whole, origin = build_history(found, left_out, ancestry, margin / 100), None
    if repository and ancestry:
        whole = replace(whole, across_branches=_across_branches(whole, repository, set(ancestry)))
        origin = repository.web_address()
    click.echo(_text(whole, to, repo_url.rstrip("/") if repo_url else origin), nl=False)
    for each in left_out if to != "table" else ():  # the other forms go to a file
        click.echo(f"Warning: {each.run} is left out. {each.reason}", err=True)
    raise click.exceptions.Exit(3 if any(finding.verdict in REGRESSIONS for finding in whole.newest) else 0)


def _ask_git(repo: Path | None, commits: set[str]) -> tuple["Commits | None", list[str]]:
    """The repository, and the order of the commits that it has."""
    from contextlib import suppress

    from moebench.host.scratch import scratch_folder
    from moebench.sides.commits import Commits

    with suppress(*([] if repo else [InputError])):  # a history needs no repository, unless one is named
        if not isinstance(repository := Commits.around(repo or Path.cwd(), scratch_folder()), Commits):
            raise InputError(f"--repo {repo} is not in a git repository. Name the one that the runs were made in.")
        return repository, repository.in_order(commits)
    return None, []


def _across_branches(whole: "History", repository: "Commits", known: set[str]) -> list[tuple["Revision", "Revision"]]:
    ends = dict.fromkeys((each.previous.revision, each.point.revision) for each in whole.changes if each.previous)
    return [
        (old, new)
        for old, new in ends
        if old.commit in known and new.commit in known and not repository.descends(new.commit, old.commit)
    ]


def _text(whole: "History", to: str, address: str | None) -> str:
    from moebench.compare.document import Document
    from moebench.history import data, outline, page
    from moebench.report.data import to_csv
    from moebench.report.markdown import to_markdown
    from moebench.report.terminal import to_terminal

    forms = {
        "table": lambda: to_terminal(outline.headline(whole), outline.outline(whole)),
        "markdown": lambda: to_markdown(outline.headline(whole), outline.outline(whole), page="--to html"),
        "html": lambda: page.to_html(whole, address),
        "json": lambda: data.to_json(whole),
        "csv": lambda: to_csv(Document(False, "", data.rows_of(whole), [], None)),
    }
    return forms[to]()
