import shlex

import click

from moebench.cli.options import gate_option, margin_option, strict_option, to_option
from moebench.errors import InputError


@click.command(
    short_help="Compare stored runs, or other tools' result files.", context_settings={"allow_extra_args": True}
)
@click.argument("base")
@click.argument("pr")
@margin_option
@strict_option
@gate_option
@to_option
def compare(base: str, pr: str, margin: float, strict: bool, gates: tuple[str, ...], to: str) -> None:
    """Compare stored runs, or other tools' result files, that were made apart.

    A quoted glob, such as 'results/base-*', gives a side several runs. A verdict on time needs at least two a side.
    """
    if extra := click.get_current_context().args:
        raise InputError(f"got {len(extra) + 2} paths for two sides. Put each glob in quotes, as in 'results/base-*'.")
    from moebench.cli.outcome import conclude
    from moebench.compare.build import compare_results
    from moebench.privacy import scrub
    from moebench.report.render import Report
    from moebench.report.sources import read_sources

    words = ["moebench", "compare", scrub(base), scrub(pr), *(["--margin", f"{margin:g}"] if margin != 1 else [])]
    document = compare_results(read_sources(base), read_sources(pr), margin / 100, shlex.join(words))
    conclude(Report(document), to, strict, gates)
