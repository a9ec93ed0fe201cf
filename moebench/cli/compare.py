import glob
import os
import shlex
from typing import TYPE_CHECKING

import click

from moebench.cli.options import margin_option, strict_option, to_option
from moebench.errors import InputError

if TYPE_CHECKING:
    from moebench.results.store import Run


@click.command()
@click.argument("base")
@click.argument("pr")
@margin_option
@strict_option
@to_option
def compare(base: str, pr: str, margin: float, strict: bool, to: str) -> None:
    """Compare stored runs that were made apart.

    A quoted glob, such as 'results/base-*', gives a side several runs. A verdict on time needs at least two a side.
    """
    from moebench.cli.outcome import conclude
    from moebench.privacy import scrub
    from moebench.report.build_separate import separate_document

    words = ["moebench", "compare", scrub(base), scrub(pr), *(["--margin", f"{margin:g}"] if margin != 1 else [])]
    conclude(separate_document(_runs(base), _runs(pr), margin / 100, shlex.join(words)), to, strict)


def _runs(pattern: str) -> list["Run"]:
    from moebench.report.build import run_folder
    from moebench.results.store import read_run

    pattern = os.path.expanduser(pattern)  # noqa: PTH111 - a pattern is no path
    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)) or [pattern]  # noqa: PTH110, PTH207
    runs = {path: read_run(run_folder(path)) for path in paths}
    for path, run in runs.items():
        if run.header.rule:
            raise InputError(f"{path} already compares two sides. Show it with `moebench report {path}`.")
    return list(runs.values())
