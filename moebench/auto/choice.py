"""An entry of the scenario that `ab auto` writes, with the reason for it."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Choice:
    reason: str
    keys: dict[str, Any]  # of a scenario, apart from the tokens
    tokens: list[int] = field(default_factory=list)  # none for a serving case
    reached_at: int | None = None  # a number of tokens that reaches the change; None for a control


@dataclass
class Plan:
    changed: list[Choice] = field(default_factory=list)
    controls: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what is left out


def merge_plans(of_tuned: Plan, of_code: Plan) -> Plan:
    """What one change leaves alone is no control if another may reach it. Two backends can be the same kernel."""
    in_code, in_tuned = ({choice.keys["format"] for choice in plan.changed} for plan in (of_code, of_tuned))
    controls = []
    for control in (each for each in of_tuned.controls if each.keys["format"] not in in_code):
        reached = {size for choice in of_tuned.changed if choice.keys == control.keys for size in choice.tokens}
        if tokens := [size for size in control.tokens if size not in reached]:
            controls.append(replace(control, tokens=tokens))
    controls += [each for each in of_code.controls if each.keys["format"] not in in_tuned]
    return Plan(of_tuned.changed + of_code.changed, controls, of_tuned.notes + of_code.notes)
