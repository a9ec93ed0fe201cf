"""How a command ends: its result on stdout, and its exit status."""

from collections.abc import Collection
from typing import NoReturn

import click

from moebench.compare.document import Document
from moebench.report.render import Report


def exit_status(document: Document, strict: bool, gates: Collection[str] = ()) -> int:
    if document.is_comparison:
        verdicts = {row["verdict"] for row in document.rows}
        verdicts |= {detail["verdict"] for detail in document.details if detail["metric"] in gates}
        failed = bool(verdicts & {"slower", "broke"})
        ran = any(row["pr_status"] == "ok" and row["verdict"] != "unmatched" for row in document.rows)
        return 3 if failed else 1 if not ran else 4 if strict and "unresolved" in verdicts else 0
    statuses = {row["status"] for row in document.rows}
    return 3 if statuses & {"wrong", "crashed", "timeout"} else 0 if "ok" in statuses else 1


def conclude(report: Report, to: str, strict: bool = False, gates: Collection[str] = ()) -> NoReturn:
    click.echo(report.text(to), nl=False)
    if (status := exit_status(report.document, strict, gates)) == 1:
        what = "could be compared" if report.document.is_comparison else "ran"
        click.echo(f"Error: no case {what}. Each row says why, and `moebench doctor` shows what works here.", err=True)
    raise click.exceptions.Exit(status)
