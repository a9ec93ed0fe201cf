from pathlib import Path

import click

from moebench.cli.options import to_option

MOST_DRAWN = 2000  # beyond it, plots show a small share of the rows and take longer than all the rest


@click.command(short_help="Print a stored run or another tool's result file.")
@click.argument("run")
@click.argument("more", metavar="[RUN]...", nargs=-1)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to write report.md, report.html and the plots.  [default: the run's folder]",
)
@to_option
def report(run: str, more: tuple[str, ...], out: Path | None, to: str) -> None:
    """Print a stored run or another tool's result file, and draw its report and plots again.

    Several runs with different cases are joined into one table, and runs that share cases of the
    triton backend into a ranking. For those, for such a file, with --to json or csv, or beyond
    2,000 rows, files are written only if --out is given.
    """
    from moebench.report.render import Report
    from moebench.report.sources import is_peer_file, read_document, read_joined, run_folder

    forms = Report(read_joined([run, *more]) if more else read_document(run))
    click.echo(forms.text(to), nl=False)
    if not out and (more or to in ("json", "csv") or is_peer_file(run)):
        return
    folder = out or run_folder(run)
    if not out and len(forms.document.rows) > MOST_DRAWN:
        click.echo(f"Over {MOST_DRAWN:,} rows: to draw the report's files again, add --out {folder}.", err=True)
        return
    try:
        forms.write(folder)
    except OSError as error:
        message = f"cannot write the plots to {folder}: {error.strerror}. Name another folder with --out."
        if out:
            raise click.ClickException(message) from None
        click.echo(f"Note: {message}", err=True)
