"""What the user asked for, apart from the sides' code, and the header of the run that answers it."""

import shlex
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import moebench
from moebench.host.machine import cpu_model, may_have_gpu
from moebench.privacy import hide_named_secrets, scrub, scrub_paths
from moebench.results.records import CaseRecord, Header, Rule, SideRecord
from moebench.runner.executor import Placement
from moebench.scenario.case import Case, of_kind
from moebench.scenario.plan import plan_cases
from moebench.scenario.reader import parse_assignments
from moebench.scenario.source import Scenario
from moebench.scenario.sweep import Values
from moebench.specs import keys_of


@dataclass(frozen=True)
class RunRequest:
    scenarios: list[Scenario]
    overrides: tuple[str, ...]
    side_settings: dict[str, Values]
    command: list[str]
    defaults: Values = field(default_factory=dict)
    rule: Rule | None = None  # its number of rows is filled in from the cases
    budget_seconds: float | None = None
    serving_looks: tuple[int, ...] = (1,)  # numbers of launches of each side's server
    placement: Placement = field(default_factory=Placement)
    fewest_launches: int = 0  # even of a serving case that is settled sooner
    _planned: dict[bool, list[Case]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for text in (*(scenario.text for scenario in self.scenarios), *self.command):
            hide_named_secrets(text)

    def cases(self, gpu: bool) -> list[Case]:
        if gpu not in self._planned:
            overrides = parse_assignments("--set", self.overrides)
            self._planned[gpu] = plan_cases(self.scenarios, self.defaults, overrides, self.side_settings, gpu)
        return self._planned[gpu]

    def possible_cases(self) -> list[Case]:
        """Raises on any mistake in the scenarios. Before a cluster is seen, it may or may not have GPUs."""
        return [
            case for gpu in ((True, False) if self.placement.ray else (may_have_gpu(),)) for case in self.cases(gpu)
        ]

    def header(self, cases: list[Case], sides: list[SideRecord]) -> Header:
        served = len(of_kind("serving", cases))  # each has two rows: TTFT and TPOT
        records = list(map(_case_record, cases))  # first, since they may reveal secrets
        rule = self.rule and self.rule.model_copy(update={"rows": len(cases) + served})
        return Header(
            moebench=moebench.__version__,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            command=[scrub(word) for word in self.command],
            scenarios={scrub(scenario.name): scrub(scenario.text) for scenario in self.scenarios},
            overrides=[scrub(override) for override in self.overrides],
            sides=[side.model_copy(update={"settings": _scrubbed(side.settings)}) for side in sides],
            environment=sides[0].environment,
            cpu=None if self.placement.ray else cpu_model(),
            rule=rule,
            serving_rule=rule.model_copy(update={"looks": self.serving_looks, "early": None})
            if rule and served
            else None,
            cases=records,
        )


def _case_record(case: Case) -> CaseRecord:
    sides = {name: _scrubbed(keys_of(own.spec)) for name, own in case.sides.items()}
    launches = max(keys.get("launches") or 0 for keys in sides.values())
    return CaseRecord(name=case.name, kind=case.kind, sides=sides, looks=(launches,) if launches else None)


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list):
        hide_named_secrets(shlex.join(map(str, value)), is_command=True)
        return [_scrubbed(item) for item in value]
    return (scrub if "=" in value else scrub_paths)(value) if isinstance(value, str) else value
