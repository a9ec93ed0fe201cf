"""The line that says whether the kernel is still right."""

from collections import Counter

from moebench.common import counted
from moebench.compare.document import Row
from moebench.report.blocks import Block, Paragraph
from moebench.report.text import known

_FAILURES = {"wrong": "is wrong", "crashed": "crashed", "timeout": "timed out"}
_GROWTH = 1.25  # of one case's error. The largest errors are those of the coarsest format, and would hide it


def correctness(rows: list[Row]) -> list[Block]:
    """Nothing before any case has run."""
    statuses = Counter(row.get("pr_status") for row in rows)
    failures = [f"{words} in {counted(statuses[key], 'case')}" for key, words in _FAILURES.items() if statuses[key]]
    sentences = [f"The PR {', and '.join(failures)}."] if failures else []
    both = [row for row in rows if row.get("base_status") == row.get("pr_status") == "ok"]
    if both:
        share = f"{len(both):,} of {counted(len(rows), 'case')}"
        sentences += [f"Both sides are correct in {share}, with {_errors(both)}.", _growth(both), _bits(both)]
    if alone := [row for row in rows if row.get("pr_status") == "ok" != row.get("base_status")]:
        error = _largest(alone, "pr")
        errors = f", with relative errors up to {error}" if error else ""
        sentences.append(
            f"The PR is correct in {counted(len(alone), 'case')} that failed or did not run on the base{errors}."
        )
    return [Paragraph(" ".join(filter(None, sentences)))] if sentences else []


def _largest(rows: list[Row], side: str) -> str:
    errors = [error for row in rows if known(error := row.get(f"{side}_error"))]
    return f"{max(errors):.2g}" if errors else ""


def _errors(rows: list[Row]) -> str:
    found = {"base": _largest(rows, "base"), "PR": _largest(rows, "pr")}
    if not any(found.values()):
        return "no error recorded"
    recorded = " and ".join(f"{error} on the {side}" for side, error in found.items() if error)
    lacking = "".join(f" (the {side}'s were not recorded)" for side, error in found.items() if not error)
    return f"relative errors up to {recorded}{lacking}"


def _growth(rows: list[Row]) -> str:
    grown = [row for row in rows if row.get("base_error") and (row.get("pr_error") or 0) > _GROWTH * row["base_error"]]
    if not grown:
        return ""
    most = max(grown, key=lambda row: row["pr_error"] / row["base_error"])
    where = f"{counted(len(grown), 'case')}, most in " if len(grown) > 1 else ""
    return f"The error grew in {where}{most.get('case')}: from {most['base_error']:.2g} to {most['pr_error']:.2g}."


def _bits(rows: list[Row]) -> str:
    if not (compared := [row["same_bits"] for row in rows if row.get("same_bits") is not None]):
        return "Their bits were not compared."
    same = "all" if all(compared) else f"{sum(compared):,}" if any(compared) else "none"
    of = "those" if len(compared) == len(rows) else f"the {len(compared):,} in which they were compared"
    return f"Their outputs have the same bits in {same} of {of}."
