import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from moebench.cli.options import (
    Command,
    budget_option,
    gate_option,
    looks_option,
    margin_option,
    measuring_options,
    placement_options,
    strict_option,
)
from moebench.errors import InputError, JobError

if TYPE_CHECKING:
    from moebench.github.gh import PullRequest
    from moebench.report.render import Report
    from moebench.runner.request import RunRequest
    from moebench.sides.versions import SideRequest, Version

SIDES = ("base", "pr")
_OWN_KERNELS = (
    "Note: every case runs moebench's own kernels, and none your repository's. "
    "Name yours with --set backend=FILE.py:NAME, or let `moebench ab auto` find it."
)
_PER_SIDE = tuple(f"{side}_{what}" for side in SIDES for what in ("set", "env", "python"))


def _per_side_options(command: Command) -> Command:
    for side, label in reversed(list(zip(SIDES, ("base", "PR"), strict=True))):
        for option in (
            click.option(f"--{side}-python", metavar="PATH", help=f"Interpreter of the {label} alone."),
            click.option(f"--{side}-env", metavar="NAME=VALUE", multiple=True, help=f"Variable of the {label} alone."),
            click.option(f"--{side}-set", metavar="KEY=VALUE", multiple=True, help=f"Key of the {label} alone."),
        ):
            command = option(command)
    return command


@click.command(short_help="Measure base against PR, and write the report.")
@measuring_options
@click.option(
    "--repo",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The repository.  [default: the current one]",
)
@click.option("--base", metavar="REF", help="[default: the merge base with the main branch]")
@click.option("--pr", metavar="REF", help="[default: the working tree, as it is at the start]")
@click.option("--also", metavar="REF", multiple=True, help="Add a column with this ref's status only.")
@click.option("--build", metavar="CMD", help="Shell command that builds a side in place. Cached.")
@_per_side_options
@budget_option("Stop adding pairs after this long. Every case is still checked once.")
@margin_option
@looks_option
@click.option(
    "--launches",
    metavar="N",
    type=click.IntRange(1, 1000),
    help="Launches of each side's server, for serving cases.  [default: until settled]",
)
@strict_option
@gate_option
@click.option("--serving", is_flag=True, help="With `auto`: add a serving case that reaches the change.")
@click.option("--post", is_flag=True, help="Put the report on this branch's PR, as `moebench post` does.")
@placement_options
def ab(**options: Any) -> None:
    """Measure base against PR, and write a report for the PR description.

    The SCENARIO `auto` chooses cases from the diff.
    With only per-side options, both sides use the working tree and git is not needed.
    """
    from moebench.cli.auto import read_auto, say_time, with_plan
    from moebench.cli.measuring import Invocation, measure, rule_of, rule_words, serving_looks, show_plan
    from moebench.cli.outcome import conclude
    from moebench.cli.progress import ProgressDisplay
    from moebench.github.gh import PullRequest
    from moebench.runner.request import RunRequest
    from moebench.sides import versions as sides

    (asked, plans), folder = read_auto(options), (options["repo"] or Path.cwd()).resolve()
    requests, dry_run = _requests(options), options["dry_run"]
    same_code = any(options[key] for key in _PER_SIDE) and not any(request.ref for request in requests.values())
    looks = serving_looks(options["launches"], asked)
    launches = ["--launches", str(looks[0])] if len(looks) == 1 else []
    versions, working = sides.resolve_versions(folder, requests, same_code)

    def request_of(asked: Invocation) -> RunRequest:
        request = RunRequest(
            asked.scenarios,
            asked.overrides,
            {name: request.settings for name, request in requests.items()},
            [*asked.words, *_words(options, versions, same_code), *rule_words(options, launches)],
            sides.default_settings(working),
            rule_of(options),
            options["budget"],
            looks,
            options["placement"],
            options["launches"] or 0,
        )
        request.possible_cases()  # a mistake shows before any process starts
        return request

    run_request = None if plans else request_of(asked)
    pull_request = PullRequest.find(folder, None) if options["post"] and not dry_run else None  # before time is spent
    with ExitStack() as exit_stack:
        if plans or not dry_run:
            progress = exit_stack.enter_context(ProgressDisplay(has_budget=options["budget"] is not None))
            checked_out = sides.check_out(versions, working, folder, options["build"], exit_stack, progress.say)
        if run_request is None:
            asked = with_plan(asked, options, versions, checked_out, progress.say)
            say_time(run_request := request_of(asked), progress.say)
        elif not (dry_run or same_code) and _measures_only_moebench(run_request, versions):
            progress.say(_OWN_KERNELS)
        report = None if dry_run else measure(asked, run_request, checked_out, progress)
    if report is None:
        show_plan(run_request, sides.in_place(versions, folder), options["to"])
        return
    try:
        conclude(report, options["to"], options["strict"], options["gates"])
    except click.exceptions.Exit as outcome:
        if pull_request and not _posted(report, pull_request) and outcome.exit_code != 3:
            raise click.exceptions.Exit(1) from None
        raise


def _measures_only_moebench(request: "RunRequest", versions: list["Version"]) -> bool:
    """The report would say so too, but only after all the time is spent."""
    from moebench.backends import BACKENDS

    base, pr = versions[:2]
    if base.record.tree == pr.record.tree or not pr.snapshot or "moebench/__init__.py" in pr.snapshot.files:
        return False
    own = {name for name, info in BACKENDS.items() if not info.packages}
    return all(
        case.kind == "kernel" and side.spec.backend in own
        for case in request.possible_cases()
        for side in case.sides.values()
    )


def _posted(report: "Report", pull_request: "PullRequest") -> bool:
    from moebench.github.post import post

    say = partial(click.echo, err=True)
    try:
        say(f"Posted: {post(report, pull_request, False, say)}")
    except (InputError, JobError) as error:
        say(f"Error: {error} The run is stored: `moebench post` on its folder tries again.")
        return False
    return True


def _requests(options: dict[str, Any]) -> dict[str, "SideRequest"]:
    from dataclasses import replace

    from moebench.privacy import hide_values
    from moebench.scenario.reader import parse_assignments
    from moebench.sides.side import find_interpreter
    from moebench.sides.versions import SideRequest

    requests = {}
    for side in SIDES:
        own = options[f"{side}_python"]
        python = find_interpreter(f"--{side}-python" if own else "--python", own or options["python"])
        variables = dict(_variable(side, text) for text in options[f"{side}_env"])
        hide_values(variables)
        settings = parse_assignments(f"--{side}-set", options[f"{side}_set"])
        requests[side] = SideRequest(python, options[side], variables, settings)
    refs = dict.fromkeys(options["also"])
    return requests | {f"also-{number}": replace(requests["pr"], ref=ref) for number, ref in enumerate(refs, 1)}


def _variable(side: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise InputError(f"--{side}-env {text}: write it as NAME=VALUE.")
    # As a shell does, and as a report's command needs: it has ~ for the home folder.
    return name, os.pathsep.join(map(os.path.expanduser, value.split(os.pathsep)))


def _words(options: dict[str, Any], versions: list["Version"], same_code: bool) -> Iterator[str]:
    """With commits in place of branch names, so that the line still means the same after they move."""
    for record in (version.record for version in versions if not same_code):
        if record.commit and not record.dirty:
            yield from (f"--{record.name.partition('-')[0]}", record.commit[:12])
    for key in ("repo", "python", "build", *_PER_SIDE):
        for value in options[key] if isinstance(options[key], tuple) else filter(None, [options[key]]):
            yield from (f"--{key.replace('_', '-')}", str(value))
