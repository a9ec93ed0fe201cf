import glob
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from moebench.cli.options import margin_option, strict_option, to_option
from moebench.errors import InputError
from moebench.report.memory import without_cycle_collection

if TYPE_CHECKING:
    from moebench.results.store import Run


@click.command(
    short_help="Compare stored runs, or other tools' result files.", context_settings={"allow_extra_args": True}
)
@click.argument("base")
@click.argument("pr")
@margin_option
@strict_option
@to_option
@without_cycle_collection()
def compare(base: str, pr: str, margin: float, strict: bool, to: str) -> None:
    """Compare stored runs, or other tools' result files, that were made apart.

    A quoted glob, such as 'results/base-*', gives a side several runs. A verdict on time needs at least two a side.
    """
    if extra := click.get_current_context().args:
        raise InputError(f"got {len(extra) + 2} paths for two sides. Put each glob in quotes, as in 'results/base-*'.")
    from moebench.cli.outcome import conclude
    from moebench.privacy import scrub
    from moebench.report.build import compare_sources
    from moebench.report.render import Report

    words = ["moebench", "compare", scrub(base), scrub(pr), *(["--margin", f"{margin:g}"] if margin != 1 else [])]
    document = compare_sources(_sources(base), _sources(pr), margin / 100, shlex.join(words))
    conclude(Report(document), to, strict)


def _sources(pattern: str) -> list["Run | Path"]:
    from moebench.report.build import is_peer_file, run_folder
    from moebench.results.store import view_run

    pattern = os.path.expanduser(pattern)  # noqa: PTH111 - a pattern is no path
    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)) or [pattern]  # noqa: PTH110, PTH207
    runs = {path: view_run(run_folder(path)) for path in paths if not is_peer_file(path)}
    for path, run in runs.items():
        if run.header.rule:
            raise InputError(f"{path} already compares two sides. Show it with `moebench report {path}`.")
    return [runs.get(path) or Path(path) for path in paths]
