"""What is compared: cases matched across two sides, whether one run interleaved them or they were measured apart."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from moebench.compare.comparison import Method
from moebench.compare.document import Document
from moebench.compare.findings import kernel_rule_note, serving_rule_note
from moebench.compare.launches import Launches
from moebench.compare.measured import Measured
from moebench.results.records import BASE, PR, Rule
from moebench.results.store import Run

KINDS: dict[str, type[Measured]] = {"kernel": Measured, "serving": Launches}


@dataclass(frozen=True)
class Match:
    """One case on both sides."""

    name: str
    kind: str
    base: Measured
    pr: Measured
    method: Method
    others: dict[str | None, Measured] = field(default_factory=dict)  # sides that give only a status, by their ref
    mismatch: str | None = None  # why it is not the same case on both sides
    changed_keys: list[str] = field(default_factory=list)  # that its name does not show

    def statuses(self) -> dict[str, Any]:
        """Keys of every comparison's row."""
        also = {
            ref: {"status": own.status, "reason": own.outcome and own.outcome.reason}
            for ref, own in self.others.items()
        }
        return {"base_status": self.base.status, "pr_status": self.pr.status, "also": also}

    @property
    def log(self) -> str | None:
        failed = (side.outcome for side in (self.pr, self.base) if side.status != "ok")
        return next((outcome.log for outcome in failed if outcome and outcome.log), None)


def sides_of(match: Match) -> tuple[Launches, Launches]:
    assert isinstance(match.base, Launches) and isinstance(match.pr, Launches)
    return match.base, match.pr


@dataclass(frozen=True)
class Matches:
    """Each is read when it is asked for, so that a large run never has all its records in memory."""

    each: Iterable[Match]
    heading: Document  # without rows: the sides, the command, and warnings about how they were measured
    method_notes: dict[str, str]  # by kind of case
    paired: bool


def interleaved(run: Run, rule: Rule) -> Matches:
    header = run.header

    def each() -> Iterator[Match]:
        for case in header.cases:
            records, read = run.records.get(case.name, []), KINDS.get(case.kind, Measured).stored
            sides = {side.name: read(case.sides.get(side.name), records, side.name) for side in header.sides}
            others = {side.ref: sides[side.name] for side in header.sides if side.name not in (BASE, PR)}
            yield Match(
                case.name, case.kind, sides[BASE], sides[PR], Method(header.rule_of(case) or rule, True), others
            )

    own_looks = [case.looks for case in header.cases if case.kind == "serving"]
    notes = {"kernel": kernel_rule_note(rule), "serving": serving_rule_note(header.serving_rule or rule, own_looks)}
    return Matches(each(), Document.heading(header), notes, paired=True)
