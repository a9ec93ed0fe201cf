"""How a command ends: its result on stdout, and its exit status."""

from collections.abc import Collection
from typing import NoReturn

import click

from moebench.compare import reach
from moebench.compare.accuracy import ACCURACY
from moebench.compare.document import Document
from moebench.report.render import Report
from moebench.report.text import line


def exit_status(document: Document, strict: bool, gates: Collection[str] = ()) -> int:
    if document.missed_the_repository:
        return 1
    if document.is_comparison:
        verdicts = {row["verdict"] for row in document.rows}
        # Accuracy is never `same`, so --strict cannot ask that it be resolved.
        gated = {(detail["metric"], detail["verdict"]) for detail in document.details if detail["metric"] in gates}
        verdicts |= {verdict for _, verdict in gated - {(ACCURACY, "unresolved")}}
        failed = bool(verdicts & {"slower", "worse", "broke"})
        ran = any(row["pr_status"] == "ok" and row["verdict"] != "unmatched" for row in document.rows)
        is_blind = not ran or _lacks_accuracy(document, gates)
        return 3 if failed else 1 if is_blind else 4 if strict and "unresolved" in verdicts else 0
    statuses = {row["status"] for row in document.rows}
    return 3 if statuses & {"wrong", "crashed", "timeout"} else 0 if "ok" in statuses else 1


def _lacks_accuracy(document: Document, gates: Collection[str]) -> str | None:
    """A gate must not pass because lm-eval failed, or never ran."""
    if ACCURACY not in gates:
        return None
    details = [detail for detail in document.details if detail["metric"] == ACCURACY]
    reasons = (f"{detail['name']} was not compared: {detail['reason']}" for detail in details if detail["reason"])
    return next(reasons, None) if details else "no serving case with `evaluate` ran on both sides"


def conclude(report: Report, to: str, strict: bool = False, gates: Collection[str] = ()) -> NoReturn:
    click.echo(report.text(to), nl=False)
    status = exit_status(report.document, strict, gates)
    if report.document.missed_the_repository:
        cause = "" if to == "table" else f"{report.document.headline}. "  # a table has just ended with it
        click.echo(f"Error: {cause}{reach.REMEDY}", err=True)
    elif status == 1 and (lack := _lacks_accuracy(report.document, gates)):
        click.echo(f"Error: --gate accuracy cannot pass, since {line(lack)}.", err=True)
    elif status == 1:
        what = "could be compared" if report.document.is_comparison else "ran"
        click.echo(f"Error: no case {what}. Each row says why, and `moebench doctor` shows what works here.", err=True)
    raise click.exceptions.Exit(status)
